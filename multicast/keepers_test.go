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
func (p *multicastRank) trade(x gpumem.Tensor) gpumem.Tensor {
	p.Helper()
	exported, err := dlpack.Export(p.Ctx, p.S, x, dlpack.WithConsumerStream(dlpack.StreamOf(p.S)))
	p.OK(err)
	y, err := dlpack.Import(p.S, exported)
	p.OK(err)
	if y.DType() != x.DType() || !slices.Equal(y.Shape(), x.Shape()) || y.Buffer().ReadOnly() != x.Buffer().ReadOnly() ||
		must.Get(y.Ptr(p.S)) != must.Get(x.Ptr(p.S)) {
		p.Errorf("%v came back as %v, or at another address, or with other rights", x, y)
	}
	return y
}

func TestViewsThroughDLPack(t *testing.T) {
	play(t, testranks.Config{Size: 2}, func(p *multicastRank) {
		m := p.alloc(1000)
		matrix := func(view gpumem.Buffer) gpumem.Tensor { return must.Get(TensorAt(view, dtype.Float32, 5, 2, 3)) }
		values := func(scale float32) []float32 {
			return []float32{scale, 2 * scale, 3 * scale, 4 * scale, 5 * scale, 6 * scale}
		}
		expect := func(what string, x gpumem.Tensor, want []float32) {
			got := make([]float32, x.Len())
			if p.OK(gpumem.Download(p.Ctx, p.S, got, x)); !slices.Equal(got, want) {
				p.Errorf("%s is %v, want %v", what, got, want)
			}
		}
		own, other := p.trade(matrix(must.Get(m.Local()))), p.trade(matrix(must.Get(m.Peer(1-p.Me))))
		p.OK(gpumem.Upload(p.Ctx, p.S, other, values(float32(p.Me+1))))
		p.OK(m.Barrier(p.S))
		expect("what the other rank wrote", matrix(must.Get(m.Local())), values(float32(2-p.Me)))
		p.OK(m.AllReduce(p.S, own))
		expect("the sum", own, values(3))
		expect("the other rank's sum", other, values(3))

		for _, view := range []gpumem.Buffer{must.Get(m.PeerTable()), must.Get(m.Pad(1 - p.Me))} {
			traded := p.trade(must.Get(TensorAt(view, dtype.Int64, 0, 2)))
			p.holds("a table or a pad", traded.Buffer(), p.Read(view)[:16])
			p.OK(traded.Free())
		}
		p.Fails(m.Close(p.Ctx), gpumem.ErrBusy, "export")
		p.OK(errors.Join(own.Free(), other.Free()))
		p.closeOnceIdle(m)
	})
}

func TestTheMulticastAddressThroughDLPack(t *testing.T) {
	switched.play(t, switched.build(t), func(p *multicastRank) {
		m := p.alloc(1000)
		p.OK(p.trade(must.Get(TensorAt(must.Get(m.Multicast()), dtype.BFloat16, 8, 4, 8))).Free())
		p.closeOnceIdle(m)
	})
}

// closeOnceIdle outlasts the deleters of imports, which follow their work on another goroutine.
func (p *multicastRank) closeOnceIdle(m *Memory) {
	err := m.Close(p.Ctx)
	for errors.Is(err, gpumem.ErrBusy) {
		err = m.Close(p.Ctx)
	}
	p.OK(err)
}

func TestAGraphKeepsTheMemory(t *testing.T) {
	play(t, testranks.Config{Size: 1}, func(p *multicastRank) {
		m, x, err := AllocTensor(p.Ctx, p.Group, p.Dev, dtype.Float32, []int{4})
		p.OK(err)
		graph, err := p.S.Capture(func() error {
			return errors.Join(x.Buffer().Fill(p.S, 7),
				m.Signal(p.S, 0), m.Wait(p.S, 0), m.Barrier(p.S), m.AllReduce(p.S, x), m.Broadcast(p.S, x, 0), m.AllGather(p.S, x))
		})
		p.OK(err)
		p.Fails(m.Resize(p.Ctx, 32), gpumem.ErrBusy, "graph")
		p.Fails(m.Close(p.Ctx), gpumem.ErrBusy, "graph")
		p.OK(graph.Launch(p.S))
		p.holds("what the graph wrote", x.Buffer(), slices.Repeat([]byte{7}, 16))
		p.OK(errors.Join(graph.Close(), m.Signal(p.S, 0), m.Wait(p.S, 0)))
		p.closeOnceIdle(m)
	})
}
