//go:build linux

package userbuf_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/internal/testutil/ncclstandin"
	"github.com/gpumem/gpumem/internal/testutil/standin"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/internal/testutil/testranks"
	"github.com/gpumem/gpumem/nccl"
	"github.com/gpumem/gpumem/userbuf"
)

func (g *rig) checkPool() {
	g.checkSlots()
	g.checkTypes()
	g.checkTwoPools()
	g.checkReuseFollowsEveryStream()
	if g.comm == nil && g.n > 1 {
		g.checkReuseFollowsPeers()
	}
}

func (g *rig) connect(library string) {
	comm, err := nccl.New(g.Ctx, g.Group, g.dev, nccl.WithLibrary(library))
	g.must(err)
	g.comm = comm
}

// One job of processes serves both back ends, since each process takes a second to start on a GPU.
func TestOnTheDevice(t *testing.T) {
	eachSize(t, func(t *testing.T, size int) {
		t.Parallel()
		cfg := testranks.Config{Size: size, Processes: true, Timeout: time.Minute}
		if onGPU {
			cfg.Env = testdev.NCCLEnv()
		}
		testranks.Run(t, cfg, func(t *testing.T, r *testranks.Rank) {
			g := newRig(t, r, testdev.Open(t))
			if g.checkPool(); onGPU {
				g.connect("")
				g.checkPool()
				g.must(g.comm.Close(g.Ctx))
			}
		})
	})
}

func TestGoroutineRanks(t *testing.T) { onHost(t, 3, (*rig).checkPool) }

// standIns returns a function that makes a rank's rig on a stand-in GPU of its own, with the stand-in for NCCL.
func standIns(t *testing.T) (*ncclstandin.Library, func(*testing.T, *testranks.Rank) *rig) {
	if onGPU {
		t.Skip("the stand-ins tell nothing of the GPU")
	}
	cuda := standin.New(t, standin.Config{GPUs: 4})
	return ncclstandin.New(t, cuda, ncclstandin.Config{}), func(t *testing.T, r *testranks.Rank) *rig {
		return newRig(t, r, open(t, "cuda:"+string(rune('0'+r.Rank())), testdev.Options{Library: cuda.Path}))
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
			x := g.acquire(p, g.s, 1, 0)
			if slot, _ := p.Find(g.addr(x)); slot.Window == 0 || slot.Memory != nil || p.Comm() != g.comm || p.Stats().Path != "nccl window" {
				t.Errorf("got %+v and %+v", slot, p.Stats())
			}
			g.refused(errOf(p.Peers(g.Ctx, g.s, x.Buffer())), errors.ErrUnsupported, "multicast")
			g.refused(p.Close(g.Ctx), gpumem.ErrLeak, "1 of the pool's")
			if stats := g.dev.Stats(); len(stats.Allocators) != 4 {
				t.Errorf("an allocator is left in %+v", stats.Allocators)
			}
		})
	})
}

func (g *rig) checkSlots() {
	const size, count = 1000, 20
	p := g.pool(userbuf.Config{BufferSize: size, MinSlots: 1})
	var live []gpumem.Tensor
	for i := range count {
		live = append(live, g.acquire(p, g.s, size/4, i))
		g.sum(p, live[i], i)
	}
	for i, x := range live {
		g.expect(g.s, x, g.summed(i))
		last, found := p.Find(g.addr(x) + size - 1)
		if _, past := p.Find(g.addr(x) + size); !found || past || last.Index != i || last.Len != size {
			g.t.Errorf("slot %d: its last byte gives %+v, %v, and the next %v", i, last, found, past)
		}
	}
	for _, i := range []int{17, 3, 9} {
		g.must(live[i].Free())
	}
	if stats := p.Stats(); stats.InUse != count-3 || stats.Slots < count {
		g.t.Errorf("got %+v", stats)
	}
	for _, i := range []int{3, 9, 17} {
		stale := live[i]
		live[i] = g.acquire(p, g.s, 1, i)
		g.refused(stale.Free(), gpumem.ErrFreed, "")
		g.refused(p.AllReduce(g.Ctx, g.s, stale), gpumem.ErrFreed, "")
	}
	for _, x := range live {
		g.must(x.Free())
	}
	g.t.Log(p.Stats())
	g.must(p.Close(g.Ctx))
}

func (g *rig) checkTypes() {
	p := g.pool(userbuf.Config{BufferSize: 1 << 20, Checked: true})
	for _, t := range []dtype.Type{dtype.Float32, dtype.Float16, dtype.BFloat16} {
		x, err := p.AcquireTensor(g.Ctx, g.s, t, 3, 4099)
		g.must(err)
		g.sum(p, x, 1)
		row, err := x.At(2)
		g.must(err)
		g.sum(p, row, 2)
		rest, err := x.Slice(0, 2)
		g.must(err)
		g.expect(g.s, rest, g.summed(1))
		g.must(x.Free())
	}
	g.must(p.Close(g.Ctx))
}

func (g *rig) checkTwoPools() {
	a, b := g.pool(userbuf.Config{BufferSize: 64}), g.pool(userbuf.Config{BufferSize: 4096})
	x, y := g.acquire(a, g.s, 16, 0), g.acquire(b, g.s, 1024, 0)
	g.refused(b.AllReduce(g.Ctx, g.s, x), nil, "not inside a buffer of this pool")
	g.must(errors.Join(x.Free(), a.Close(g.Ctx), a.Close(g.Ctx)))
	g.sum(b, y, 5)
	g.must(errors.Join(y.Free(), b.Close(g.Ctx)))
}

func (g *rig) stillWaiting(s *gpumem.Stream) {
	g.t.Helper()
	ctx, cancel := context.WithTimeout(g.Ctx, 50*time.Millisecond)
	defer cancel()
	g.refused(s.Sync(ctx), context.DeadlineExceeded, "")
}

// scratch has been filled and copied, so that nothing is loaded while a stream is stalled.
func (g *rig) scratch(like gpumem.Tensor) gpumem.Tensor {
	x, err := g.s.NewTensor(like.DType(), like.Len())
	g.must(err)
	g.must(errors.Join(gpumem.Fill(g.s, x, float32(9)), x.CopyFrom(g.s, like), g.s.Sync(g.Ctx)))
	return x
}

func (g *rig) checkReuseFollowsEveryStream() {
	p := g.pool(userbuf.Config{BufferSize: 4096})
	reader, third := testdev.NewStream(g.t, g.dev), testdev.NewStream(g.t, g.dev)
	x := g.acquire(p, g.s, 1024, 0)
	g.must(gpumem.Fill(g.s, x, float32(1)))
	saved := g.scratch(x)

	resume := testdev.Stall(g.t, reader)
	g.must(errors.Join(saved.CopyFrom(reader, x), x.Free()))
	g.must(g.acquire(p, g.s, 1024, 0).Free()) // A turn in which nothing is queued must pass the order on.
	y := g.acquire(p, g.s, 1024, 0)
	g.must(gpumem.Fill(third, y, float32(2)))
	g.stillWaiting(third)
	resume()
	g.expect(third, y, all(2))
	g.expect(reader, saved, all(1))
	g.must(errors.Join(y.Free(), saved.Free(), p.Close(g.Ctx), reader.Close(), third.Close()))
}

func (g *rig) checkReuseFollowsPeers() {
	p := g.pool(userbuf.Config{BufferSize: 4096})
	first, x := g.acquire(p, g.s, 1, 0), g.acquire(p, g.s, 1024, 1)
	g.must(gpumem.Fill(g.s, x, float32(g.me)))
	saved, next := g.scratch(x), (g.me+1)%g.n
	views, err := p.Peers(g.Ctx, g.s, x.Buffer())
	g.must(errors.Join(err, g.s.Sync(g.Ctx)))

	resume := func() {}
	if g.me == 0 {
		resume = testdev.Stall(g.t, g.s)
	}
	g.must(errors.Join(saved.Buffer().CopyFrom(g.s, views[next]), x.Free()))
	g.refused(views[next].Fill(g.s, 0), gpumem.ErrFreed, "")
	y := g.acquire(p, g.s, 1024, 1)
	g.must(gpumem.Fill(g.s, y, float32(9)))
	g.stillWaiting(g.s)
	g.must(g.Barrier(g.Ctx))
	resume()
	g.expect(g.s, saved, all(next))
	g.must(errors.Join(first.Free(), y.Free(), saved.Free(), p.Close(g.Ctx)))
}

func TestWarmAcquireAndFreeCostNothing(t *testing.T) {
	testranks.Run(t, testranks.Config{Size: 1}, func(t *testing.T, r *testranks.Rank) {
		dev, counter, err := testdev.OpenWrapped("")
		if err != nil {
			t.Fatal(err)
		}
		g := newRig(t, r, dev)
		p := g.pool(userbuf.Config{BufferSize: 4096})
		before := counter.Calls()
		garbage := testing.AllocsPerRun(1000, func() {
			b, bufferErr := p.Acquire(g.Ctx, g.s, 100)
			x, tensorErr := p.AcquireTensor(g.Ctx, g.s, dtype.Float16, 16, 32)
			ptr, ptrErr := x.Ptr(g.s)
			if _, found := p.Find(ptr); !found || errors.Join(bufferErr, tensorErr, ptrErr, b.Free(), x.Free()) != nil {
				t.Error("a call failed")
			}
		})
		if calls := counter.Calls() - before; garbage != 0 || calls != 0 {
			t.Errorf("%v allocations a round, and %d driver calls", garbage, calls)
		}
		g.must(errors.Join(p.Close(g.Ctx), dev.Close()))
		if left := counter.Outstanding(); len(left) > 0 {
			t.Errorf("left: %v", left)
		}
	})
}
