package dlpack

import (
	"context"
	"errors"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/internal/testutil/testkit"
)

var kinds = []gpumem.Kind{gpumem.GPU, gpumem.Host, gpumem.Pinned, gpumem.Managed}

func TestEveryKindAndTypeComesBackAsItself(t *testing.T) {
	r := newExchange(t)
	roundTrips := []func(gpumem.Tensor) gpumem.Tensor{
		func(x gpumem.Tensor) gpumem.Tensor { return must.Get(Import(r.S, must.Get(Export(r.Ctx, r.S, x)))) },
		func(x gpumem.Tensor) gpumem.Tensor {
			return must.Get(ImportLegacy(r.S, must.Get(ExportLegacy(r.Ctx, r.S, x))))
		},
	}
	for _, kind := range kinds {
		for elem := dtype.Bool; elem.Valid(); elem++ {
			for i, dims := range [][]int{{}, {5}, {2, 0, 3}, {3, 4}, {1, 2, 1, 2, 1, 2, 1, 2}} {
				x := must.Get(r.Dev.Allocator(kind).NewTensor(r.S, elem, dims...))
				y := roundTrips[(i+int(elem))%2](x)
				if y.DType() != elem || !slices.Equal(y.Shape(), dims) || must.Get(y.Ptr(r.S)) != must.Get(x.Ptr(r.S)) ||
					x.Len() > 0 && y.Buffer().Kind() != kind {
					t.Errorf("%v came back as %v", x, y)
				}
				r.OK(errors.Join(x.Free(), y.Free()))
			}
		}
		testkit.Eventually(r, "every export has ended", func() bool { return r.Dev.Stats().Kinds[kind].InUse == 0 })
	}
	testkit.Eventually(r, "the empty ones have too", func() bool { return !errors.Is(r.Dev.Close(), gpumem.ErrBusy) })
}

func TestExportDescribesAView(t *testing.T) {
	r := newExchange(t)
	whole := must.Get(r.tensor(gpumem.GPU, make([]int32, 24)...).Reshape(4, 2, 3))
	m := must.Get(Export(r.Ctx, r.S, must.Get(whole.Slice(1, 2))))
	defer m.Delete()

	c := at[cVersioned](uintptr(m))
	shape, strides := readInts(c.tensor.shape, 3), readInts(c.tensor.strides, 3)
	if c.major != 1 || c.flags != 0 || c.tensor.ndim != 3 || c.tensor.data != must.Get(whole.Ptr(r.S))+24 ||
		!slices.Equal(shape, []int{2, 2, 3}) || !slices.Equal(strides, []int{6, 3, 1}) {
		t.Errorf("got %+v with shape %v and strides %v", *c, shape, strides)
	}
}

func TestDeviceLabels(t *testing.T) {
	r := newExchange(t)
	want := map[gpumem.Kind][]DeviceType{
		gpumem.GPU: {CUDA}, gpumem.Host: {CPU}, gpumem.Pinned: {CUDAHost, CPU}, gpumem.Managed: {CUDAManaged, CUDA, CPU},
	}
	for kind, allowed := range want {
		if r.Dev.Info().Backend == "host" {
			allowed = []DeviceType{CPU}
		}
		x := r.tensor(kind, 1)
		if got, _ := DeviceOf(x); got != allowed[0] {
			t.Errorf("%v is labelled %v, want %v", x, got, allowed[0])
		}
		for _, label := range []DeviceType{CPU, CUDA, CUDAHost, CUDAManaged, 10} {
			m, err := Export(r.Ctx, r.S, x, WithDeviceType(label))
			if !slices.Contains(allowed, label) {
				r.Fails(err, nil, "can be labelled")
			} else if r.OK(err); at[cVersioned](uintptr(m)).tensor.device.kind != int32(label) {
				t.Errorf("%v was not labelled %v", x, label)
			}
			m.Delete()
		}
	}
}

func TestReadOnly(t *testing.T) {
	r := newExchange(t)
	x := must.Get(Import(r.S, must.Get(Export(r.Ctx, r.S, r.tensor(gpumem.Host, 1), WithReadOnly()))))
	defer x.Free()
	if !x.Buffer().ReadOnly() {
		t.Error("the flag was lost on import")
	}
	m := must.Get(Export(r.Ctx, r.S, x))
	if flags := at[cVersioned](uintptr(m)).flags; flags != flagReadOnly {
		t.Errorf("the flags are %d", flags)
	}
	m.Delete()
	if _, err := ExportLegacy(r.Ctx, r.S, x); !errors.Is(err, gpumem.ErrReadOnly) {
		t.Errorf("the legacy form gave %v", err)
	}
	must.Get(ExportLegacy(r.Ctx, r.S, x, WithoutReadOnlyCheck())).Delete()
	r.OK(r.S.Sync(r.Ctx))
}

func TestExportHoldsUntilDeletedFromACThread(t *testing.T) {
	r := newExchange(t)
	p, x := r.peer(), r.tensor(gpumem.GPU, 1, 2)
	// More exports than a process can have callbacks.
	all := make([]Versioned, 2500)
	for i := range all {
		all[i] = must.Get(Export(r.Ctx, r.S, x, WithConsumerStream(NoSync)))
	}
	if _, err := x.Resize(r.S, 1<<20); !errors.Is(err, gpumem.ErrBusy) {
		t.Errorf("a move gave %v", err)
	}
	r.OK(x.Free())
	if err := r.Dev.Close(); !errors.Is(err, gpumem.ErrBusy) {
		t.Errorf("closing the device gave %v", err)
	}

	var group sync.WaitGroup
	for part := range slices.Chunk(all[1:], 500) {
		group.Go(func() {
			for _, m := range part {
				m.Delete()
				if p.call("delete_on_new_thread", sharedDeleter(), uintptr(m)) != 0 { // a second time does nothing
					t.Error("no thread")
				}
			}
		})
	}
	group.Wait()
	if inUse := r.Dev.Stats().Kinds[gpumem.GPU].InUse; inUse != 8 {
		t.Errorf("with one export left, %d bytes are in use", inUse)
	}
	p.call("delete_on_new_thread", sharedDeleter(), uintptr(all[0]))
	if inUse := r.Dev.Stats().Kinds[gpumem.GPU].InUse; inUse != 0 {
		t.Errorf("with no export left, %d bytes are in use", inUse)
	}
}

// consumers has the ways of naming a stream, and the streams that they name.
func (r exchange) consumers() map[Stream]*gpumem.Stream {
	own, legacy := r.NewStream(), must.Get(r.Dev.AdoptStream(0))
	all := map[Stream]*gpumem.Stream{StreamOf(own): own, LegacyDefault: legacy, PerThreadDefault: legacy}
	if isCUDA(r.Dev) {
		all[Unnamed] = legacy
	}
	return all
}

func TestConsumersStreamWaitsForOurs(t *testing.T) {
	r := newExchange(t)
	for name, consumer := range r.consumers() {
		x, next := r.tensor(gpumem.GPU, 1), r.tensor(gpumem.GPU, 2)
		resume := testdev.Stall(t, r.S)
		r.OK(x.CopyFrom(r.S, next))
		y := must.Get(Import(consumer, must.Get(Export(r.Ctx, r.S, x, WithConsumerStream(name)))))
		r.StillWaits(consumer)
		resume()
		if got := r.read(consumer, y); got[0] != 2 {
			t.Errorf("stream %d read %v", name, got)
		}
		r.OK(errors.Join(x.Free(), y.Free()))
		testkit.Eventually(r, "the export has ended", func() bool { return r.Dev.Stats().Kinds[gpumem.GPU].InUse == 4 })
		r.OK(next.Free())
	}
}

func TestExportToTheCPUWaits(t *testing.T) {
	r := newExchange(t)
	x := r.tensor(gpumem.Pinned, 1)
	resume := testdev.Stall(t, r.S)
	brief, cancel := context.WithTimeout(r.Ctx, 20*time.Millisecond)
	defer cancel()
	if _, err := Export(brief, r.S, x); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("on a stalled stream, got %v", err)
	}
	must.Get(Export(r.Ctx, r.S, x, WithConsumerStream(NoSync))).Delete()
	resume()
}

func TestMemoryOutlastsTheConsumersQueuedWork(t *testing.T) {
	r := newExchange(t)
	const size = 2 << 20
	for name, consumer := range r.consumers() {
		pool := must.Get(r.Dev.NewAllocator(gpumem.AllocatorConfig{Limit: size, MaxWait: -1}))
		x := must.Get(pool.NewTensor(r.S, dtype.Uint8, size))
		m := must.Get(Export(r.Ctx, r.S, x, WithConsumerStream(name)))
		resume := testdev.Stall(t, consumer)
		r.OK(x.Free())
		m.Delete()

		// The pool may refuse, or make the new owner's stream wait.
		if early, err := pool.Alloc(r.S, size); err == nil {
			r.StillWaits(r.S)
			r.OK(early.Free())
		}
		resume()
		testkit.Eventually(r, "the memory is reused", func() bool {
			b, err := pool.Alloc(r.S, size)
			return err == nil && b.Free() == nil
		})
		r.OK(pool.Close())
	}
}

func TestExportRefuses(t *testing.T) {
	r := newExchange(t)
	x, freed := r.tensor(gpumem.GPU, 1), r.tensor(gpumem.GPU, 1)
	r.OK(freed.Free())
	for words, c := range map[string]struct {
		s        *gpumem.Stream
		t        gpumem.Tensor
		consumer Stream
	}{
		"freed":             {r.S, freed, Unnamed},
		"zero value":        {r.S, gpumem.Tensor{}, Unnamed},
		"stream is nil":     {nil, x, Unnamed},
		"another device":    {newExchange(t).S, x, Unnamed},
		"-2 is not":         {r.S, x, -2},
		"consumer's stream": {r.S, x, 4095},
	} {
		_, err := Export(r.Ctx, c.s, c.t, WithConsumerStream(c.consumer), nil)
		r.Fails(err, nil, words)
	}
}
