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
)

func (r streamPair) elsewhere(step func() error) {
	r.Helper()
	done := make(chan error)
	go func() { done <- step() }()
	r.OK(<-done)
}

// housekeeping does on s all that makes an allocator go to the driver. doomed was last used on a stream that is now
// capturing, and fills its allocator's limit.
func (r streamPair) housekeeping(s *gpumem.Stream, a *gpumem.Allocator, doomed gpumem.Buffer) error {
	if err := doomed.Free(); err != nil {
		return err
	}
	moved, err := a.Alloc(s, doomed.Len())
	if err != nil {
		return err
	}
	errs := []error{moved.Fill(s, 2), moved.Free(), errorOf(a.Trim(r.Ctx, 0))}
	for _, config := range []gpumem.AllocatorConfig{{}, {Strategy: gpumem.DriverPool}, {Strategy: gpumem.Direct}, {Kind: gpumem.Pinned}} {
		first, err := r.Dev.NewAllocator(config)
		if err != nil {
			return err
		}
		b, err := first.Alloc(s, 1<<20)
		errs = append(errs, err, b.Fill(s, 3), b.Free(), s.Sync(r.Ctx), errorOf(first.Trim(r.Ctx, 0)))
	}
	runtime.GC()
	return errors.Join(errs...)
}

func (r streamPair) doomed() (*gpumem.Allocator, gpumem.Buffer) {
	a := r.pagedPool(4 << 20)
	b := r.Own(a.Alloc(r.S, 4<<20))
	r.OK(b.Fill(r.S, 1))
	return a, b
}

func TestHousekeepingDuringACapture(t *testing.T) {
	withGraphs(t, func(r streamPair) {
		for _, on := range []func(func() error){r.elsewhere, func(step func() error) { r.OK(step()) }} {
			a, doomed := r.doomed()
			out := r.zeroed(gpumem.GPU, 64)
			g := r.capture(func() {
				on(func() error { return r.housekeeping(r.aside, a, doomed) })
				r.OK(out.Fill(r.S, 4))
			})
			r.OK(g.Launch(r.S))
			r.holdsOnly(out, 4)
		}
	})
}

func TestCaptureMovesPagesForItself(t *testing.T) {
	withGraphs(t, func(r streamPair) {
		a, doomed := r.onAside().doomed()
		var b gpumem.Buffer
		g := r.capture(func() {
			r.OK(doomed.Free())
			b = r.Own(a.Alloc(r.S, doomed.Len()))
			r.OK(b.Fill(r.S, 5))
		})
		r.OK(g.Launch(r.S))
		r.holdsOnly(b, 5)
	})
}

func TestFreeDuringACaptureWaitsForEarlierWork(t *testing.T) {
	withGraphs(t, func(r streamPair) {
		old, saved := r.Alloc(gpumem.GPU, 256), r.Alloc(gpumem.GPU, 256)
		r.OK(old.Fill(r.S, 1), saved.CopyFrom(r.S, old))
		resume := r.Stall(r.S)
		r.OK(saved.Fill(r.S, 0), saved.CopyFrom(r.S, old))
		r.capture(func() {
			r.OK(old.Free())
			fresh := r.Alloc(gpumem.GPU, 256)
			r.elsewhere(func() error { return fresh.Fill(r.aside, 2) })
			r.settle()
			resume()
			r.OK(r.aside.Sync(r.Ctx))
		})
		r.holdsOnly(saved, 1)
	})
}

// Each of the other goroutine's fills runs at once, goes into a graph or is refused. None may reach a later owner.
func TestCaptureRacesWithCallsOnItsStream(t *testing.T) {
	withGraphs(t, func(r streamPair) {
		var stop atomic.Bool
		var fills atomic.Int64
		var other sync.WaitGroup
		halt := func() { stop.Store(true); other.Wait() }
		defer halt()
		other.Go(func() {
			for ; !stop.Load() && fills.Load() < 20000; fills.Add(1) {
				b, err := r.S.Alloc(256)
				if err = errors.Join(err, b.Fill(r.S, 1), b.Free()); err != nil && !errors.Is(err, gpumem.ErrCapturing) {
					r.Error(err)
				}
				runtime.Gosched()
			}
		})
		var graphs []*gpumem.Graph
		for seen := int64(0); seen < 300; {
			g, err := r.S.Capture(func() error { runtime.Gosched(); return nil })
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
			r.OK(g.Launch(r.S), g.Close())
		}
		r.holdsOnly(later, 0)
	})
}

// foreignLibrary captures on a stream by itself.
type foreignLibrary func(s *gpumem.Stream, queue func()) (driver.Graph, error)

// inGlobalMode is how PyTorch captures: any thread's careless call spoils it.
func inGlobalMode(r streamPair, path string) foreignLibrary {
	api := need(cu.Load(path))(r)
	return func(s *gpumem.Stream, queue func()) (g driver.Graph, err error) {
		err = r.Dev.Do(func() (err error) {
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

func (r streamPair) driver() driver.Device { return (*core.Device)(r.Dev).Driver() }

func (r streamPair) throughDriver(s *gpumem.Stream, queue func()) (driver.Graph, error) {
	r.OK(r.driver().BeginCapture(driver.Stream(s.Handle())))
	queue()
	return r.driver().EndCapture(driver.Stream(s.Handle()))
}

func TestForeignCapture(t *testing.T) {
	t.Run("device", func(t *testing.T) {
		if r := newPair(t); r.OnHost() {
			r.foreignCapture(r.throughDriver)
		} else {
			r.foreignCapture(inGlobalMode(r, "libcuda.so.1"))
		}
	})
	t.Run("standin", func(t *testing.T) {
		lib := standin.New(t, standin.Config{})
		r := standInPair(t, lib, 0)
		r.foreignCapture(inGlobalMode(r, lib.Path))
	})
}

func (r streamPair) foreignCapture(capture foreignLibrary) {
	r.S = need(r.Dev.AdoptStream(r.NewStream().Handle()))(r)
	defer func() { r.OK(r.S.Close()) }()
	drv, handle, pool := r.driver(), driver.Stream(r.S.Handle()), r.NewAllocator(gpumem.AllocatorConfig{})
	a, doomed := r.doomed()
	scratch, out := r.Own(pool.Alloc(r.S, 256)), r.zeroed(gpumem.GPU, 256)

	keeper := need(r.S.BeginForeignCapture())(r)
	theirs := need(capture(r.S, func() {
		r.OK(drv.Fill(handle, r.Ptr(scratch), 6, 1, 256), out.CopyFrom(r.S, scratch), scratch.Free())
		r.elsewhere(func() error { return r.housekeeping(r.aside, a, doomed) })
		r.refused(keeper.End(), gpumem.ErrCapturing)
		r.refused(keeper.Use(r.aside), gpumem.ErrCapturing)
	}))(r)
	r.OK(keeper.End(), keeper.End())

	next := r.Own(pool.Alloc(r.S, 256))
	r.OK(next.Fill(r.S, 7), keeper.Use(r.S), drv.LaunchGraph(theirs, handle), drv.DestroyGraph(theirs))
	r.holdsOnly(out, 6)
	r.holdsOnly(next, 7)
	r.inUse(pool, 512)
	r.OK(keeper.Close())
	r.inUse(pool, 256)
	r.refused(keeper.Use(r.S), gpumem.ErrClosed)
}

func TestSpoiledCaptureEnds(t *testing.T) {
	check := func(r streamPair, path string) {
		api, b := need(cu.Load(path))(r), r.Alloc(gpumem.GPU, 64)
		_, err := r.S.Capture(func() error {
			return errors.Join(b.Fill(r.S, 1), b.Free(), r.Dev.Do(func() error {
				c := api.Caller()
				defer c.Release()
				c.MemAlloc(ffi.New[uintptr](c.Frame), 64)
				return nil
			}))
		})
		r.refused(err, "spoiled")
		r.inUse(r.Dev.Allocator(gpumem.GPU), 0)
		r.holdsOnly(r.zeroed(gpumem.GPU, 64), 0)
	}
	t.Run("gpu", func(t *testing.T) { check(gpuPair(t), "libcuda.so.1") })
	t.Run("standin", func(t *testing.T) {
		lib := standin.New(t, standin.Config{})
		check(standInPair(t, lib, 0), lib.Path)
	})
}
