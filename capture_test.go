package gpumem_test

import (
	"errors"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/driver/cuda/cu"
	"github.com/gpumem/gpumem/internal/sys/ffi"
	"github.com/gpumem/gpumem/internal/testutil/standin"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
)

func (r rig) elsewhere(step func() error) {
	r.Helper()
	done := make(chan error)
	go func() { done <- step() }()
	r.ok(<-done)
}

// housekeeping does on s all that makes an allocator go to the driver. doomed was last used on a stream that is now
// capturing, and fills its allocator's limit.
func (r rig) housekeeping(s *gpumem.Stream, a *gpumem.Allocator, doomed gpumem.Buffer) error {
	if err := doomed.Free(); err != nil {
		return err
	}
	moved, err := a.Alloc(s, doomed.Len())
	if err != nil {
		return err
	}
	errs := []error{moved.Fill(s, 2), moved.Free(), errorOf(a.Trim(r.ctx(), 0))}
	for _, config := range []gpumem.AllocatorConfig{{}, {Strategy: gpumem.DriverPool}, {Strategy: gpumem.Direct}, {Kind: gpumem.Pinned}} {
		first, err := r.dev.NewAllocator(config)
		if err != nil {
			return err
		}
		b, err := first.Alloc(s, 1<<20)
		errs = append(errs, err, b.Fill(s, 3), b.Free(), s.Sync(r.ctx()), errorOf(first.Trim(r.ctx(), 0)))
	}
	runtime.GC()
	return errors.Join(errs...)
}

func (r rig) doomed() (*gpumem.Allocator, gpumem.Buffer) {
	a := r.pagedPool(4 << 20)
	b := r.own(a.Alloc(r.s, 4<<20))
	r.ok(b.Fill(r.s, 1))
	return a, b
}

func TestHousekeepingDuringACapture(t *testing.T) {
	withGraphs(t, func(r rig) {
		for _, on := range []func(func() error){r.elsewhere, func(step func() error) { r.ok(step()) }} {
			a, doomed := r.doomed()
			out := r.zeroed(gpumem.GPU, 64)
			g := r.capture(func() {
				on(func() error { return r.housekeeping(r.aside, a, doomed) })
				r.ok(out.Fill(r.s, 4))
			})
			r.ok(g.Launch(r.s))
			r.holdsOnly(out, 4)
		}
	})
}

func TestCaptureMovesPagesForItself(t *testing.T) {
	withGraphs(t, func(r rig) {
		a, doomed := rig{r.T, r.dev, r.aside, nil}.doomed()
		var b gpumem.Buffer
		g := r.capture(func() {
			r.ok(doomed.Free())
			b = r.own(a.Alloc(r.s, doomed.Len()))
			r.ok(b.Fill(r.s, 5))
		})
		r.ok(g.Launch(r.s))
		r.holdsOnly(b, 5)
	})
}

func TestFreeDuringACaptureWaitsForEarlierWork(t *testing.T) {
	withGraphs(t, func(r rig) {
		old, saved := r.alloc(gpumem.GPU, 256), r.alloc(gpumem.GPU, 256)
		addr := r.ptr(old)
		r.ok(old.Fill(r.s, 1), saved.CopyFrom(r.s, old))
		resume := r.stall(r.s)
		r.ok(saved.Fill(r.s, 0), saved.CopyFrom(r.s, old))
		r.capture(func() {
			r.ok(old.Free())
			fresh := r.alloc(gpumem.GPU, 256)
			r.equal("the reused address", r.ptr(fresh), addr)
			r.elsewhere(func() error { return fresh.Fill(r.aside, 2) })
			r.settle()
			resume()
			r.ok(r.aside.Sync(r.ctx()))
		})
		r.holdsOnly(saved, 1)
	})
}

// Each of the other goroutine's fills runs at once, goes into a graph or is refused. None may reach a later owner.
func TestCaptureRacesWithCallsOnItsStream(t *testing.T) {
	withGraphs(t, func(r rig) {
		var stop atomic.Bool
		var fills atomic.Int64
		var other sync.WaitGroup
		halt := func() { stop.Store(true); other.Wait() }
		defer halt()
		other.Go(func() {
			for ; !stop.Load() && fills.Load() < 20000; fills.Add(1) {
				b, err := r.s.Alloc(256)
				if err = errors.Join(err, b.Fill(r.s, 1), b.Free()); err != nil && !errors.Is(err, gpumem.ErrCapturing) {
					r.Error(err)
				}
				runtime.Gosched()
			}
		})
		var graphs []*gpumem.Graph
		for seen := int64(0); seen < 300; {
			g, err := r.s.Capture(func() error { runtime.Gosched(); return nil })
			if !errors.Is(err, gpumem.ErrBusy) {
				graphs = append(graphs, need(g, err)(r))
			}
			for seen == fills.Load() {
				runtime.Gosched()
			}
			seen = fills.Load()
		}
		halt()
		later := r.zeroed(gpumem.GPU, 256)
		for _, g := range graphs {
			r.ok(g.Launch(r.s), g.Close())
		}
		r.holdsOnly(later, 0)
	})
}

// foreignLibrary captures on a stream by itself.
type foreignLibrary func(s *gpumem.Stream, queue func()) (driver.Graph, error)

// inGlobalMode is how PyTorch captures: any thread's careless call spoils it.
func inGlobalMode(r rig, path string) foreignLibrary {
	api := need(cu.Load(path))(r)
	return func(s *gpumem.Stream, queue func()) (g driver.Graph, err error) {
		err = r.dev.Do(func() (err error) {
			c := api.Caller()
			defer c.Release()
			if err := c.StreamBeginCapture(s.Handle(), cu.STREAM_CAPTURE_MODE_GLOBAL).Err(); err != nil {
				return err
			}
			defer func() { g, err = r.driver().EndCapture(driver.Stream(s.Handle())) }()
			queue()
			return nil
		})
		return g, err
	}
}

func (r rig) driver() driver.Device { return (*core.Device)(r.dev).Driver() }

func (r rig) throughDriver(s *gpumem.Stream, queue func()) (driver.Graph, error) {
	r.ok(r.driver().BeginCapture(driver.Stream(s.Handle())))
	queue()
	return r.driver().EndCapture(driver.Stream(s.Handle()))
}

func TestForeignCapture(t *testing.T) {
	t.Run("device", func(t *testing.T) {
		if r := newRig(t); r.dev.Info().Backend == "host" {
			r.foreignCapture(r.throughDriver)
		} else {
			r.foreignCapture(inGlobalMode(r, "libcuda.so.1"))
		}
	})
	t.Run("standin", func(t *testing.T) {
		lib := standin.New(t, standin.Config{})
		r := standInRig(t, lib, 0)
		r.foreignCapture(inGlobalMode(r, lib.Path))
	})
}

func (r rig) foreignCapture(capture foreignLibrary) {
	r.s = need(r.dev.AdoptStream(testdev.NewStream(r, r.dev).Handle()))(r)
	defer func() { r.ok(r.s.Close()) }()
	drv, handle, pool := r.driver(), driver.Stream(r.s.Handle()), r.allocator(gpumem.AllocatorConfig{})
	a, doomed := r.doomed()
	scratch, out := r.own(pool.Alloc(r.s, 256)), r.zeroed(gpumem.GPU, 256)

	keeper := need(r.s.BeginForeignCapture())(r)
	theirs := need(capture(r.s, func() {
		r.ok(drv.Fill(handle, r.ptr(scratch), 6, 1, 256), out.CopyFrom(r.s, scratch), scratch.Free())
		r.elsewhere(func() error { return r.housekeeping(r.aside, a, doomed) })
		r.refused(keeper.End(), gpumem.ErrCapturing)
		r.refused(keeper.Use(r.aside), gpumem.ErrCapturing)
	}))(r)
	r.ok(keeper.End(), keeper.End())

	next := r.own(pool.Alloc(r.s, 256))
	r.ok(next.Fill(r.s, 7), keeper.Use(r.s), drv.LaunchGraph(theirs, handle), drv.DestroyGraph(theirs))
	r.holdsOnly(out, 6)
	r.holdsOnly(next, 7)
	r.inUse(pool, 512)
	r.ok(keeper.Close())
	r.inUse(pool, 256)
	r.refused(keeper.Use(r.s), gpumem.ErrClosed)
}

func TestSpoiledCaptureEnds(t *testing.T) {
	check := func(r rig, path string) {
		api, b := need(cu.Load(path))(r), r.alloc(gpumem.GPU, 64)
		_, err := r.s.Capture(func() error {
			return errors.Join(b.Fill(r.s, 1), b.Free(), r.dev.Do(func() error {
				c := api.Caller()
				defer c.Release()
				c.MemAlloc(ffi.New[uintptr](c.Frame), 64)
				return nil
			}))
		})
		r.refused(err, "spoiled")
		r.inUse(r.dev.Allocator(gpumem.GPU), 0)
		r.holdsOnly(r.zeroed(gpumem.GPU, 64), 0)
	}
	t.Run("gpu", func(t *testing.T) { check(gpuRig(t), "libcuda.so.1") })
	t.Run("standin", func(t *testing.T) {
		lib := standin.New(t, standin.Config{})
		check(standInRig(t, lib, 0), lib.Path)
	})
}
