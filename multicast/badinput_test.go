package multicast

import (
	"errors"
	"math"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/group"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/internal/testutil/testranks"
)

// only gives rank 1 an odd value.
func only[T any](p *multicastRank, odd, usual T) T {
	if p.Me == 1 {
		return odd
	}
	return usual
}

func TestAllRanksRefuseABadAllocation(t *testing.T) {
	play(t, testranks.Config{Size: 3}, func(p *multicastRank) {
		alloc := func(dev *gpumem.Device, size int, opts ...Option) error {
			_, err := Alloc(p.Ctx, p.Group, dev, size, opts...)
			return err
		}
		tensor := func(t dtype.Type, dims ...int) error {
			_, _, err := AllocTensor(p.Ctx, p.Group, p.Dev, t, dims)
			return err
		}
		p.Fails(alloc(p.Dev, only(p, 65, 64)), group.ErrMismatch, "64 bytes", "65 bytes")
		p.Fails(alloc(p.Dev, 64, WithLabel(only(p, "keys", "values"))), group.ErrMismatch, "keys")
		p.Fails(alloc(p.Dev, 64, only(p, WithPath(Peer), nil)), group.ErrMismatch, "peer")
		p.Fails(tensor(only(p, dtype.Float16, dtype.BFloat16), 8), group.ErrMismatch, "bfloat16")
		p.Fails(tensor(dtype.Float16, only(p, []int{2, 4}, []int{4, 2})...), group.ErrMismatch, "[2 4]")
		p.Fails(tensor(dtype.Float16, only(p, -2, 2), -4), nil, "shape")
		p.Fails(tensor(dtype.Float16, math.MaxInt, math.MaxInt), nil, "too large")
		p.Fails(tensor(0, 4), nil, "type")
		for _, size := range []int{0, -1, math.MaxInt} {
			p.Fails(alloc(p.Dev, only(p, size, 64)), nil, "rank 1", "size")
		}
		p.Fails(alloc(only(p, nil, p.Dev), 64), nil, "rank 1", "device")
		p.Fails(alloc(p.Dev, 64, WithPath(9)), nil, "Path(9)")
		p.Fails(alloc(p.Dev, 64, WithHandles(9)), nil, "Handles(9)")
		p.Fails(alloc(p.Dev, 1<<42), gpumem.ErrOutOfMemory)
		p.Fails(alloc(p.Dev, 64, WithPath(Switch)), errors.ErrUnsupported, "switch") // They share a device.
		if p.Dev.Require(gpumem.FeatureFabric) != nil {
			p.Fails(alloc(p.Dev, 64, WithHandles(Fabric)), errors.ErrUnsupported, "fabric")
		}

		m := p.alloc(1000, WithPath(Peer), WithHandles(Descriptors))
		p.Fails(m.Resize(p.Ctx, only(p, 2000, 3000)), group.ErrMismatch)
		p.Fails(m.Resize(p.Ctx, only(p, 0, 3000)), nil, "rank 1")
		p.OK(errors.Join(p.sumOnce(m), m.Close(p.Ctx)))
	})
}

func TestBadCallsQueueNothing(t *testing.T) {
	play(t, testranks.Config{Size: 2}, func(p *multicastRank) {
		m := p.alloc(1000)
		local, private := must.Get(m.Local()), must.Get(p.S.NewTensor(dtype.Float32, 4))
		defer private.Free()
		if p.Me == 0 {
			p.checkBadViews(m)
			x := must.Get(TensorAt(local, dtype.Float32, 0, 3))
			for _, outside := range []gpumem.Buffer{private.Buffer(), must.Get(m.Peer(1)), must.Get(m.Pad(0))} {
				p.Fails(m.AllReduce(p.S, must.Get(gpumem.AsTensor(outside, dtype.Float32, 4))), nil, "inside this rank's block")
			}
			p.Fails(m.AllReduce(p.S, gpumem.Tensor{}), nil, "never allocated")
			p.Fails(m.AllReduce(p.S, testdev.AsBytes(local)), nil, "uint8", "bfloat16")
			p.Fails(m.AllGather(p.S, x), nil, "equal parts")
			p.Fails(m.AllGather(p.S, must.Get(TensorAt(local, dtype.Int4, 0, 2))), nil, "whole bytes")
			p.Fails(m.Barrier(nil), nil, "stream")
			p.Fails(m.Barrier(testdev.NewStream(p.TB, testdev.Open(p.TB))), nil, "device")
			p.Fails(m.Close(nil), nil, "context") //nolint:staticcheck // That is the bad input.
			for _, rank := range []int{-1, 2} {
				for _, err := range []error{m.Broadcast(p.S, x, rank), m.Signal(p.S, rank), m.Wait(p.S, rank)} {
					p.Fails(err, nil, "no rank")
				}
			}
		}
		p.OK(errors.Join(p.sumOnce(m), m.Close(p.Ctx)))
	})
}

func (p *multicastRank) checkBadViews(m *Memory) {
	local := must.Get(m.Local())
	for _, c := range [][2]int{{-1, 1}, {250, 1}, {251, 0}, {0, 251}, {math.MaxInt, 1}, {1, math.MaxInt}, {0, -1}} {
		_, err := TensorAt(local, dtype.Float32, c[0], c[1])
		p.Fails(err, nil)
	}
	_, err := TensorAt(local, dtype.Int4, 1, 2)
	p.Fails(err, nil, "start on a byte")
	_, err = m.Peer(2)
	p.Fails(err, nil, "no rank 2")
	_, err = m.Pad(-1)
	p.Fails(err, nil, "no rank -1")
	p.Fails(local.Free(), gpumem.ErrNotOwner)
	p.Fails(must.Get(m.PeerTable()).Fill(p.S, 0), gpumem.ErrReadOnly)
}

func TestMissingMemoryAndGroup(t *testing.T) {
	_, noGroup := Alloc(t.Context(), nil, testdev.Open(t), 1)
	for _, m := range []*Memory{nil, {}} {
		_, noView := m.Local()
		_, noAddresses := m.PeerPtrs()
		for i, err := range []error{noGroup, noView, noAddresses, m.Barrier(nil), m.Resize(t.Context(), 1)} {
			if err == nil {
				t.Errorf("call %d succeeded", i)
			}
		}
		if err := m.Close(t.Context()); err != nil || m.Len() != 0 || m.Info().Path != 0 {
			t.Errorf("Close gave %v, and Len %d", err, m.Len())
		}
	}
}

func TestDifferentCollectivesFailOnAllRanks(t *testing.T) {
	for name, odd := range map[string]func(*multicastRank, *Memory, gpumem.Buffer) error{
		"length": func(p *multicastRank, m *Memory, b gpumem.Buffer) error {
			return m.AllReduce(p.S, must.Get(TensorAt(b, dtype.Float16, 0, 9)))
		},
		"offset": func(p *multicastRank, m *Memory, b gpumem.Buffer) error {
			return m.AllReduce(p.S, must.Get(TensorAt(b, dtype.Float16, 1, 8)))
		},
		"type": func(p *multicastRank, m *Memory, b gpumem.Buffer) error {
			return m.AllReduce(p.S, must.Get(TensorAt(b, dtype.BFloat16, 0, 8)))
		},
		"operation": func(p *multicastRank, m *Memory, _ gpumem.Buffer) error { return m.Barrier(p.S) },
	} {
		t.Run(name, func(t *testing.T) {
			play(t, testranks.Config{Size: 3}, func(p *multicastRank) {
				m := p.alloc(1000)
				_ = p.Barrier(p.Ctx) // A quicker pair of ranks may have failed the group by its end.
				var err error
				if local := must.Get(m.Local()); p.Me == 1 {
					err = odd(p, m, local)
				} else {
					err = m.AllReduce(p.S, must.Get(TensorAt(local, dtype.Float16, 0, 8)))
				}
				if err != nil {
					p.Fails(err, group.ErrMismatch)
				}
				<-p.Done()
				p.Fails(m.Barrier(p.S), group.ErrMismatch)
				p.Fails(p.S.Sync(p.Ctx), group.ErrMismatch)
				p.Fails(m.Close(p.Ctx), group.ErrFailed)
			})
		})
	}
}

func TestCloseFindsWaitsThatCannotPass(t *testing.T) {
	if testdev.OnGPU {
		t.Skip("goroutine ranks on a GPU would block in the call that has no match")
	}
	for _, c := range []struct {
		size  int
		queue func(*multicastRank, *Memory) error
	}{
		{1, func(p *multicastRank, m *Memory) error { return m.Wait(p.S, 0) }},
		{2, func(p *multicastRank, m *Memory) error { return m.Wait(p.S, 1) }},
		{2, func(p *multicastRank, m *Memory) error { return m.Barrier(p.S) }},
	} {
		play(t, testranks.Config{Size: c.size}, func(p *multicastRank) {
			m := p.alloc(1)
			if p.Me == 0 {
				p.OK(c.queue(p, m))
			}
			_ = p.Barrier(p.Ctx) // A quicker rank's Close may have failed the group by its end.
			p.Fails(m.Close(p.Ctx), group.ErrMismatch)
			if p.Me == 0 {
				p.Fails(p.S.Sync(p.Ctx), group.ErrMismatch)
			}
		})
	}
}

// A rank that returns early runs its deferred Close, while the other waits for a sum.
func TestCloseAgainstACollectiveFailsBoth(t *testing.T) {
	play(t, testranks.Config{Size: 2}, func(p *multicastRank) {
		m := p.alloc(1000)
		if p.Me == 0 {
			p.Fails(p.sumOnce(m), group.ErrMismatch, "Close or Resize on rank 1")
		}
		p.Fails(m.Close(p.Ctx), group.ErrMismatch, "Close or Resize on rank 1")
	})
}
