package nccl_test

import (
	"errors"
	"strings"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/testutil/standin"
	"github.com/gpumem/gpumem/internal/testutil/testranks"
	"github.com/gpumem/gpumem/nccl"
)

func (g *commRank) checkWhatRegisters() {
	const small, large = 1000, 3 << 18 // elements; the second is more than a page
	windows, pool := g.windows(), g.NewAllocator(gpumem.AllocatorConfig{})
	direct := g.NewAllocator(gpumem.AllocatorConfig{Strategy: gpumem.Direct})
	driverPool := g.NewAllocator(gpumem.AllocatorConfig{Strategy: gpumem.DriverPool})
	shareable := g.NewAllocator(gpumem.AllocatorConfig{Shareable: true})
	for _, c := range []struct {
		byRank       [2]*gpumem.Allocator
		count        int
		path, reason string
	}{
		{[2]*gpumem.Allocator{windows, windows}, large, "buffer", ""},
		{[2]*gpumem.Allocator{shareable, shareable}, small, "buffer", ""},
		{[2]*gpumem.Allocator{direct, direct}, large, "buffer", "only on the network"},
		{[2]*gpumem.Allocator{pool, pool}, small, "none", "rank 0 is in pages that NCCL cannot export"},
		{[2]*gpumem.Allocator{windows, pool}, large, "none", "rank 1 is in pages that NCCL cannot export"},
		{[2]*gpumem.Allocator{driverPool, driverPool}, small, "none", "the driver's pool"},
		{[2]*gpumem.Allocator{windows, direct}, small, "none", "rank 1 is from cuMemAlloc and another"},
	} {
		x, err := c.byRank[g.Me].NewTensor(g.S, dtype.Float32, c.count)
		g.OK(err)
		r, err := g.comm.Register(g.Ctx, x.Buffer())
		if g.OK(err); r.Path() != c.path || !strings.Contains(r.Reason(), c.reason) || (r.Reason() == "") != (c.reason == "") {
			g.Errorf("got %q because %q; want %q because %q", r.Path(), r.Reason(), c.path, c.reason)
		}
		g.set(x, input(g.Me))
		g.OK(g.queue(nccl.AllReduce(x, x, nccl.Sum)))
		g.expect("sum with the path "+c.path, x, g.reduced(nccl.Sum, input))
		g.OK(r.Close(g.Ctx))
		g.OK(x.Free())
	}
}

func TestWhatRegisters(t *testing.T) {
	newMachine(t, standin.NCCLConfig{}).run(t, 2, (*commRank).checkWhatRegisters)
}

func TestWhatRegistersOnAGPU(t *testing.T) {
	onGPU(t, testranks.Config{Size: 2}, (*commRank).checkWhatRegisters)
}

func TestABufferAcrossExportablePagesIsNotRegistered(t *testing.T) {
	newMachine(t, standin.NCCLConfig{}).run(t, 1, func(g *commRank) {
		drv, page := (*core.Device)(g.Dev).Driver().Optional(), (*core.Device)(g.Dev).Info().PageSize
		start, err := drv.Reserve(2 * page)
		g.OK(err)
		for i := range 2 {
			handle, err := drv.CreateSharedPage(page)
			g.OK(err)
			g.OK(errors.Join(drv.Map(start+uintptr(i*page), page, handle), drv.ReleasePage(handle)))
		}
		g.OK(drv.Grant(start, 2*page))
		b, err := g.Dev.Wrap(start, page+1)
		g.OK(err)
		r, err := g.comm.Register(g.Ctx, b)
		if g.OK(err); r.Path() != "none" || !strings.Contains(r.Reason(), "spans several pages") {
			g.Errorf("got %q because %q", r.Path(), r.Reason())
		}
		g.OK(errors.Join(r.Close(g.Ctx), b.Free(), drv.Unmap(start, 2*page), drv.Unreserve(start, 2*page)))
	})
}
