package multicast

import (
	"errors"
	"slices"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dlpack"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testranks"
)

// trade exports x and imports it again, as a framework would.
func (p *player) trade(x gpumem.Tensor) gpumem.Tensor {
	p.t.Helper()
	exported, err := dlpack.Export(p.Ctx, p.s, x, dlpack.WithConsumerStream(dlpack.StreamOf(p.s)))
	p.ok(err)
	y, err := dlpack.Import(p.s, exported)
	p.ok(err)
	if y.DType() != x.DType() || !slices.Equal(y.Shape(), x.Shape()) || y.Buffer().ReadOnly() != x.Buffer().ReadOnly() ||
		must.Get(y.Ptr(p.s)) != must.Get(x.Ptr(p.s)) {
		p.t.Errorf("%v came back as %v, or at another address, or with other rights", x, y)
	}
	return y
}

func TestViewsThroughDLPack(t *testing.T) {
	play(t, testranks.Config{Size: 2}, func(p *player) {
		m := p.alloc(1000)
		matrix := func(view gpumem.Buffer) gpumem.Tensor { return must.Get(TensorAt(view, dtype.Float32, 5, 2, 3)) }
		values := func(scale float32) []float32 {
			return []float32{scale, 2 * scale, 3 * scale, 4 * scale, 5 * scale, 6 * scale}
		}
		expect := func(what string, x gpumem.Tensor, want []float32) {
			got := make([]float32, x.Len())
			if p.ok(gpumem.Download(p.Ctx, p.s, got, x)); !slices.Equal(got, want) {
				p.t.Errorf("%s is %v, want %v", what, got, want)
			}
		}
		own, other := p.trade(matrix(must.Get(m.Local()))), p.trade(matrix(must.Get(m.Peer(1-p.me))))
		p.ok(gpumem.Upload(p.Ctx, p.s, other, values(float32(p.me+1))))
		p.ok(m.Barrier(p.s))
		expect("what the other rank wrote", matrix(must.Get(m.Local())), values(float32(2-p.me)))
		p.ok(m.AllReduce(p.s, own))
		expect("the sum", own, values(3))
		expect("the other rank's sum", other, values(3))

		for _, view := range []gpumem.Buffer{must.Get(m.PeerTable()), must.Get(m.Pad(1 - p.me))} {
			traded := p.trade(must.Get(TensorAt(view, dtype.Int64, 0, 2)))
			p.holds("a table or a pad", traded.Buffer(), p.read(view)[:16])
			p.ok(traded.Free())
		}
		p.fails(m.Close(p.Ctx), gpumem.ErrBusy, "export")
		p.ok(errors.Join(own.Free(), other.Free()))
		p.closeOnceIdle(m)
	})
}

func TestTheMulticastAddressThroughDLPack(t *testing.T) {
	switched.play(t, switched.build(t), func(p *player) {
		m := p.alloc(1000)
		p.ok(p.trade(must.Get(TensorAt(must.Get(m.Multicast()), dtype.BFloat16, 8, 4, 8))).Free())
		p.closeOnceIdle(m)
	})
}

// closeOnceIdle outlasts the deleters of imports, which follow their work on another goroutine.
func (p *player) closeOnceIdle(m *Memory) {
	err := m.Close(p.Ctx)
	for errors.Is(err, gpumem.ErrBusy) {
		err = m.Close(p.Ctx)
	}
	p.ok(err)
}

func TestGraphsTakeViewsButNoSignals(t *testing.T) {
	play(t, testranks.Config{Size: 1}, func(p *player) {
		m, x, err := AllocTensor(p.Ctx, p.Group, p.dev, dtype.Float32, []int{4})
		p.ok(err)
		var refusals []error
		graph, err := p.s.Capture(func() error {
			refusals = []error{
				m.Signal(p.s, 0), m.Wait(p.s, 0), m.Barrier(p.s), m.AllReduce(p.s, x), m.Broadcast(p.s, x, 0), m.AllGather(p.s, x),
			}
			return x.Buffer().Fill(p.s, 7)
		})
		p.ok(err)
		for _, err := range refusals {
			p.fails(err, gpumem.ErrCapturing)
		}
		p.fails(m.Resize(p.Ctx, 32), gpumem.ErrBusy, "graph")
		p.fails(m.Close(p.Ctx), gpumem.ErrBusy, "graph")
		p.ok(graph.Launch(p.s))
		p.holds("what the graph wrote", x.Buffer(), slices.Repeat([]byte{7}, 16))
		p.ok(errors.Join(graph.Close(), m.Signal(p.s, 0), m.Wait(p.s, 0)))
		p.closeOnceIdle(m)
	})
}
