//go:build linux

package userbuf_test

import (
	"errors"
	"testing"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/internal/testutil/standin"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/internal/testutil/testranks"
	"github.com/gpumem/gpumem/nccl"
	"github.com/gpumem/gpumem/userbuf"
)

func (g *poolRank) checkPool() {
	g.checkSlots()
	g.checkTypes()
	g.checkTwoPools()
	g.checkReuseFollowsEveryStream()
	if g.comm == nil && g.N > 1 {
		g.checkReuseFollowsPeers()
	}
}

func (g *poolRank) connect(library string) {
	comm, err := nccl.New(g.Ctx, g.Group, g.Dev, nccl.WithLibrary(library))
	g.OK(err)
	g.comm = comm
}

// One job of processes serves both back ends, since each process takes a second to start on a GPU.
func TestOnTheDevice(t *testing.T) {
	eachSize(t, func(t *testing.T, size int) {
		t.Parallel()
		cfg := testranks.Config{Size: size, Processes: true, Timeout: time.Minute}
		if testdev.OnGPU {
			cfg.Env = testdev.NCCLEnv()
		}
		testranks.Run(t, cfg, func(t *testing.T, r *testranks.Rank) {
			g := newPoolRank(t, r, testdev.Open(t))
			if g.checkPool(); testdev.OnGPU {
				g.connect("")
				g.checkPool()
				g.OK(g.comm.Close(g.Ctx))
			}
		})
	})
}

func TestGoroutineRanks(t *testing.T) { onHost(t, 3, (*poolRank).checkPool) }

// standIns returns a function that makes a rank's rig on a stand-in GPU of its own, with the stand-in for NCCL.
func standIns(t *testing.T) (*standin.NCCL, func(*testing.T, *testranks.Rank) *poolRank) {
	if testdev.OnGPU {
		t.Skip("the stand-ins tell nothing of the GPU")
	}
	cuda := standin.New(t, standin.Config{GPUs: 4})
	return standin.NewNCCL(t, cuda, standin.NCCLConfig{}), func(t *testing.T, r *testranks.Rank) *poolRank {
		return newPoolRank(t, r, testdev.OpenNamed(t, "cuda:"+string(rune('0'+r.Rank())), testdev.Options{Library: cuda.Path}))
	}
}

func TestOverTheStandInForNCCL(t *testing.T) {
	library, start := standIns(t)
	eachSize(t, func(t *testing.T, size int) {
		testranks.Run(t, testranks.Config{Size: size}, func(t *testing.T, r *testranks.Rank) {
			g := start(t, r)
			g.connect(library.Path)
			g.checkPool()

			p := g.pool(userbuf.Config{BufferSize: 64})
			x := g.acquire(p, g.S, 1, 0)
			if slot, _ := p.Find(g.addr(x)); slot.Window == 0 || slot.Memory != nil || p.Comm() != g.comm || p.Stats().Path != "nccl window" {
				t.Errorf("got %+v and %+v", slot, p.Stats())
			}
			g.Fails(errOf(p.Peers(g.Ctx, g.S, x.Buffer())), errors.ErrUnsupported, "multicast")
			g.Fails(p.Close(g.Ctx), gpumem.ErrLeak, "1 of the pool's")
			if stats := g.Dev.Stats(); len(stats.Allocators) != 4 {
				t.Errorf("an allocator is left in %+v", stats.Allocators)
			}
		})
	})
}

func (g *poolRank) checkSlots() {
	const size, count = 1000, 20
	p := g.pool(userbuf.Config{BufferSize: size, MinSlots: 1})
	var live []gpumem.Tensor
	for i := range count {
		live = append(live, g.acquire(p, g.S, size/4, i))
		g.sum(p, live[i], i)
	}
	for i, x := range live {
		g.expect(g.S, x, g.summed(i))
		last, found := p.Find(g.addr(x) + size - 1)
		if _, past := p.Find(g.addr(x) + size); !found || past || last.Index != i || last.Len != size {
			g.Errorf("slot %d: its last byte gives %+v, %v, and the next %v", i, last, found, past)
		}
	}
	for _, i := range []int{17, 3, 9} {
		g.OK(live[i].Free())
	}
	if stats := p.Stats(); stats.InUse != count-3 || stats.Slots < count {
		g.Errorf("got %+v", stats)
	}
	for _, i := range []int{3, 9, 17} {
		stale := live[i]
		live[i] = g.acquire(p, g.S, 1, i)
		g.Fails(stale.Free(), gpumem.ErrFreed, "")
		g.Fails(p.AllReduce(g.Ctx, g.S, stale), gpumem.ErrFreed, "")
	}
	for _, x := range live {
		g.OK(x.Free())
	}
	g.Log(p.Stats())
	g.OK(p.Close(g.Ctx))
}

func (g *poolRank) checkTypes() {
	p := g.pool(userbuf.Config{BufferSize: 1 << 20, Checked: true})
	for _, t := range []dtype.Type{dtype.Float32, dtype.Float16, dtype.BFloat16} {
		x, err := p.AcquireTensor(g.Ctx, g.S, t, 3, 4099)
		g.OK(err)
		g.sum(p, x, 1)
		row, err := x.At(2)
		g.OK(err)
		g.sum(p, row, 2)
		rest, err := x.Slice(0, 2)
		g.OK(err)
		g.expect(g.S, rest, g.summed(1))
		g.OK(x.Free())
	}
	g.OK(p.Close(g.Ctx))
}

func (g *poolRank) checkTwoPools() {
	a, b := g.pool(userbuf.Config{BufferSize: 64}), g.pool(userbuf.Config{BufferSize: 4096})
	x, y := g.acquire(a, g.S, 16, 0), g.acquire(b, g.S, 1024, 0)
	g.Fails(b.AllReduce(g.Ctx, g.S, x), nil, "not inside a buffer of this pool")
	g.OK(errors.Join(x.Free(), a.Close(g.Ctx), a.Close(g.Ctx)))
	g.sum(b, y, 5)
	g.OK(errors.Join(y.Free(), b.Close(g.Ctx)))
}

// scratch has been filled and copied, so that nothing is loaded while a stream is stalled.
func (g *poolRank) scratch(like gpumem.Tensor) gpumem.Tensor {
	x, err := g.S.NewTensor(like.DType(), like.Len())
	g.OK(err)
	g.OK(errors.Join(gpumem.Fill(g.S, x, float32(9)), x.CopyFrom(g.S, like), g.S.Sync(g.Ctx)))
	return x
}

func (g *poolRank) checkReuseFollowsEveryStream() {
	p := g.pool(userbuf.Config{BufferSize: 4096})
	reader, third := g.NewStream(), g.NewStream()
	x := g.acquire(p, g.S, 1024, 0)
	g.OK(gpumem.Fill(g.S, x, float32(1)))
	saved := g.scratch(x)

	resume := testdev.Stall(g.TB, reader)
	g.OK(errors.Join(saved.CopyFrom(reader, x), x.Free()))
	g.OK(g.acquire(p, g.S, 1024, 0).Free()) // A turn in which nothing is queued must pass the order on.
	y := g.acquire(p, g.S, 1024, 0)
	g.OK(gpumem.Fill(third, y, float32(2)))
	g.StillWaits(third)
	resume()
	g.expect(third, y, all(2))
	g.expect(reader, saved, all(1))
	g.OK(errors.Join(y.Free(), saved.Free(), p.Close(g.Ctx), reader.Close(), third.Close()))
}

func (g *poolRank) checkReuseFollowsPeers() {
	p := g.pool(userbuf.Config{BufferSize: 4096})
	first, x := g.acquire(p, g.S, 1, 0), g.acquire(p, g.S, 1024, 1)
	g.OK(gpumem.Fill(g.S, x, float32(g.Me)))
	saved, next := g.scratch(x), (g.Me+1)%g.N
	views, err := p.Peers(g.Ctx, g.S, x.Buffer())
	g.OK(errors.Join(err, g.S.Sync(g.Ctx)))

	resume := func() {}
	if g.Me == 0 {
		resume = testdev.Stall(g.TB, g.S)
	}
	g.OK(errors.Join(saved.Buffer().CopyFrom(g.S, views[next]), x.Free()))
	g.Fails(views[next].Fill(g.S, 0), gpumem.ErrFreed, "")
	y := g.acquire(p, g.S, 1024, 1)
	g.OK(gpumem.Fill(g.S, y, float32(9)))
	g.StillWaits(g.S)
	g.OK(g.Barrier(g.Ctx))
	resume()
	g.expect(g.S, saved, all(next))
	g.OK(errors.Join(first.Free(), y.Free(), saved.Free(), p.Close(g.Ctx)))
}

func TestWarmAcquireAndFreeCostNothing(t *testing.T) {
	testranks.Run(t, testranks.Config{Size: 1}, func(t *testing.T, r *testranks.Rank) {
		dev, counter, err := testdev.OpenWrapped("")
		if err != nil {
			t.Fatal(err)
		}
		g := newPoolRank(t, r, dev)
		p := g.pool(userbuf.Config{BufferSize: 4096})
		before := counter.Calls()
		garbage := testing.AllocsPerRun(1000, func() {
			b, bufferErr := p.Acquire(g.Ctx, g.S, 100)
			x, tensorErr := p.AcquireTensor(g.Ctx, g.S, dtype.Float16, 16, 32)
			ptr, ptrErr := x.Ptr(g.S)
			if _, found := p.Find(ptr); !found || errors.Join(bufferErr, tensorErr, ptrErr, b.Free(), x.Free()) != nil {
				t.Error("a call failed")
			}
		})
		if calls := counter.Calls() - before; garbage != 0 || calls != 0 {
			t.Errorf("%v allocations a round, and %d driver calls", garbage, calls)
		}
		g.OK(errors.Join(p.Close(g.Ctx), dev.Close()))
		if left := counter.Outstanding(); len(left) > 0 {
			t.Errorf("left: %v", left)
		}
	})
}
