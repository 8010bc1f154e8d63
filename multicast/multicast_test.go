package multicast

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/internal/testutil/testranks"
)

const blockSize = 80_004

var summable = []dtype.Type{dtype.Float32, dtype.Float16, dtype.BFloat16}

func TestRanks(t *testing.T) {
	for size := 1; size <= 4; size++ {
		for kind, processes := range map[string]bool{"goroutines": false, "processes": true} {
			if size == 1 && processes {
				continue
			}
			t.Run(fmt.Sprint(size, kind), func(t *testing.T) {
				play(t, testranks.Config{Size: size, Processes: processes}, func(p *multicastRank) {
					m := p.alloc(blockSize, nearWrap(uint32(size%2)<<31))
					if want := testdev.OnGPU && !processes; (m.Info().Barrier == Flags) != want {
						p.Errorf("the ranks chose %v", m.Info())
					} else if p.Me == 0 {
						p.Log(m.Info())
					}
					p.checkEverything(m, summable)
				})
			})
		}
	}
}

// The kind that the ranks would not choose, on one device or the other.
func TestForcedBarriers(t *testing.T) {
	for name, c := range map[string]struct {
		testranks.Config
		kind BarrierKind
	}{
		"flags":              {testranks.Config{Size: 3}, Flags},
		"flags in processes": {testranks.Config{Size: 2, Processes: true}, Flags},
		"stream ops":         {testranks.Config{Size: 3}, StreamOps},
	} {
		t.Run(name, func(t *testing.T) {
			play(t, c.Config, func(p *multicastRank) {
				m := p.alloc(blockSize, WithBarrier(c.kind), nearWrap(0))
				if info := m.Info(); info.Barrier != c.kind || (info.OneShotLimit > 0) != (c.kind == Flags) {
					p.Fatalf("the ranks chose %v", info)
				}
				lowerLimits(m)
				p.checkEverything(m, summable)
			})
		})
	}
}

// lowerLimits has small tensors take the ways of large ones.
func lowerLimits(m *Memory) {
	info := &m.current.Load().info
	info.OneShotLimit, info.OneLaunchLimit = min(info.OneShotLimit, 1024), min(info.OneLaunchLimit, 20_000)
}

// checkEverything closes m.
func (p *multicastRank) checkEverything(m *Memory, types []dtype.Type) {
	p.checkViews(m)
	p.checkSums(m, types)
	p.checkCopies(m)
	p.checkRing(m)
	p.checkStreamsKeepOrder(m)
	if m.current.Load().words.Refusal == nil {
		p.checkReplays(m)
		p.checkStreamsKeepOrder(m) // Kernels do the counting now.
	}
	p.checkResize(m)
	local := must.Get(m.Local())
	p.OK(m.Close(p.Ctx))
	p.Fails(local.Fill(p.S, 0), gpumem.ErrFreed)
	p.Fails(m.Barrier(p.S), gpumem.ErrClosed)
	p.Fails(m.Resize(p.Ctx, 1), gpumem.ErrClosed)
	p.OK(m.Close(p.Ctx))
}

func (p *multicastRank) checkViews(m *Memory) {
	var table, padTable []byte
	for rank, addr := range must.Get(m.PeerPtrs()) {
		block, pad := must.Get(m.Peer(rank)), must.Get(m.Pad(rank))
		p.holds("a new block", block, make([]byte, blockSize))
		p.holds("a new pad", pad, make([]byte, padSize))
		if must.Get(block.Ptr(p.S)) != addr {
			p.Errorf("the view of rank %d is not at its address", rank)
		}
		table = binary.LittleEndian.AppendUint64(table, uint64(addr))
		padTable = binary.LittleEndian.AppendUint64(padTable, uint64(must.Get(pad.Ptr(p.S))))
	}
	p.holds("the table", must.Get(m.PeerTable()), table)
	p.holds("the pads' table", must.Get(m.PadTable()), padTable)
	if _, err := m.Multicast(); m.Info().Path == Peer {
		p.Fails(err, errors.ErrUnsupported, m.Info().Reason)
	}

	p.OK(m.Barrier(p.S))
	p.Write(must.Get(m.Peer((p.Me+1)%p.Size())), noise(p.Me, blockSize))
	p.OK(m.Barrier(p.S))
	p.holds("what a peer wrote", must.Get(m.Local()), noise((p.Me+p.Size()-1)%p.Size(), blockSize))
}

// addends are of such different sizes that another order or a narrower sum gives other bits.
func addends(rank int, t dtype.Type, count int) (data []byte, values []float32) {
	random := rand.New(rand.NewPCG(uint64(rank), uint64(count)))
	for range count {
		values = append(values, float32(math.Ldexp(random.NormFloat64(), random.IntN(20)-10)))
	}
	data = make([]byte, must.Get(t.Size(count)))
	must.Get(0, dtype.Encode(data, t, values))
	must.Get(0, dtype.Decode(values, t, data))
	return data, values
}

func (p *multicastRank) checkSums(m *Memory, types []dtype.Type) {
	local := must.Get(m.Local())
	for _, t := range types {
		for _, c := range [][2]int{{0, 0}, {0, 1}, {3, 2}, {1, 7}, {8, 64}, {5, 1027}, {0, 4096}, {7, 19_994}} {
			offset, count := c[0], c[1]
			block, sums := noise(p.Me, blockSize), make([]float32, count)
			part := block[offset*t.Bits()/8:][:count*t.Bits()/8]
			for rank := range p.Size() {
				data, values := addends(rank, t, count)
				for i, value := range values {
					if rank == 0 {
						sums[i] = value
					} else {
						sums[i] += value
					}
				}
				if rank == p.Me {
					copy(part, data)
				}
			}
			p.Write(local, block)
			p.OK(m.AllReduce(p.S, must.Get(TensorAt(local, t, offset, count))))
			p.OK(dtype.Encode(part, t, sums))
			p.holds(fmt.Sprintf("the sum of %d %v at %d", count, t, offset), local, block)
		}
	}
}

func (p *multicastRank) checkCopies(m *Memory) {
	local := must.Get(m.Local())
	for i, c := range [][2]int{{0, 1}, {3, 13}, {16, 4096}, {9, 19_001}} {
		offset, size, root := c[0], c[1], i%p.Size()
		block := noise(p.Me, blockSize)
		p.Write(local, block)
		p.OK(m.Broadcast(p.S, must.Get(TensorAt(local, dtype.Uint8, offset, size)), root))
		copy(block[offset:][:size], noise(root, blockSize)[offset:])
		p.holds(fmt.Sprintf("a broadcast of %d bytes", size), local, block)

		block = noise(p.Me, blockSize)
		p.Write(local, block)
		p.OK(m.AllGather(p.S, must.Get(TensorAt(local, dtype.Uint8, offset, p.Size(), size))))
		for rank := range p.Size() {
			copy(block[offset+rank*size:][:size], noise(rank, blockSize)[offset+rank*size:])
		}
		p.holds(fmt.Sprintf("a gather of %d bytes each", size), local, block)
	}
}

func (p *multicastRank) neighbours() (next, previous int) {
	return (p.Me + 1) % p.Size(), (p.Me + p.Size() - 1) % p.Size()
}

// checkRing passes a value round several times without waiting on the CPU.
func (p *multicastRank) checkRing(m *Memory) {
	const rounds = 6
	next, previous := p.neighbours()
	local, theirs := must.Get(m.Local()), must.Get(m.Peer(next))
	p.OK(m.Barrier(p.S))
	var want []byte
	for round := range rounds {
		p.OK(must.Get(theirs.Slice(round, 1)).Fill(p.S, byte(10*round+p.Me)))
		p.OK(m.Signal(p.S, next))
		p.OK(m.Wait(p.S, previous))
		p.OK(must.Get(local.Slice(rounds+round, 1)).CopyFrom(p.S, must.Get(local.Slice(round, 1))))
		want = append(want, byte(10*round+previous))
	}
	p.holds("the ring", must.Get(local.Slice(rounds, rounds)), want)
}

// checkStreamsKeepOrder stalls rank 0's first signal and barrier, and queues its next ones on a stream that is free.
func (p *multicastRank) checkStreamsKeepOrder(m *Memory) {
	other, resume := p.NewStream(), func() {}
	p.OK(p.Barrier(p.Ctx))
	if p.Me == 0 {
		resume = testdev.Stall(p.TB, p.S)
		for _, s := range []*gpumem.Stream{p.S, other} {
			for rank := range p.Size() {
				p.OK(m.Signal(s, rank))
			}
		}
	}
	p.OK(m.Wait(p.S, 0))
	p.isHeldBack(p.S, resume)
	p.OK(m.Wait(p.S, 0))

	p.OK(errors.Join(other.Sync(p.Ctx), p.S.Sync(p.Ctx), p.Barrier(p.Ctx)))
	if p.Me == 0 {
		resume = testdev.Stall(p.TB, p.S)
	}
	p.OK(errors.Join(m.Barrier(p.S), m.Barrier(other)))
	p.isHeldBack(p.S, resume)
	p.OK(other.Sync(p.Ctx))
}

// isHeldBack wants s to finish after resume, and not before.
func (p *multicastRank) isHeldBack(s *gpumem.Stream, resume func()) {
	p.Helper()
	e := must.Get(p.Dev.NewEvent())
	p.OK(s.Record(e))
	p.OK(p.Barrier(p.Ctx))
	time.Sleep(10 * time.Millisecond)
	if must.Get(e.Done()) {
		p.Error("a stream passed a wait too soon")
	}
	p.OK(p.Barrier(p.Ctx))
	resume()
	p.OK(e.Sync(p.Ctx))
}

func (p *multicastRank) checkResize(m *Memory) {
	const grown = 3<<20 + 1
	next, previous := p.neighbours()
	old, last := must.Get(m.Local()), p.Size()-1
	p.Write(must.Get(m.Pad(p.Me)), noise(p.Me, padSize))
	p.Write(must.Get(m.Peer(next)), noise(next, blockSize)) // Only Resize orders this with the peer.
	p.OK(m.Signal(p.S, next))

	release := func() {}
	if p.Me == last {
		release = must.Get(must.Get(m.Peer(0)).Hold())
	}
	p.Fails(m.Resize(p.Ctx, grown), gpumem.ErrBusy, fmt.Sprint("rank ", last))
	p.Fails(m.Close(p.Ctx), gpumem.ErrBusy)
	release()
	p.Fails(m.Resize(p.Ctx, 1<<45), gpumem.ErrOutOfMemory)
	p.holds("after a failed resize", old, noise(p.Me, blockSize))

	p.OK(m.Resize(p.Ctx, grown))
	p.Fails(old.Fill(p.S, 0), gpumem.ErrFreed)
	p.OK(m.Wait(p.S, previous))
	p.holds("a grown block", must.Get(m.Peer(next)), append(noise(next, blockSize), make([]byte, grown-blockSize)...))
	p.holds("a kept pad", must.Get(m.Pad(next)), noise(next, padSize))
	p.OK(m.Resize(p.Ctx, 1000))
	p.holds("a shrunken block", must.Get(m.Local()), noise(p.Me, blockSize)[:1000])
	p.OK(p.sumOnce(m))
}

func TestCloseWaitsForEveryRank(t *testing.T) {
	play(t, testranks.Config{Size: 2}, func(p *multicastRank) {
		m := p.alloc(1000)
		kept := must.Get(p.S.Alloc(1000))
		defer kept.Free()
		p.Write(must.Get(m.Local()), noise(p.Me, 1000))
		p.OK(errors.Join(m.Barrier(p.S), p.S.Sync(p.Ctx), p.Barrier(p.Ctx)))
		start := time.Now()
		const delay = 100 * time.Millisecond
		if p.Me == 1 {
			p.OK(p.S.Run(func([][]byte) error { time.Sleep(2 * delay); return nil }))
		}
		p.OK(kept.CopyFrom(p.S, must.Get(m.Peer(1-p.Me))))
		p.OK(m.Close(p.Ctx))
		if time.Since(start) < delay {
			p.Error("Close returned while a rank still had work")
		}
		p.holds("the last copy", kept, noise(1-p.Me, 1000))
	})
}

func TestManyAllocationsAndForeignViews(t *testing.T) {
	play(t, testranks.Config{Size: 2}, func(p *multicastRank) {
		var all []*Memory
		for range 5 {
			m, x, err := AllocTensor(p.Ctx, p.Group, p.Dev, dtype.Float32, []int{2, 3})
			p.OK(err)
			wrapped := must.Get(p.Dev.Wrap(must.Get(x.Ptr(p.S)), m.Len()))
			p.OK(gpumem.Fill(p.S, x, float32(len(all)+p.Me)))
			p.OK(m.AllReduce(p.S, must.Get(gpumem.AsTensor(wrapped, dtype.Float32, 6))))
			p.OK(wrapped.Free())
			all = append(all, m)
		}
		for i, m := range all {
			got := make([]float32, 1)
			p.OK(gpumem.Download(p.Ctx, p.S, got, must.Get(TensorAt(must.Get(m.Local()), dtype.Float32, 5))))
			if got[0] != float32(2*i+1) {
				p.Errorf("allocation %d summed to %v", i, got[0])
			}
			retained := must.Get(must.Get(m.Local()).Retain())
			p.Fails(m.Close(p.Ctx), gpumem.ErrBusy)
			p.OK(retained.Free())
			p.OK(m.Close(p.Ctx))
		}
	})
}
