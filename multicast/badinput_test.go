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
func only[T any](p *player, odd, usual T) T {
	if p.me == 1 {
		return odd
	}
	return usual
}

func TestAllRanksRefuseABadAllocation(t *testing.T) {
	play(t, testranks.Config{Size: 3}, func(p *player) {
		alloc := func(dev *gpumem.Device, size int, opts ...Option) error {
			_, err := Alloc(p.Ctx, p.Group, dev, size, opts...)
			return err
		}
		tensor := func(t dtype.Type, dims ...int) error {
			_, _, err := AllocTensor(p.Ctx, p.Group, p.dev, t, dims)
			return err
		}
		p.fails(alloc(p.dev, only(p, 65, 64)), group.ErrMismatch, "64 bytes", "65 bytes")
		p.fails(alloc(p.dev, 64, WithLabel(only(p, "keys", "values"))), group.ErrMismatch, "keys")
		p.fails(alloc(p.dev, 64, only(p, WithPath(Peer), nil)), group.ErrMismatch, "peer")
		p.fails(tensor(only(p, dtype.Float16, dtype.BFloat16), 8), group.ErrMismatch, "bfloat16")
		p.fails(tensor(dtype.Float16, only(p, []int{2, 4}, []int{4, 2})...), group.ErrMismatch, "[2 4]")
		p.fails(tensor(dtype.Float16, only(p, -2, 2), -4), nil, "shape")
		p.fails(tensor(dtype.Float16, math.MaxInt, math.MaxInt), nil, "more elements")
		p.fails(tensor(0, 4), nil, "type")
		for _, size := range []int{0, -1, math.MaxInt} {
			p.fails(alloc(p.dev, only(p, size, 64)), nil, "rank 1", "size")
		}
		p.fails(alloc(only(p, nil, p.dev), 64), nil, "rank 1", "device")
		p.fails(alloc(p.dev, 64, WithPath(9)), nil, "Path(9)")
		p.fails(alloc(p.dev, 64, WithHandles(9)), nil, "Handles(9)")
		p.fails(alloc(p.dev, 1<<42), gpumem.ErrOutOfMemory)
		p.fails(alloc(p.dev, 64, WithPath(Switch)), errors.ErrUnsupported, "switch") // They share a device.
		if p.dev.Require(gpumem.FeatureFabric) != nil {
			p.fails(alloc(p.dev, 64, WithHandles(Fabric)), errors.ErrUnsupported, "fabric")
		}

		m := p.alloc(1000, WithPath(Peer), WithHandles(Descriptors))
		p.fails(m.Resize(p.Ctx, only(p, 2000, 3000)), group.ErrMismatch)
		p.fails(m.Resize(p.Ctx, only(p, 0, 3000)), nil, "rank 1")
		p.ok(errors.Join(p.sumOnce(m), m.Close(p.Ctx)))
	})
}

func TestBadCallsQueueNothing(t *testing.T) {
	play(t, testranks.Config{Size: 2}, func(p *player) {
		m := p.alloc(1000)
		local, private := must.Get(m.Local()), must.Get(p.s.NewTensor(dtype.Float32, 4))
		defer private.Free()
		if p.me == 0 {
			p.checkBadViews(m)
			x := must.Get(TensorAt(local, dtype.Float32, 0, 3))
			for _, outside := range []gpumem.Buffer{private.Buffer(), must.Get(m.Peer(1)), must.Get(m.Pad(0))} {
				p.fails(m.AllReduce(p.s, must.Get(gpumem.AsTensor(outside, dtype.Float32, 4))), nil, "inside this rank's block")
			}
			p.fails(m.AllReduce(p.s, gpumem.Tensor{}), nil, "never allocated")
			p.fails(m.AllReduce(p.s, asBytes(local)), nil, "uint8", "bfloat16")
			p.fails(m.AllGather(p.s, x), nil, "equal parts")
			p.fails(m.AllGather(p.s, must.Get(TensorAt(local, dtype.Int4, 0, 2))), nil, "whole bytes")
			p.fails(m.Barrier(nil), nil, "stream")
			p.fails(m.Barrier(testdev.NewStream(p.t, testdev.Open(p.t))), nil, "device")
			p.fails(m.Close(nil), nil, "context") //nolint:staticcheck // That is the bad input.
			for _, rank := range []int{-1, 2} {
				for _, err := range []error{m.Broadcast(p.s, x, rank), m.Signal(p.s, rank), m.Wait(p.s, rank)} {
					p.fails(err, nil, "no rank")
				}
			}
		}
		p.ok(errors.Join(p.sumOnce(m), m.Close(p.Ctx)))
	})
}

func (p *player) checkBadViews(m *Memory) {
	local := must.Get(m.Local())
	for _, c := range [][2]int{{-1, 1}, {250, 1}, {251, 0}, {0, 251}, {math.MaxInt, 1}, {1, math.MaxInt}, {0, -1}} {
		_, err := TensorAt(local, dtype.Float32, c[0], c[1])
		p.fails(err, nil)
	}
	_, err := TensorAt(local, dtype.Int4, 1, 2)
	p.fails(err, nil, "start on a byte")
	_, err = m.Peer(2)
	p.fails(err, nil, "no rank 2")
	_, err = m.Pad(-1)
	p.fails(err, nil, "no rank -1")
	p.fails(local.Free(), gpumem.ErrNotOwner)
	p.fails(must.Get(m.PeerTable()).Fill(p.s, 0), gpumem.ErrReadOnly)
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
	for name, odd := range map[string]func(*player, *Memory, gpumem.Buffer) error{
		"length": func(p *player, m *Memory, b gpumem.Buffer) error {
			return m.AllReduce(p.s, must.Get(TensorAt(b, dtype.Float16, 0, 9)))
		},
		"offset": func(p *player, m *Memory, b gpumem.Buffer) error {
			return m.AllReduce(p.s, must.Get(TensorAt(b, dtype.Float16, 1, 8)))
		},
		"type": func(p *player, m *Memory, b gpumem.Buffer) error {
			return m.AllReduce(p.s, must.Get(TensorAt(b, dtype.BFloat16, 0, 8)))
		},
		"operation": func(p *player, m *Memory, _ gpumem.Buffer) error { return m.Barrier(p.s) },
	} {
		t.Run(name, func(t *testing.T) {
			play(t, testranks.Config{Size: 3}, func(p *player) {
				m := p.alloc(1000)
				_ = p.Barrier(p.Ctx) // A quicker pair of ranks may have failed the group by its end.
				var err error
				if local := must.Get(m.Local()); p.me == 1 {
					err = odd(p, m, local)
				} else {
					err = m.AllReduce(p.s, must.Get(TensorAt(local, dtype.Float16, 0, 8)))
				}
				if err != nil {
					p.fails(err, group.ErrMismatch)
				}
				<-p.Done()
				p.fails(m.Barrier(p.s), group.ErrMismatch)
				p.fails(p.s.Sync(p.Ctx), group.ErrMismatch)
				p.fails(m.Close(p.Ctx), group.ErrFailed)
			})
		})
	}
}

func TestCloseFindsWaitsThatCannotPass(t *testing.T) {
	if onGPU {
		t.Skip("goroutine ranks on a GPU would block in the call that has no match")
	}
	for _, c := range []struct {
		size  int
		queue func(*player, *Memory) error
	}{
		{1, func(p *player, m *Memory) error { return m.Wait(p.s, 0) }},
		{2, func(p *player, m *Memory) error { return m.Wait(p.s, 1) }},
		{2, func(p *player, m *Memory) error { return m.Barrier(p.s) }},
	} {
		play(t, testranks.Config{Size: c.size}, func(p *player) {
			m := p.alloc(1)
			if p.me == 0 {
				p.ok(c.queue(p, m))
			}
			_ = p.Barrier(p.Ctx) // A quicker rank's Close may have failed the group by its end.
			p.fails(m.Close(p.Ctx), group.ErrMismatch)
			if p.me == 0 {
				p.fails(p.s.Sync(p.Ctx), group.ErrMismatch)
			}
		})
	}
}

// A rank that returns early runs its deferred Close, while the other waits for a sum.
func TestCloseAgainstACollectiveFailsBoth(t *testing.T) {
	play(t, testranks.Config{Size: 2}, func(p *player) {
		m := p.alloc(1000)
		if p.me == 0 {
			p.fails(p.sumOnce(m), group.ErrMismatch, "Close or Resize on rank 1")
		}
		p.fails(m.Close(p.Ctx), group.ErrMismatch, "Close or Resize on rank 1")
	})
}
