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
func withGraphs(t *testing.T, test func(r rig)) {
	t.Run("device", func(t *testing.T) { test(newRig(t)) })
	t.Run("standin", func(t *testing.T) { test(standInRig(t, standin.New(t, standin.Config{}), 0)) })
}

// capture leaves the graph for the device to close.
func (r rig) capture(queue func()) *gpumem.Graph {
	r.Helper()
	return need(r.s.Capture(func() error { queue(); return nil }))(r)
}

func (r rig) holdsOnly(b gpumem.Buffer, value byte) {
	r.Helper()
	r.holds(b, bytes.Repeat([]byte{value}, b.Len()))
}

func (r rig) inUse(a *gpumem.Allocator, want int) {
	r.Helper()
	r.equal("bytes in use", a.Stats().InUse, want)
}

func TestGraphReplaysOnAnyStream(t *testing.T) {
	withGraphs(t, func(r rig) {
		const size = 40 << 10
		kinds := []gpumem.Kind{gpumem.GPU, gpumem.Pinned, gpumem.Managed}
		for _, from := range kinds {
			for _, to := range kinds {
				src, copied, batched, filled := r.alloc(from, size), r.zeroed(to, size), r.alloc(to, size), r.alloc(to, size)
				var batch []gpumem.Copy
				for at := 0; at < size; at += size / 4 {
					batch = append(batch, gpumem.Copy{Dst: r.view(batched, at, size/4), Src: r.view(src, at, size/4)})
				}
				g := r.capture(func() { r.ok(copied.CopyFrom(r.s, src), r.s.CopyBatch(batch), filled.Fill(r.s, 9)) })
				r.holdsOnly(copied, 0)
				for _, s := range []*gpumem.Stream{r.s, r.aside} {
					want := r.scribble(src)
					r.scribble(filled)
					r.sync()
					r.ok(g.Launch(s), s.Sync(r.ctx()))
					r.holds(copied, want)
					r.holds(batched, want)
					r.holdsOnly(filled, 9)
					// This would take the graph's table, had that gone back to its pool.
					r.ok(r.s.CopyBatch(batch[:3]))
				}
				r.ok(g.Close(), g.Close())
				r.refused(g.Launch(r.s), gpumem.ErrClosed)
			}
		}
	})
}

func TestGraphKeepsFreedMemory(t *testing.T) {
	withGraphs(t, func(r rig) {
		r.eachAllocator(func(r rig, a *gpumem.Allocator) {
			if a.Stats().Kind == gpumem.Host {
				return
			}
			const size = 4 << 10
			written, out := r.own(a.Alloc(r.s, size)), r.zeroed(gpumem.GPU, size)
			g := r.capture(func() { r.ok(written.Fill(r.s, 1), out.CopyFrom(r.s, written)) })
			r.refused(errorOf(written.Resize(r.s, 2*size)), gpumem.ErrBusy, "graph")
			r.ok(written.Free())
			r.sync()
			next := r.own(a.Alloc(r.s, size))
			r.ok(next.Fill(r.s, 2), g.Launch(r.s))
			r.holdsOnly(next, 2)
			r.holdsOnly(out, 1)
			r.inUse(a, 2*size)
			r.ok(g.Close())
			r.inUse(a, size)
		})
	})
}

func TestAllocatingInsideACapture(t *testing.T) {
	withGraphs(t, func(r rig) {
		r.eachAllocator(func(r rig, a *gpumem.Allocator) {
			if a.Stats().Kind == gpumem.Host {
				return
			}
			out := r.zeroed(gpumem.GPU, 1<<20)
			g, err := r.s.Capture(func() error {
				scratch, err := a.Alloc(r.s, out.Len()) // the allocator's first, so it must go to the driver
				if err != nil {
					return err
				}
				return errors.Join(scratch.Fill(r.s, 5), out.CopyFrom(r.s, scratch), scratch.Free())
			})
			if a.Stats().Strategy == gpumem.DriverPool {
				r.refused(err, gpumem.ErrCapturing, "Pool strategy")
				return
			}
			r.ok(err, g.Launch(r.s))
			r.holdsOnly(out, 5)
			r.inUse(a, out.Len())
			r.ok(g.Close())
			r.inUse(a, 0)
		})
	})
}

func TestClosedGraphOutlastsItsLaunches(t *testing.T) {
	withGraphs(t, func(r rig) {
		scratch, out := r.alloc(gpumem.GPU, 256), r.zeroed(gpumem.GPU, 256)
		addr := r.ptr(scratch)
		g := r.capture(func() { r.ok(scratch.Fill(r.s, 3), out.CopyFrom(r.s, scratch), scratch.Free()) })
		r.ok(g.Launch(r.s))
		r.sync()
		resume := r.stall(r.aside)
		r.ok(g.Launch(r.aside), g.Close())
		if r.ptr(r.alloc(gpumem.GPU, 256)) == addr {
			r.Error("memory was reused under a queued launch")
		}
		resume()
		r.ok(r.aside.Sync(r.ctx()))
		r.equal("the address after the launch", r.ptr(r.alloc(gpumem.GPU, 256)), addr)
	})
}

func TestLaunchWaitsForTheLastUserOfABlock(t *testing.T) {
	withGraphs(t, func(r rig) {
		old, saved := r.alloc(gpumem.GPU, 256), r.alloc(gpumem.GPU, 256)
		addr := r.ptr(old)
		r.ok(r.capture(func() { r.ok(saved.Fill(r.s, 0)) }).Launch(r.s), old.Fill(r.s, 1), saved.CopyFrom(r.s, old))
		r.sync()
		resume := r.stall(r.s)
		r.ok(saved.CopyFrom(r.s, old), old.Free())
		fresh := r.alloc(gpumem.GPU, 256)
		r.equal("the reused address", r.ptr(fresh), addr)
		other := rig{r.T, r.dev, r.aside, nil}
		r.ok(other.capture(func() { r.ok(fresh.Fill(other.s, 2)) }).Launch(other.s))
		r.settle()
		resume()
		r.holdsOnly(saved, 1)
		other.holdsOnly(fresh, 2)
	})
}

func TestGraphKeepsItsKernels(t *testing.T) {
	withKernels(t, func(r rig) {
		module, echo := r.kernel("echo")
		out := r.zeroed(gpumem.GPU, len(echoed))
		g := r.capture(func() { r.ok(r.s.Launch(echo, oneThread, echoArgs(out)...)) })
		r.ok(module.Close())
		r.settle()
		for range 2 {
			r.holdsOnly(out, 0)
			r.ok(g.Launch(r.s))
			r.holds(out, echoed)
			r.ok(out.Fill(r.s, 0))
		}
	})
}

func TestGraphReplaysAfterSleep(t *testing.T) {
	withGraphs(t, func(r rig) {
		a := r.pagedPool(0)
		in, out := r.own(a.Alloc(r.s, 3<<20)), r.own(a.Alloc(r.s, 3<<20))
		want := r.scribble(in)
		g := r.capture(func() {
			scratch := need(a.Alloc(r.s, in.Len()))(r)
			r.ok(scratch.CopyFrom(r.s, in), out.CopyFrom(r.s, scratch), scratch.Free(), in.Free())
		})
		for range 2 {
			r.ok(out.Fill(r.s, 0), a.Sleep(r.ctx()))
			r.equal("bytes reserved", a.Stats().Reserved, 0)
			r.refused(g.Launch(r.s), gpumem.ErrAsleep)
			r.ok(a.Wake(r.ctx()), g.Launch(r.s))
			r.holds(out, want)
		}
	})
}

func (r rig) pagedPool(limit int) *gpumem.Allocator {
	a := r.allocator(gpumem.AllocatorConfig{Limit: limit})
	if err := r.dev.Require(gpumem.FeatureVirtualMemory); err != nil {
		r.Skip(err)
	}
	return a
}

func TestShrinkingKeepsPagesUnderAGraph(t *testing.T) {
	withGraphs(t, func(r rig) {
		a := r.pagedPool(0)
		b, out := r.own(a.Alloc(r.s, 6<<20, gpumem.WithMaxSize(8<<20))), r.zeroed(gpumem.GPU, 64)
		tail := r.view(b, 5<<20, 64)
		g := r.capture(func() { r.ok(tail.Fill(r.s, 4), out.CopyFrom(r.s, tail)) })
		r.ok(errorOf(b.Resize(r.s, 1)), errorOf(a.Trim(r.ctx(), 0)), g.Launch(r.s))
		r.holdsOnly(out, 4)
	})
}

func TestClosingAnAllocatorEndsItsGraphs(t *testing.T) {
	withGraphs(t, func(r rig) {
		a := r.allocator(gpumem.AllocatorConfig{})
		b, out := r.own(a.Alloc(r.s, 256)), r.zeroed(gpumem.GPU, 256)
		g := r.capture(func() { r.ok(b.Fill(r.s, 6), out.CopyFrom(r.s, b), b.Free()) })
		r.ok(g.Launch(r.s))
		resume := r.stall(r.s)
		r.ok(out.Fill(r.s, 0), g.Launch(r.s))
		closed := make(chan error, 1)
		go func() { closed <- a.Close() }()
		if r.settle(); len(closed) > 0 {
			r.Error("the allocator closed under a queued launch")
		}
		resume()
		r.ok(<-closed)
		r.holdsOnly(out, 6)
		r.refused(g.Launch(r.s), gpumem.ErrClosed, "capture it again")
	})
}

func TestRefusalsLeaveACaptureValid(t *testing.T) {
	withGraphs(t, func(r rig) {
		b, host, managed := r.zeroed(gpumem.GPU, 64), r.alloc(gpumem.Host, 64), r.alloc(gpumem.Managed, 64)
		x, event, empty := r.tensor(gpumem.GPU, dtype.Uint8, 64), need(r.dev.NewEvent())(r), r.capture(func() {})
		r.ok(r.s.Record(event), empty.Launch(r.s))
		g := r.capture(func() {
			for _, err := range []error{
				gpumem.Upload(r.ctx(), r.s, x, make([]byte, 64)), gpumem.Download(r.ctx(), r.s, make([]byte, 64), x),
				r.s.Sync(r.ctx()), r.s.Close(), r.s.Run(func([][]byte) error { return nil }),
				r.s.Record(event), r.s.Wait(event), empty.Launch(r.s), managed.Prefetch(r.s, gpumem.GPU),
				errorOf(r.s.Capture(func() error { return nil })), errorOf(r.s.BeginForeignCapture()),
				host.Fill(r.s, 1), host.CopyFrom(r.s, b), b.CopyFrom(r.s, host), errorOf(r.alloc(gpumem.GPU, 64).Resize(r.s, 1<<20)),
				r.s.CopyBatch([]gpumem.Copy{{Dst: b, Src: managed}, {Dst: host, Src: x.Buffer()}}),
			} {
				r.refused(err, gpumem.ErrCapturing)
			}
			r.refused(r.dev.Close(), gpumem.ErrBusy, "capturing")
			r.ok(event.Sync(r.ctx()), r.view(b, 0, 32).Fill(r.s, 7))
		})
		r.scribble(managed)
		r.ok(g.Launch(r.s))
		r.holds(b, append(bytes.Repeat([]byte{7}, 32), make([]byte, 32)...))
	})
}

func TestCaptureEndsHoweverItsFunctionDoes(t *testing.T) {
	withGraphs(t, func(r rig) {
		a, mistake := r.allocator(gpumem.AllocatorConfig{}), errors.New("a mistake")
		for _, end := range []func() error{
			func() error { return mistake },
			func() error { panic(mistake) },
			func() error { runtime.Goexit(); return nil },
		} {
			b, done := r.own(a.Alloc(r.s, 64)), make(chan struct{})
			go func() {
				defer close(done)
				defer func() { _ = recover() }()
				r.refused(errorOf(r.s.Capture(func() error { return errors.Join(b.Fill(r.s, 1), b.Free(), end()) })), mistake)
			}()
			<-done
			r.inUse(a, 0)
			r.sync()
		}
	})
}

func TestGraphMisuse(t *testing.T) {
	r, nothing := newRig(t), func() error { return nil }
	var noStream *gpumem.Stream
	for _, g := range []*gpumem.Graph{nil, {}} {
		r.refused(g.Launch(r.s), "nil")
		r.ok(g.Close())
	}
	for _, g := range []*gpumem.ForeignGraph{nil, {}} {
		r.refused(g.End(), "nil")
		r.ok(g.Close())
	}
	r.refused(errorOf(noStream.Capture(nothing)), "nil")
	r.refused(errorOf(r.s.Capture(nil)), "nil")
	r.refused(errorOf(need(r.dev.AdoptStream(0))(r).Capture(nothing)), "default stream")
	g := r.capture(func() {})
	r.refused(g.Launch(nil), "nil")
	r.refused(g.Launch(newRig(t).s), "another device")
	r.ok(r.s.Close())
	r.refused(errorOf(r.s.Capture(nothing)), gpumem.ErrClosed)
	r.ok(g.Launch(r.aside), r.dev.Close(), g.Close())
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
