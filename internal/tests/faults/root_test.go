package faults

import (
	"errors"
	"slices"
	"strings"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/internal/testutil/drivertest"
	"github.com/gpumem/gpumem/internal/testutil/standin"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
)

func TestSweepStreamsAndEvents(t *testing.T) {
	sweep(t, func(r *session) {
		other := must(r.Dev.NewStream(gpumem.WithPriority(-1)))
		adopted := must(r.Dev.AdoptStream(other.Handle()))
		start, end := must(r.Dev.NewEvent(gpumem.WithTiming())), must(r.Dev.NewEvent(gpumem.WithTiming()))
		x, pinned := r.tensor(64), r.tensorIn(r.Dev.Allocator(gpumem.Pinned), 64)
		check(r.S.Record(start))
		check(r.S.Run(func(data [][]byte) error { copy(data[0], same(7, 64)); return nil }, pinned.Buffer()))
		check(r.S.Record(end))
		check(adopted.Wait(end))
		check(x.CopyFrom(adopted, pinned))
		check(end.Sync(r.Ctx))
		check(expect(must(end.Done()) && must(end.Since(start)) >= 0, "the events are out of order"))
		check(r.holds(adopted, x.Buffer(), same(7, 64)))
		check(errors.Join(start.Close(), end.Close(), adopted.Close()))
		check(other.Close())
	})
}

func TestSweepTensors(t *testing.T) {
	sweep(t, func(r *session) {
		x, y := r.tensor(4, 8), r.tensor(4, 2)
		data := r.scribble(x)
		check(y.CopyBlock(r.S, x, gpumem.Block{Dim: 1, SrcStart: 3, Count: 2}))
		check(r.holds(r.S, y.Buffer(), slices.Concat(data[3:5], data[11:13], data[19:21], data[27:29])))
		for _, kind := range []gpumem.Kind{gpumem.Host, gpumem.Pinned, gpumem.GPU} {
			x = r.keep(must(x.Clone(r.S, r.Dev.Allocator(kind))))
		}
		check(r.holds(r.S, x.Buffer(), data))

		wide := must(r.S.NewTensor(dtype.Int64, 3))
		r.atEnd(wide.Free)
		check(gpumem.Fill(r.S, wide, int64(1<<40+5)))
		wide = must(wide.Resize(r.S, kib))
		check(expect(strings.Count(must(must(wide.Slice(0, 3)).Text(r.Ctx, r.S)), "1099511627781") == 3, "the text is wrong"))
	})
}

func TestSweepCopyBatch(t *testing.T) {
	sweep(t, func(r *session) {
		const count, piece = 32, 33
		dst, src := r.tensor(count, piece), r.tensor(count, piece)
		data := r.scribble(src)
		var copies []gpumem.Copy
		var want []byte
		for i := range count {
			copies = append(copies, gpumem.Copy{Dst: must(dst.At(i)).Buffer(), Src: must(src.At(count - 1 - i)).Buffer()})
			want = append(want, data[(count-1-i)*piece:][:piece]...)
		}
		check(r.S.CopyBatch(copies))
		check(r.holds(r.S, dst.Buffer(), want))
		check(dst.Buffer().Fill(r.S, 0))
		check(r.S.CopyBatchWith(copies, gpumem.WithCopyEngines()))
		check(r.holds(r.S, dst.Buffer(), want))
	})
}

func TestSweepCopyRows(t *testing.T) {
	sweep(t, func(r *session) {
		const layers, size = 4, 33
		src := r.tensor(layers, 2, size)
		want := r.scribble(src)
		// Each hop swaps the two rows of every layer.
		for _, hop := range []struct {
			kind   gpumem.Kind
			option gpumem.CopyOption
		}{{gpumem.GPU, nil}, {gpumem.Pinned, gpumem.WithCopyEngines()}, {gpumem.Host, nil}, {gpumem.GPU, gpumem.WithCopyEngines()}} {
			dst := r.tensorIn(r.Dev.Allocator(hop.kind), layers, 2, size)
			var pairs []gpumem.TensorPair
			for i := range layers {
				pairs = append(pairs, gpumem.TensorPair{Dst: must(dst.At(i)), Src: must(src.At(i))})
			}
			check(r.S.CopyRows(pairs, []int{0, 1}, []int{1, 0}, hop.option))
			src = dst
		}
		check(r.holds(r.S, src.Buffer(), want))
	})
}

func TestSweepManagedAndWrappedMemory(t *testing.T) {
	sweep(t, func(r *session) {
		x := r.tensorIn(r.Dev.Allocator(gpumem.Managed), 4*kib)
		check(x.Buffer().Advise(gpumem.PreferGPU))
		check(x.Buffer().Prefetch(r.S, gpumem.GPU))
		ptr := must(x.Ptr(r.S))
		check(expect(must(r.Dev.KindOf(ptr)) == gpumem.Managed, "the kind is wrong"))
		wrapped := must(r.Dev.Wrap(ptr, 4*kib))
		r.atEnd(wrapped.Free)
		check(wrapped.Fill(r.S, 3))
		check(r.holds(r.S, x.Buffer(), same(3, 4*kib)))
		check(expect(must(r.Dev.Available()) > 0, "nothing is available"))
		check(r.Dev.Do(func() error { return nil }))
	})
}

func TestSweepBudgets(t *testing.T) {
	testdev.NeedLinux(t, "pools that sleep")
	sweep(t, func(r *session) {
		budget := must(gpumem.NewBudget(4 * mib))
		first, second := r.NewAllocator(gpumem.AllocatorConfig{Budget: budget}), r.NewAllocator(gpumem.AllocatorConfig{Budget: budget})
		r.atEnd(first.Close)
		r.atEnd(second.Close)
		cached := must(first.Alloc(r.S, 4*mib))
		r.atEnd(func() error { _ = cached.Free(); return nil }) // unless it was evicted
		check(cached.Fill(r.S, 1))
		check(second.SetEvictor(func(gpumem.Shortfall) bool { return cached.Free() == nil }))
		zeroed := []gpumem.AllocOption{gpumem.WithZeros()}
		both := must(gpumem.AllocWaitAll(r.Ctx, r.S,
			gpumem.Need{Allocator: second, Size: kib, Options: zeroed}, gpumem.Need{Allocator: first, Size: kib, Options: zeroed}))
		r.atEnd(both[0].Free)
		r.atEnd(both[1].Free)
		check(first.Sleep(r.Ctx, gpumem.WithKeptCopy()))
		check(second.Sleep(r.Ctx, gpumem.WithDiscard()))
		check(errors.Join(budget.SetLimit(2*mib), first.SetLimit(2*mib)))
		check(first.WakeWait(r.Ctx))
		check(r.holds(r.S, both[1], same(0, kib)))
		check(expect(len(must(first.Segments())) > 0 && budget.Reserved() == 2*mib, "the accounts are wrong"))
	})
}

func TestSweepForeignCapture(t *testing.T) {
	sweep(t, func(r *session) {
		x := r.tensor(64)
		g := must(r.S.BeginForeignCapture())
		r.atEnd(g.Close)
		must(x.Ptr(r.S))
		check(g.End())
		check(g.Use(r.S))
		check(r.holds(r.S, x.Buffer(), r.scribble(x)))
	})
}

func TestSweepKernels(t *testing.T) {
	sweepStandIn(t, standin.New(t, standin.Config{}), func(r *session) {
		check(r.Dev.Preload())
		module, out := must(r.Dev.LoadModule([]byte(drivertest.PTX))), r.tensor(28)
		r.atEnd(module.Close)
		one := gpumem.Dim3{X: 1, Y: 1, Z: 1}
		cfg := gpumem.LaunchConfig{Grid: one, Block: one, SharedMemory: 64 * kib}
		check(r.S.Launch(must(module.Kernel("echo")), cfg, out, uint8(9), uint16(0), float32(0), uint64(0), [3]int32{}))
		check(r.holds(r.S, must(out.Buffer().Slice(0, 1)), []byte{9}))
	})
}
