package gpumem_test

import (
	"bytes"
	"errors"
	"runtime"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/internal/testutil/standin"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
)

// withGraphs runs a test on the device and on the stand-in driver, which is strict about what a capture allows.
func withGraphs(t *testing.T, test func(r streamPair)) {
	t.Run("device", func(t *testing.T) { test(newPair(t)) })
	t.Run("standin", func(t *testing.T) { test(standInPair(t, standin.New(t, standin.Config{}), 0)) })
}

// capture leaves the graph for the device to close.
func (r streamPair) capture(queue func()) *gpumem.Graph {
	r.Helper()
	return need(r.S.Capture(func() error { queue(); return nil }))(r)
}

func (r streamPair) holdsOnly(b gpumem.Buffer, value byte) {
	r.Helper()
	r.Holds(b, bytes.Repeat([]byte{value}, b.Len()))
}

func (r streamPair) inUse(a *gpumem.Allocator, want int) {
	r.Helper()
	r.equal("bytes in use", a.Stats().InUse, want)
}

func TestGraphReplaysOnAnyStream(t *testing.T) {
	withGraphs(t, func(r streamPair) {
		const size = 40 << 10
		kinds := []gpumem.Kind{gpumem.GPU, gpumem.Pinned, gpumem.Managed}
		for _, from := range kinds {
			for _, to := range kinds {
				src, copied, batched, filled := r.Alloc(from, size), r.zeroed(to, size), r.Alloc(to, size), r.Alloc(to, size)
				var batch []gpumem.Copy
				for at := 0; at < size; at += size / 4 {
					batch = append(batch, gpumem.Copy{Dst: r.View(batched, at, size/4), Src: r.View(src, at, size/4)})
				}
				g := r.capture(func() { r.OK(copied.CopyFrom(r.S, src), r.S.CopyBatch(batch), filled.Fill(r.S, 9)) })
				r.holdsOnly(copied, 0)
				for _, s := range []*gpumem.Stream{r.S, r.aside} {
					want := r.scribble(src)
					r.scribble(filled)
					r.Sync(r.S)
					r.OK(g.Launch(s), s.Sync(r.Ctx))
					r.Holds(copied, want)
					r.Holds(batched, want)
					r.holdsOnly(filled, 9)
					// This would take the graph's table, had that gone back to its pool.
					r.OK(r.S.CopyBatch(batch[:3]))
				}
				r.OK(g.Close(), g.Close())
				r.refused(g.Launch(r.S), gpumem.ErrClosed)
			}
		}
	})
}

func TestGraphKeepsFreedMemory(t *testing.T) {
	withGraphs(t, func(r streamPair) {
		r.eachAllocator(func(r streamPair, a *gpumem.Allocator) {
			if a.Stats().Kind == gpumem.Host {
				return
			}
			const size = 4 << 10
			written, out := r.Own(a.Alloc(r.S, size)), r.zeroed(gpumem.GPU, size)
			g := r.capture(func() { r.OK(written.Fill(r.S, 1), out.CopyFrom(r.S, written)) })
			r.refused(errorOf(written.Resize(r.S, 2*size)), gpumem.ErrBusy, "graph")
			r.OK(written.Free())
			r.Sync(r.S)
			next := r.Own(a.Alloc(r.S, size))
			r.OK(next.Fill(r.S, 2), g.Launch(r.S))
			r.holdsOnly(next, 2)
			r.holdsOnly(out, 1)
			r.inUse(a, 2*size)
			r.OK(g.Close())
			r.inUse(a, size)
		})
	})
}

func TestAllocatingInsideACapture(t *testing.T) {
	withGraphs(t, func(r streamPair) {
		r.eachAllocator(func(r streamPair, a *gpumem.Allocator) {
			if a.Stats().Kind == gpumem.Host {
				return
			}
			out := r.zeroed(gpumem.GPU, 1<<20)
			g, err := r.S.Capture(func() error {
				scratch, err := a.Alloc(r.S, out.Len()) // the allocator's first, so it must go to the driver
				if err != nil {
					return err
				}
				return errors.Join(scratch.Fill(r.S, 5), out.CopyFrom(r.S, scratch), scratch.Free())
			})
			if a.Stats().Strategy == gpumem.DriverPool {
				r.refused(err, gpumem.ErrCapturing, "Pool strategy")
				return
			}
			r.OK(err, g.Launch(r.S))
			r.holdsOnly(out, 5)
			r.inUse(a, out.Len())
			r.OK(g.Close())
			r.inUse(a, 0)
		})
	})
}

func TestClosedGraphOutlastsItsLaunches(t *testing.T) {
	withGraphs(t, func(r streamPair) {
		scratch, out := r.Alloc(gpumem.GPU, 256), r.zeroed(gpumem.GPU, 256)
		addr := r.Ptr(scratch)
		g := r.capture(func() { r.OK(scratch.Fill(r.S, 3), out.CopyFrom(r.S, scratch), scratch.Free()) })
		r.OK(g.Launch(r.S))
		r.Sync(r.S)
		resume := r.Stall(r.aside)
		r.OK(g.Launch(r.aside), g.Close())
		if r.Ptr(r.Alloc(gpumem.GPU, 256)) == addr {
			r.Error("memory was reused under a queued launch")
		}
		resume()
		r.OK(r.aside.Sync(r.Ctx))
		r.equal("the address after the launch", r.Ptr(r.Alloc(gpumem.GPU, 256)), addr)
	})
}

func TestLaunchWaitsForTheLastUserOfABlock(t *testing.T) {
	withGraphs(t, func(r streamPair) {
		old, saved := r.Alloc(gpumem.GPU, 256), r.Alloc(gpumem.GPU, 256)
		addr := r.Ptr(old)
		r.OK(r.capture(func() { r.OK(saved.Fill(r.S, 0)) }).Launch(r.S), old.Fill(r.S, 1), saved.CopyFrom(r.S, old))
		r.Sync(r.S)
		resume := r.Stall(r.S)
		r.OK(saved.CopyFrom(r.S, old), old.Free())
		fresh := r.Alloc(gpumem.GPU, 256)
		r.equal("the reused address", r.Ptr(fresh), addr)
		other := r.onAside()
		r.OK(other.capture(func() { r.OK(fresh.Fill(other.S, 2)) }).Launch(other.S))
		r.settle()
		resume()
		r.holdsOnly(saved, 1)
		other.holdsOnly(fresh, 2)
	})
}

func TestGraphKeepsItsKernels(t *testing.T) {
	withKernels(t, func(r streamPair) {
		module, echo := r.kernel("echo")
		out := r.zeroed(gpumem.GPU, len(echoed))
		g := r.capture(func() { r.OK(r.S.Launch(echo, oneThread, echoArgs(out)...)) })
		r.OK(module.Close())
		r.settle()
		for range 2 {
			r.holdsOnly(out, 0)
			r.OK(g.Launch(r.S))
			r.Holds(out, echoed)
			r.OK(out.Fill(r.S, 0))
		}
	})
}

func TestGraphReplaysAfterSleep(t *testing.T) {
	withGraphs(t, func(r streamPair) {
		a := r.pagedPool(0)
		in, out := r.Own(a.Alloc(r.S, 3<<20)), r.Own(a.Alloc(r.S, 3<<20))
		want := r.scribble(in)
		g := r.capture(func() {
			scratch := need(a.Alloc(r.S, in.Len()))(r)
			r.OK(scratch.CopyFrom(r.S, in), out.CopyFrom(r.S, scratch), scratch.Free(), in.Free())
		})
		for range 2 {
			r.OK(out.Fill(r.S, 0), a.Sleep(r.Ctx))
			r.equal("bytes reserved", a.Stats().Reserved, 0)
			r.refused(g.Launch(r.S), gpumem.ErrAsleep)
			r.OK(a.Wake(r.Ctx), g.Launch(r.S))
			r.Holds(out, want)
		}
	})
}

func (r streamPair) pagedPool(limit int) *gpumem.Allocator {
	a := r.NewAllocator(gpumem.AllocatorConfig{Limit: limit})
	if err := r.Dev.Require(gpumem.FeatureVirtualMemory); err != nil {
		r.Skip(err)
	}
	return a
}

func TestShrinkingKeepsPagesUnderAGraph(t *testing.T) {
	withGraphs(t, func(r streamPair) {
		a := r.pagedPool(0)
		b, out := r.Own(a.Alloc(r.S, 6<<20, gpumem.WithMaxSize(8<<20))), r.zeroed(gpumem.GPU, 64)
		tail := r.View(b, 5<<20, 64)
		g := r.capture(func() { r.OK(tail.Fill(r.S, 4), out.CopyFrom(r.S, tail)) })
		r.OK(errorOf(b.Resize(r.S, 1)), errorOf(a.Trim(r.Ctx, 0)), g.Launch(r.S))
		r.holdsOnly(out, 4)
	})
}

func TestClosingAnAllocatorEndsItsGraphs(t *testing.T) {
	withGraphs(t, func(r streamPair) {
		a := r.NewAllocator(gpumem.AllocatorConfig{})
		b, out := r.Own(a.Alloc(r.S, 256)), r.zeroed(gpumem.GPU, 256)
		g := r.capture(func() { r.OK(b.Fill(r.S, 6), out.CopyFrom(r.S, b), b.Free()) })
		r.OK(g.Launch(r.S))
		resume := r.Stall(r.S)
		r.OK(out.Fill(r.S, 0), g.Launch(r.S))
		closed := make(chan error, 1)
		go func() { closed <- a.Close() }()
		if r.settle(); len(closed) > 0 {
			r.Error("the allocator closed under a queued launch")
		}
		resume()
		r.OK(<-closed)
		r.holdsOnly(out, 6)
		r.refused(g.Launch(r.S), gpumem.ErrClosed, "capture it again")
	})
}

func TestRefusalsLeaveACaptureValid(t *testing.T) {
	withGraphs(t, func(r streamPair) {
		b, host, managed := r.zeroed(gpumem.GPU, 64), r.Alloc(gpumem.Host, 64), r.Alloc(gpumem.Managed, 64)
		x, event, empty := r.Tensor(gpumem.GPU, dtype.Uint8, 64), need(r.Dev.NewEvent())(r), r.capture(func() {})
		r.OK(r.S.Record(event), empty.Launch(r.S))
		g := r.capture(func() {
			for _, err := range []error{
				gpumem.Upload(r.Ctx, r.S, x, make([]byte, 64)), gpumem.Download(r.Ctx, r.S, make([]byte, 64), x),
				r.S.Sync(r.Ctx), r.S.Close(), r.S.Run(func([][]byte) error { return nil }),
				r.S.Wait(event), empty.Launch(r.S), managed.Prefetch(r.S, gpumem.GPU),
				errorOf(r.S.Capture(func() error { return nil })), errorOf(r.S.BeginForeignCapture()),
				host.Fill(r.S, 1), host.CopyFrom(r.S, b), b.CopyFrom(r.S, host), errorOf(r.Alloc(gpumem.GPU, 64).Resize(r.S, 1<<20)),
				r.S.CopyBatch([]gpumem.Copy{{Dst: b, Src: managed}, {Dst: host, Src: x.Buffer()}}),
			} {
				r.refused(err, gpumem.ErrCapturing)
			}
			r.refused(r.Dev.Close(), gpumem.ErrBusy, "capturing")
			r.OK(event.Sync(r.Ctx), r.View(b, 0, 32).Fill(r.S, 7))
		})
		r.scribble(managed)
		r.OK(g.Launch(r.S))
		r.Holds(b, append(bytes.Repeat([]byte{7}, 32), make([]byte, 32)...))
	})
}

func TestCaptureEndsHoweverItsFunctionDoes(t *testing.T) {
	withGraphs(t, func(r streamPair) {
		a, mistake := r.NewAllocator(gpumem.AllocatorConfig{}), errors.New("a mistake")
		for _, end := range []func() error{
			func() error { return mistake },
			func() error { panic(mistake) },
			func() error { runtime.Goexit(); return nil },
		} {
			b, done := r.Own(a.Alloc(r.S, 64)), make(chan struct{})
			go func() {
				defer close(done)
				defer func() { _ = recover() }()
				r.refused(errorOf(r.S.Capture(func() error { return errors.Join(b.Fill(r.S, 1), b.Free(), end()) })), mistake)
			}()
			<-done
			r.inUse(a, 0)
			r.Sync(r.S)
		}
	})
}

func TestGraphMisuse(t *testing.T) {
	r, nothing := newPair(t), func() error { return nil }
	var noStream *gpumem.Stream
	for _, g := range []*gpumem.Graph{nil, {}} {
		r.refused(g.Launch(r.S), "nil")
		r.OK(g.Close())
	}
	for _, g := range []*gpumem.ForeignGraph{nil, {}} {
		r.refused(g.End(), "nil")
		r.OK(g.Close())
	}
	r.refused(errorOf(noStream.Capture(nothing)), "nil")
	r.refused(errorOf(r.S.Capture(nil)), "nil")
	r.refused(errorOf(need(r.Dev.AdoptStream(0))(r).Capture(nothing)), "default stream")
	g := r.capture(func() {})
	r.refused(g.Launch(nil), "nil")
	r.refused(g.Launch(newPair(t).S), "another device")
	r.OK(r.S.Close())
	r.refused(errorOf(r.S.Capture(nothing)), gpumem.ErrClosed)
	r.OK(g.Launch(r.aside), r.Dev.Close(), g.Close())
}

func TestEveryDriverCallOfAGraphMayFail(t *testing.T) {
	testdev.Sweep(t, func(dev *gpumem.Device) error {
		s, err := dev.NewStream()
		if err != nil {
			return err
		}
		out, err := dev.Allocator(gpumem.Pinned).Alloc(s, 64)
		if err != nil {
			return err
		}
		defer out.Free() //nolint:errcheck // The sweep reports a leak.
		g, err := s.Capture(func() error {
			scratch, err := s.Alloc(64)
			if err != nil {
				return err
			}
			return errors.Join(out.Fill(s, 8), scratch.CopyFrom(s, out), out.Fill(s, 0), out.CopyFrom(s, scratch), scratch.Free())
		})
		if err != nil {
			return err
		}
		if err := errors.Join(g.Launch(s), g.Close(), s.Sync(t.Context())); err != nil {
			return err
		}
		if got, _ := out.Bytes(); !bytes.Equal(got, bytes.Repeat([]byte{8}, 64)) {
			return errors.New("the graph gave wrong bytes")
		}
		return nil
	})
}
