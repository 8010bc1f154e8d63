package nccl_test

import (
	"context"
	"fmt"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/internal/sys/ffi"
	"github.com/gpumem/gpumem/internal/testutil/standin"
	"github.com/gpumem/gpumem/nccl"
)

// checkValues runs on the stand-ins and on a GPU alike.
func (g *commRank) checkValues() {
	g.checkReductions()
	g.checkParts()
	g.checkBroadcast()
	g.checkRing()
	g.checkRegistered("buffer", g.comm.Register)
	g.checkRegistered("window", g.comm.RegisterWindow)
	g.checkRawHandle()
}

// input differs by rank and place, and its sums and products are exact in every type of 8 bits or more but Float8.
func input(rank int) func(int) float32 {
	return func(i int) float32 { return float32(1 + (i*i+i/7+rank*(i%5+1))%3) }
}

func (g *commRank) reduced(r nccl.Reduction, value func(rank int) func(int) float32) func(int) float32 {
	return func(i int) float32 {
		total := value(0)(i)
		for rank := 1; rank < g.N; rank++ {
			x := value(rank)(i)
			total = [...]float32{nccl.Sum: total + x, nccl.Product: total * x, nccl.Max: max(total, x), nccl.Min: min(total, x)}[r]
		}
		return total
	}
}

func (g *commRank) checkReductions() {
	const count = 1001
	for _, t := range []dtype.Type{
		dtype.Float32, dtype.Float16, dtype.BFloat16, dtype.Float64, dtype.Int8, dtype.Uint8, dtype.Int32, dtype.Uint32, dtype.Int64, dtype.Uint64,
	} {
		src, dst := g.tensor(t, count, input(g.Me)), g.tensor(t, count, zero)
		g.OK(g.queue(nccl.AllReduce(dst, src, nccl.Sum)))
		g.expect("sum", dst, g.reduced(nccl.Sum, input))
		g.expect("the source", src, input(g.Me))
	}
	signed := func(rank int) func(int) float32 { return func(i int) float32 { return 2*input(rank)(i) - 3 } }
	for _, r := range []nccl.Reduction{nccl.Product, nccl.Max, nccl.Min} {
		x := g.tensor(dtype.Int32, count, signed(g.Me))
		g.OK(g.queue(nccl.AllReduce(x, x, r)))
		g.expect(r.String(), x, g.reduced(r, signed))
	}
	x := g.tensor(dtype.Int32, count, func(i int) float32 { return float32(g.N) * input(g.Me)(i) })
	g.OK(g.queue(nccl.AllReduce(x, x, nccl.Average)))
	g.expect("average", x, g.reduced(nccl.Sum, input))

	large, empty := g.tensor(dtype.Float32, 1<<18+3, input(g.Me)), g.tensor(dtype.Float32, 0, zero)
	g.OK(g.queue(nccl.AllReduce(empty, empty, nccl.Sum)))
	g.OK(g.queue(nccl.AllReduce(large, large, nccl.Sum), nccl.AllReduce(empty, empty, nccl.Sum)))
	g.expect("large sum", large, g.reduced(nccl.Sum, input))
}

func (g *commRank) checkParts() {
	const part = 334
	gathered := func(i int) float32 { return input(i / part)(i % part) }
	for _, t := range []dtype.Type{dtype.Int16, dtype.Int4} {
		all := g.tensor(t, g.N*part, zero)
		g.OK(g.queue(nccl.AllGather(all, g.tensor(t, part, input(g.Me)))))
		g.expect("all-gather", all, gathered)
	}
	scattered := func(i int) float32 { return g.reduced(nccl.Sum, input)(g.Me*part + i) }
	whole, dst := g.tensor(dtype.Float32, g.N*part, input(g.Me)), g.tensor(dtype.Float32, part, zero)
	g.OK(g.queue(nccl.ReduceScatter(dst, whole, nccl.Sum)))
	g.expect("reduce-scatter", dst, scattered)

	own := g.slice(whole, g.Me*part, part)
	g.OK(g.queue(nccl.ReduceScatter(own, whole, nccl.Sum)))
	g.OK(g.queue(nccl.AllGather(whole, own)))
	g.expect("both in place", whole, g.reduced(nccl.Sum, input))
}

func (g *commRank) checkBroadcast() {
	for root := range g.N {
		x := g.tensor(dtype.BFloat16, 77, input(g.Me))
		g.OK(g.queue(nccl.Broadcast(x, root)))
		g.expect(fmt.Sprint("broadcast from ", root), x, input(root))
	}
}

func (g *commRank) checkRing() {
	next, last := (g.Me+1)%g.N, (g.Me+g.N-1)%g.N
	out, in := g.tensor(dtype.Float32, 5000, input(g.Me)), g.tensor(dtype.Float32, 5000, zero)
	g.OK(g.queue(nccl.Send(out, next), nccl.Recv(in, last)))
	g.expect("ring", in, input(last))
	switch {
	case g.N > 1 && g.Me == 0:
		g.OK(g.queue(nccl.Send(in, 1)))
	case g.Me == 1:
		g.OK(g.queue(nccl.Recv(in, 0)))
		g.expect("lone receive", in, input(g.N-1))
	}
}

func (g *commRank) checkRegistered(what string, register func(context.Context, gpumem.Buffer) (*nccl.Registration, error)) {
	x := g.windowTensor(1 << 16)
	r, err := register(g.Ctx, x.Buffer())
	g.OK(err)
	g.Logf("%s: %s %s", what, r.Path(), r.Reason())
	g.set(x, input(g.Me))
	g.OK(g.queue(nccl.AllReduce(x, x, nccl.Sum)))
	if _, err = x.Resize(g.S, 1<<22); err == nil {
		g.Fatal("a registered buffer moved")
	}
	g.Fails(err, gpumem.ErrBusy, "")
	g.OK(r.Close(g.Ctx))
	g.OK(r.Close(g.Ctx))
	g.expect("sum in a "+what, x, g.reduced(nccl.Sum, input))
	g.OK(g.Barrier(g.Ctx))
}

func (g *commRank) checkRawHandle() {
	lib, err := ffi.Load(g.comm.Info().Library)
	g.OK(err)
	x := g.tensor(dtype.Float32, 10, input(g.Me))
	addr, err := x.Ptr(g.S)
	g.OK(err)
	g.OK(g.comm.Do(g.Ctx, g.S, func(comm uintptr) error {
		const float32Type, sum = 7, 0
		f := ffi.NewFrame()
		defer f.Release()
		if result := int32(f.Call(lib.Symbol("ncclAllReduce"), addr, addr, 10, float32Type, sum, comm, g.S.Handle())); result != 0 && result != 7 {
			return fmt.Errorf("result %d", result)
		}
		return nil
	}))
	g.expect("raw sum", x, g.reduced(nccl.Sum, input))
}

func TestValuesOnTheStandIns(t *testing.T) {
	m := newMachine(t, standin.NCCLConfig{})
	for size := 1; size <= 4; size++ {
		m.run(t, size, (*commRank).checkValues)
	}
}

func TestOlderReleases(t *testing.T) {
	newMachine(t, standin.NCCLConfig{Version: 21903}).run(t, 2, func(g *commRank) {
		g.checkValues()
		r, err := g.comm.RegisterWindow(g.Ctx, g.windowTensor(1).Buffer())
		if g.OK(err); r.Window() != 0 || r.Path() != "buffer" || r.Reason() != "windows need NCCL 2.27.0, and this is 2.19.3" {
			g.Errorf("got %q because %q", r.Path(), r.Reason())
		}
		x := g.tensor(dtype.Float8E4M3, 1, zero)
		g.Fails(g.queue(nccl.AllReduce(x, x, nccl.Sum)), nil, "NCCL 2.19.3 cannot reduce float8")
	})
}
