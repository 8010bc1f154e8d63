package cuda

import (
	"errors"
	"testing"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/driver/cuda/cu"
	"github.com/gpumem/gpumem/internal/sys/ffi"
)

// capture runs fn on another thread while s captures in global mode, and returns how the capture ended.
func (f fixture) capture(s driver.Stream, fn func()) error {
	return f.Do(func() error {
		c := f.api.Caller()
		defer c.Release()
		f.ok(c.StreamBeginCapture(uintptr(s), cu.STREAM_CAPTURE_MODE_GLOBAL).Err())
		done := make(chan struct{})
		go func() {
			defer close(done)
			fn()
		}()
		<-done
		graph := ffi.New[uintptr](c.Frame)
		if err := c.StreamEndCapture(uintptr(s), graph).Err(); err != nil {
			return err
		}
		return c.GraphDestroy(*graph).Err()
	})
}

func TestHousekeepingSparesAGlobalCapture(t *testing.T) {
	onBoth(t, func(t *testing.T, f fixture) {
		captured, s, addr := f.stream(), f.stream(), f.alloc(driver.GPU, 64)
		for name, chore := range chores(f, s) {
			err := f.capture(captured, func() {
				if err := errors.Join(f.Fill(captured, addr, 1, 1, 64), chore()); err != nil {
					t.Errorf("%s during a capture: %v", name, err)
				}
			})
			if err != nil {
				t.Errorf("the capture after %s: %v", name, err)
			}
		}
	})
}

func chores(f fixture, s driver.Stream) map[string]func() error {
	all := map[string]func() error{
		"probing": func() error { return f.Supports(driver.FeatureHugePinning) },
		"streams": func() error {
			other, err := f.NewStream(0)
			if err != nil {
				return err
			}
			_, idleErr := f.StreamIdle(other)
			_, adoptErr := f.AdoptStream(other)
			return errors.Join(idleErr, adoptErr, f.DestroyStream(other))
		},
		"waiting": func() error {
			e, err := f.NewEvent(true)
			if err != nil {
				return err
			}
			err = errors.Join(f.Run(s, func() {}), f.Record(e, s), f.Await(f.t.Context(), e))
			_, elapsedErr := f.Elapsed(e, e)
			return errors.Join(err, elapsedErr, f.DestroyEvent(e))
		},
		"mapping": func() error {
			size := f.info.PageSize
			addr, reserveErr := f.Reserve(size)
			page, createErr := f.CreatePage(size)
			if err := errors.Join(reserveErr, createErr); err != nil {
				return err
			}
			return errors.Join(f.Map(addr, size, page), f.Grant(addr, size), f.Unmap(addr, size), f.ReleasePage(page), f.Unreserve(addr, size))
		},
		"pools": func() error {
			p, err := f.NewPool()
			if err != nil {
				return err
			}
			addr, err := f.PoolAlloc(p, s, 64)
			_, usageErr := f.PoolUsage(p)
			return errors.Join(err, usageErr, f.PoolFree(p, s, addr), f.TrimPool(p, 0), f.DestroyPool(p))
		},
	}
	for kind := range driver.Kind(driver.KindCount) {
		all[kind.String()+" memory"] = func() error {
			addr, err := f.Alloc(kind, 64)
			if err != nil {
				return err
			}
			_, kindErr := f.KindOf(addr)
			_, availableErr := f.Available()
			return errors.Join(kindErr, availableErr, f.Free(kind, addr, 64))
		}
	}
	return all
}

// This shows that the test above can fail.
func TestUnrelaxedAllocationBreaksAGlobalCapture(t *testing.T) {
	onBoth(t, func(t *testing.T, f fixture) {
		err := f.capture(f.stream(), func() {
			f.inContext(func(c cu.Caller) cu.Status { return c.MemAlloc(ffi.New[uintptr](c.Frame), 64) })
		})
		if cu.ResultOf(err) != cu.ERROR_STREAM_CAPTURE_INVALIDATED {
			t.Errorf("the capture ended with %v, want it invalidated", err)
		}
	})
}

func TestCapturingStreamRefusesRunAndQuery(t *testing.T) {
	onBoth(t, func(t *testing.T, f fixture) {
		s := f.stream()
		f.ok(f.capture(s, func() {
			if capturing, err := f.Capturing(s); !capturing || err != nil {
				t.Errorf("Capturing = %t, %v", capturing, err)
			}
			wantMessage(t, f.Run(s, func() { t.Error("the function ran") }), "capturing")
			_, err := f.StreamIdle(s)
			wantMessage(t, err, "capturing")
		}))
	})
}

func TestAdoptingACapturingStreamSparesTheCapture(t *testing.T) {
	onBoth(t, func(t *testing.T, f fixture) {
		s := f.stream()
		f.ok(f.capture(s, func() {
			if _, err := f.AdoptStream(s); err != nil {
				t.Error(err)
			}
		}))
	})
}
