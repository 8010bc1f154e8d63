package gpumem_test

import (
	"bytes"
	"errors"
	"runtime"
	"sync/atomic"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/internal/testutil/testkit"
)

func TestPendingFreesCostLaterCallsNothing(t *testing.T) {
	for _, strategy := range []gpumem.Strategy{gpumem.Direct, gpumem.DriverPool} {
		r := newPair(t)
		const count, size = 200, 256
		a, kept := r.NewAllocator(gpumem.AllocatorConfig{Strategy: strategy}), r.Alloc(gpumem.GPU, count*size)
		buffers, want := make([]gpumem.Buffer, count), []byte(nil)
		for i := range buffers {
			buffers[i], want = r.Own(a.Alloc(r.S, size)), append(want, bytes.Repeat([]byte{byte(i)}, size)...)
			r.OK(buffers[i].Fill(r.S, byte(i)))
		}
		r.Sync(r.S)
		var held []gpumem.Buffer // A GPU's own free would wait for the stall.
		garbage := func() float64 {
			return testing.AllocsPerRun(20, func() { held = append(held, need(a.Alloc(r.S, size))(t)) })
		}
		before := garbage()
		resume := r.Stall(r.aside)
		goroutines := runtime.NumGoroutine()
		for i, b := range buffers {
			r.OK(r.View(kept, i*size, size).CopyFrom(r.aside, b), b.Free())
		}
		if more := runtime.NumGoroutine() - goroutines; more > 4 {
			t.Errorf("%v: %d pending frees have %d goroutines", strategy, count, more)
		}
		if after := garbage(); after > before+10 {
			t.Errorf("%v: an Alloc makes %v objects beside pending frees, and %v beside none", strategy, after, before)
		}
		for _, b := range held {
			r.OK(b.Fill(r.S, 255))
		}
		resume()
		r.onAside().Holds(kept, want)
		r.Free(held...)
		r.Sync(r.S)
		need(a.Trim(r.Ctx, 0))(t)
		r.equal("reserved", a.Stats().Reserved, 0)
	}
}

func TestAPendingFreeWaitsOnlyForItsOwnStreams(t *testing.T) {
	r := newPair(t)
	var both, one atomic.Bool
	wrap := func(released *atomic.Bool) gpumem.Buffer {
		return r.Own(r.Dev.Wrap(r.Ptr(r.Alloc(gpumem.GPU, 256)), 256, gpumem.WithRelease(func() { released.Store(true) })))
	}
	first, second := wrap(&both), wrap(&one)
	resume, resumeAside := r.Stall(r.S), r.Stall(r.aside)
	r.OK(first.Fill(r.S, 1), first.Fill(r.aside, 1), first.Free(), second.Fill(r.S, 2), second.Free())
	resume()
	testkit.Eventually(r, "the later free is released", one.Load)
	r.equal("released under queued work", both.Load(), false)
	resumeAside()
	testkit.Eventually(r, "the earlier free is released", both.Load)
}

func TestPendingFreesSurviveEachFailedCall(t *testing.T) {
	for _, strategy := range []gpumem.Strategy{gpumem.Direct, gpumem.DriverPool} {
		testdev.Sweep(t, func(dev *gpumem.Device) error {
			s, err := dev.NewStream()
			aside, asideErr := dev.NewStream()
			a, allocatorErr := dev.NewAllocator(gpumem.AllocatorConfig{Strategy: strategy})
			if err := errors.Join(err, asideErr, allocatorErr); err != nil {
				return err
			}
			gate := make(chan struct{}, 1)
			defer close(gate)
			err = aside.Run(func([][]byte) error { <-gate; return nil })
			for i := 0; i < 3 && err == nil; i++ {
				var b gpumem.Buffer
				if b, err = a.Alloc(s, 256); err == nil {
					// A free that is not pending would wait for the stall on a GPU.
					if err = b.Fill(aside, 1); err != nil {
						gate <- struct{}{}
					}
					err = errors.Join(err, b.Free())
				}
			}
			return err
		})
	}
}
