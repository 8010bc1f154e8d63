package model

import (
	"errors"
	"runtime"
	"runtime/debug"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/testutil/standin"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
)

// unless drops the errors that a race or an order of closing may rightly give.
func unless(err error, allowed ...error) error {
	for _, one := range allowed {
		if errors.Is(err, one) {
			return nil
		}
	}
	return err
}

func orders(rest []int) (all [][]int) {
	if len(rest) == 0 {
		return [][]int{nil}
	}
	for i, last := range rest {
		for _, order := range orders(append(append([]int(nil), rest[:i]...), rest[i+1:]...)) {
			all = append(all, append(order, last))
		}
	}
	return all
}

func TestCloseInEveryOrder(t *testing.T) {
	for _, v := range []variant{paged, pinned, driverPool, direct} {
		t.Run(v.name, func(t *testing.T) {
			survivor := newPooled(t, v)
			s := survivor.NewStream()
			kept := survivor.filled(s, kib, 7)
			for i, order := range orders([]int{0, 1, 2, 3}) {
				if !survivor.OnHost() && i%5 != 0 {
					continue
				}
				r := newPooled(t, v)
				s := r.NewStream()
				b := r.filled(s, kib, 1)
				steps := []func() error{b.Free, s.Close, r.pool.Close, r.Dev.Close}
				for _, step := range order {
					r.OK(unless(steps[step](), gpumem.ErrLeak, gpumem.ErrClosed))
				}
				r.Is(b.Free(), gpumem.ErrClosed)
				r.Is(b.Fill(s, 0), gpumem.ErrClosed)
				r.OK(errors.Join(s.Close(), r.pool.Close(), r.Dev.Close()))
			}
			runtime.GC()
			survivor.expect(s, kept, 7)
			survivor.Free(kept)
		})
	}
}

func TestCloseWaitsForQueuedWork(t *testing.T) {
	each(t, variants, func(r *pooled) {
		s, seen := r.NewStream(), r.witness(64*kib)
		b := r.filled(s, seen.Len(), 1)
		r.OK(s.Run(func([][]byte) error { time.Sleep(10 * time.Millisecond); return nil }))
		r.OK(seen.CopyFrom(s, b))
		r.Is(r.pool.Close(), gpumem.ErrLeak)
		r.expect(s, seen, 1)
	})
}

// nested is a resource that draws on another allocator.
type nested struct{ parent *gpumem.Allocator }

func (n nested) Alloc(r gpumem.Request) (gpumem.Region, error) {
	b, err := n.parent.Alloc(nil, r.Size)
	if err != nil {
		return gpumem.Region{}, err
	}
	addr, err := core.Handle(b).Buffer().Addr()
	return gpumem.Region{Ptr: addr, Size: r.Size, Tag: b}, err
}

func (nested) Free(r gpumem.Region) error { return r.Tag.(gpumem.Buffer).Free() } //nolint:errcheck,forcetypeassert // Set above.

func TestDeviceClosesAnAllocatorBeforeTheOneItDrawsOn(t *testing.T) {
	r := newPooled(t, paged)
	parent, err := pinned.open(r.Dev)
	r.OK(err)
	r.OK(r.pool.Close()) // The next allocator takes this one's place, ahead of its parent.
	r.pool, err = r.Dev.NewAllocator(config{Kind: gpumem.Pinned, Resource: nested{parent}})
	r.OK(err)
	r.Free(r.alloc(nil, kib))
	r.OK(r.Dev.Close())
}

func TestWithoutTheCollector(t *testing.T) {
	defer debug.SetGCPercent(debug.SetGCPercent(-1))
	r := newPooled(t, paged.limited(8*page))
	s := r.NewStream()
	for range 10000 {
		r.Free(r.alloc(s, 2*page))
	}
	if stats := r.pool.Stats(); stats.PeakReserved != 2*page {
		t.Errorf("use is not flat: %v", stats)
	}
	for range 4 {
		r.alloc(s, 2*page)
	}
	runtime.GC()
	if oom := r.outOfMemory(s, 2*page); oom.InUse != 8*page || oom.Pending != 0 {
		t.Errorf("%+v", *oom)
	}
	err := r.pool.Close()
	if r.Is(err, gpumem.ErrLeak); !strings.Contains(err.Error(), "4 buffers") {
		t.Errorf("the report does not count the leaks: %v", err)
	}
}

// It uses the host device only, since CUDA would go on running the work that the latch gives up on.
func TestLostDevice(t *testing.T) {
	for _, v := range variants {
		t.Run(v.name, func(t *testing.T) {
			v.MaxWait = patience
			r := openPooled(t, v.limited(32*mib), "host", testdev.Options{})
			a, b := r.NewStream(), r.NewStream()
			kept, pending := r.filled(a, kib, 1), r.alloc(a, 24*mib)
			resume := r.Stall(b)
			_, err := pending.Ptr(b)
			r.OK(err)
			r.Free(pending)
			time.AfterFunc(5*time.Millisecond, func() { _ = r.drv.Latch().Trip(errors.New("a kernel faulted")) })
			_, err = r.pool.Alloc(a, 24*mib)
			resume()
			r.Is(err, gpumem.ErrDeviceLost)
			_, err = r.pool.Alloc(a, kib)
			r.Is(err, gpumem.ErrDeviceLost)
			r.Is(kept.Fill(a, 2), gpumem.ErrDeviceLost)
			r.Is(a.Sync(r.Ctx), gpumem.ErrDeviceLost)
			r.Free(kept)
			r.OK(errors.Join(a.Close(), r.pool.Close()))
		})
	}
}

func TestFreeRacesWithUseAndResize(t *testing.T) {
	each(t, []variant{paged, chunked, pinned, driverPool, direct}, func(r *pooled) {
		a, b := r.NewStream(), r.NewStream()
		for range 100 {
			buf := r.alloc(a, 4*kib)
			var next gpumem.Buffer
			r.OK(together(
				func() error { return unless(buf.Fill(b, 1), gpumem.ErrFreed) },
				func() error { _, err := buf.Resize(b, 8*kib); return unless(err, gpumem.ErrFreed) },
				func() error { _, err := buf.Resize(a, 16*kib); return unless(err, gpumem.ErrFreed) },
				func() error {
					other, err := buf.Retain()
					return errors.Join(unless(err, gpumem.ErrFreed), other.Free())
				},
				func() (err error) {
					runtime.Gosched()
					if err = buf.Free(); err == nil {
						next, err = r.pool.Alloc(a, 4*kib)
					}
					return errors.Join(err, next.Fill(a, 2))
				}))
			r.Sync(b)
			r.expect(a, next, 2)
			r.Free(next)
		}
		r.trimAll()
	})
}

func together(steps ...func() error) error {
	var group errgroup.Group
	start := make(chan struct{})
	for _, step := range steps {
		group.Go(func() error { <-start; return step() })
	}
	close(start)
	return group.Wait()
}

func TestCloseRacesWithEverything(t *testing.T) {
	for _, v := range []variant{paged.limited(4 * page), chunked, pinned, driverPool, direct} {
		t.Run(v.name, func(t *testing.T) {
			for round := range 30 {
				r := newPooled(t, v)
				a, b := r.NewStream(), r.NewStream()
				var busy sync.WaitGroup
				busy.Add(2)
				late := func(step func() error) func() error {
					return func() error { busy.Wait(); return unless(step(), gpumem.ErrLeak, gpumem.ErrClosed) }
				}
				trim := func() error { _, err := r.pool.Trim(r.Ctx, 0); return err }
				closers := []func() error{a.Close, r.pool.Close, trim}
				r.OK(together(r.churnUntilClosed(a, b, &busy), r.churnUntilClosed(b, a, &busy),
					late(closers[round%len(closers)]), late(r.Dev.Close)))
				if !r.OnHost() && round == len(closers) {
					break
				}
			}
		})
	}
}

func (r *pooled) churnUntilClosed(home, user *gpumem.Stream, busy *sync.WaitGroup) func() error {
	return func() (err error) {
		started := sync.OnceFunc(busy.Done)
		for ; err == nil; started() {
			var b gpumem.Buffer
			if b, err = r.pool.Alloc(home, kib); err == nil {
				err = b.Fill(user, 1)
			}
			if err == nil {
				b, err = b.Resize(home, 2*kib)
			}
			err = errors.Join(err, b.Free())
			runtime.Gosched()
		}
		return unless(err, gpumem.ErrClosed)
	}
}

// twoGPUs has the stand-in driver, which checks the context of every call, pose as two devices.
func twoGPUs(t *testing.T) (*standin.Driver, [2]*pooled) {
	lib := standin.New(t, standin.Config{GPUs: 2})
	opts := testdev.Options{Library: lib.Path}
	return lib, [2]*pooled{openPooled(t, paged, "cuda:0", opts), openPooled(t, paged, "cuda:1", opts)}
}

func TestTrimFromAnotherDevicesThread(t *testing.T) {
	_, gpus := twoGPUs(t)
	gpus[1].trimUnderQueuedWork(gpus[0].Dev.Do)
}

func TestGoroutinesHopBetweenDevices(t *testing.T) {
	lib, gpus := twoGPUs(t)
	streams := [2]*gpumem.Stream{gpus[0].NewStream(), gpus[1].NewStream()}
	var group errgroup.Group
	for i := range byte(200) {
		r, s, foreign := gpus[i%2], streams[i%2], 1-int(i%2)
		work := func() error {
			b, err := r.pool.Alloc(s, 64*kib)
			runtime.Gosched()
			err = errors.Join(err, b.Fill(s, i))
			runtime.Gosched()
			return errors.Join(err, holds(r.Ctx, s, b, i), b.Free())
		}
		if i%4 < 2 {
			group.Go(work)
			continue
		}
		group.Go(func() error {
			return gpus[foreign].Dev.Do(func() error {
				err := work()
				if lib.CurrentGPU() != foreign {
					t.Error("the foreign context was not restored")
				}
				return err
			})
		})
	}
	gpus[0].OK(group.Wait())
}
