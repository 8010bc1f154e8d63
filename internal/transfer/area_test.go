package transfer_test

import (
	"bytes"
	"context"
	"errors"
	"sync"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/internal/testutil/testkit"
)

func (r copier) filled(kind gpumem.Kind, data []byte) gpumem.Buffer {
	b := r.Alloc(kind, len(data))
	r.Write(b, data)
	return b
}

func (r copier) stagingIsAtMost(most int) {
	if staging := r.Dev.Stats().Staging; staging > most {
		r.Helper()
		r.Errorf("%d bytes of staging are pinned, want at most %d", staging, most)
	}
}

func (r copier) trimStaging() {
	r.Helper()
	_, err := r.Dev.Allocator(gpumem.Pinned).Trim(r.Ctx, 0)
	r.OK(err)
}

// inBatch lists copies of all of src, in parts of a size.
func inBatch(dst, src gpumem.Buffer, part int) (copies []gpumem.Copy, err error) {
	for at := 0; at < src.Len() && err == nil; at += part {
		size := min(part, src.Len()-at)
		to, dstErr := dst.Slice(at, size)
		from, srcErr := src.Slice(at, size)
		copies, err = append(copies, gpumem.Copy{Dst: to, Src: from}), errors.Join(dstErr, srcErr)
	}
	return copies, err
}

func copyInBatch(s *gpumem.Stream, dst, src gpumem.Buffer, part int) error {
	copies, err := inBatch(dst, src, part)
	if err != nil {
		return err
	}
	return s.CopyBatch(copies)
}

func TestAStreamThatIsAheadNeedsOneArea(t *testing.T) {
	r := newCopier(t)
	const goroutines, size = 4, 5*mib + 3
	var src, mid, dst [goroutines]gpumem.Buffer
	for i := range goroutines {
		src[i], mid[i], dst[i] = r.filled(gpumem.Host, testkit.Noise(size, i)), r.Alloc(gpumem.GPU, size), r.Alloc(gpumem.Host, size)
	}
	r.OK(copyInBatch(r.S, mid[0], src[0], 300*kib), r.S.Sync(r.Ctx)) // Loading the kernel may wait for the stream.
	before := r.Dev.Stats().Staging
	resume := r.Stall(r.S)
	var all errgroup.Group
	for i := range goroutines {
		all.Go(func() (err error) {
			for range 3 {
				err = errors.Join(err, mid[i].CopyFrom(r.S, src[i]), copyInBatch(r.S, dst[i], mid[i], 300*kib))
			}
			return err
		})
	}
	r.OK(all.Wait())
	r.stagingIsAtMost(before)
	resume()
	for i := range goroutines {
		r.Holds(dst[i], testkit.Noise(size, i))
	}
	r.trimStaging()
	r.stagingIsAtMost(0)
}

func TestAreasAreBoundedForManyStreams(t *testing.T) {
	r := copierOn(t, testdev.OpenNamed(t, "host", testdev.Options{}))
	const stalled, size = 40, 700*kib + 1
	cfg, want := defaults.Bounces, testkit.Noise(size+stalled, 1)
	src := r.filled(gpumem.Host, want)
	var resumes, checks []func()
	for i := range stalled {
		r := r.onNewStream()
		mid, dst := r.Alloc(gpumem.GPU, size), r.Alloc(gpumem.Host, size)
		resumes = append(resumes, r.Stall(r.S))
		// The batch has parts on both sides of what a small area can pack.
		r.OK(mid.CopyFrom(r.S, r.View(src, i, size)), copyInBatch(r.S, dst, mid, cfg.Small-i))
		checks = append(checks, func() { r.Holds(dst, want[i:][:size]) })
	}
	// Streams that come and go wait for none of those, and pass their areas on.
	mid, dst := r.Alloc(gpumem.GPU, size), r.Alloc(gpumem.Host, size)
	for i := range 2 * stalled {
		r := r.onNewStream()
		r.OK(mid.CopyFrom(r.S, r.View(src, i/2, size)), dst.CopyFrom(r.S, mid))
		r.Holds(dst, want[i/2:][:size])
		r.OK(r.S.Close())
	}
	const tables = 2 * mib
	r.stagingIsAtMost(cfg.MostLarge*cfg.Large + ((stalled-cfg.MostLarge+1)*5/4+1)*cfg.Small + tables)
	r.trimStaging()
	for i := range stalled {
		resumes[i]()
		checks[i]()
	}
	r.trimStaging()
	r.stagingIsAtMost(0)
}

func TestStagedPeerCopiesBothWaysNeedOneAreaOfEachKind(t *testing.T) {
	const size = 2*mib + 1
	var sides [2]copier
	var src, dst [2]gpumem.Buffer
	for i := range sides {
		sides[i] = copierOn(t, testdev.OpenNamed(t, "host", testdev.Options{}))
		src[i], dst[i] = sides[i].filled(gpumem.GPU, testkit.Noise(size, i)), sides[i].Alloc(gpumem.GPU, size)
		sides[i].Sync(sides[i].S)
		sides[i].trimStaging()
	}
	resume := sides[0].Stall(sides[0].S)
	var all errgroup.Group
	for i, r := range sides {
		all.Go(func() (err error) {
			for range 30 {
				err = errors.Join(err, dst[i].CopyFromPeer(r.S, src[1-i], sides[1-i].S))
			}
			return err
		})
	}
	sides[0].OK(all.Wait())
	resume()
	for i, r := range sides {
		r.stagingIsAtMost(defaults.Relays.Large + defaults.Bounces.Large)
		r.Holds(dst[i], testkit.Noise(size, 1-i))
	}
}

func TestTrimLeavesStagingThatIsInUse(t *testing.T) {
	r := copierOn(t, testdev.OpenNamed(t, "host", testdev.Options{})) // A GPU would unpin only after the stall.
	want := testkit.Noise(mib, 1)
	r.warm(12 * mib)
	b := r.Alloc(gpumem.GPU, len(want))
	resume := r.Stall(r.S)
	r.OK(r.upload(b, want))
	r.trimStaging()
	r.stagingIsAtMost(2 * defaults.SlotSize)
	resume()
	r.Holds(b, want)
}

func TestTrimBesideTransfers(t *testing.T) {
	r := newCopier(t)
	var all errgroup.Group
	ctx, stop := context.WithCancel(r.Ctx)
	var trimmer sync.WaitGroup
	trimmer.Go(func() {
		for ctx.Err() == nil {
			if _, err := r.Dev.Allocator(gpumem.Pinned).Trim(r.Ctx, 0); err != nil {
				t.Error(err)
			}
		}
	})
	for i := range 3 {
		r := r.onNewStream()
		const size = 300 * kib
		b, back := r.Alloc(gpumem.GPU, size), r.Alloc(gpumem.Host, size)
		all.Go(func() (err error) {
			for round := range 10 {
				want, got := testkit.Noise(size, 100*i+round), make([]byte, size)
				err = errors.Join(err, r.upload(b, want), back.CopyFrom(r.S, b), r.download(got, back), testkit.Compare(got, want))
			}
			return err
		})
	}
	err := all.Wait()
	stop()
	trimmer.Wait()
	r.OK(err)
}

func TestTrimOutlastsABlockedOrFailedFree(t *testing.T) {
	r, drv := wrappedCopier(t)
	r.warm(mib)
	broken, blocked := errors.New("broken"), make(chan struct{})
	drv.FailWhen(func(method string) error {
		if method != "Free" {
			return nil
		}
		<-blocked
		return broken
	})
	pool := r.Dev.Allocator(gpumem.Pinned)
	_, early := pool.Trim(r.briefly().Ctx, 0)
	r.warm(mib)
	close(blocked)
	_, late := pool.Trim(r.Ctx, 0)
	drv.FailWhen(nil)
	r.Is(early, context.DeadlineExceeded)
	r.Is(late, broken)
	r.trimStaging()
	r.stagingIsAtMost(0)
}

func TestEachDriverCallOfAreasAndTrimFails(t *testing.T) {
	want := testkit.Noise(300*kib, 1)
	testdev.Sweep(t, func(dev *gpumem.Device) error {
		var buffers [3]gpumem.Buffer
		for range 2 {
			s, err := dev.NewStream()
			for i, kind := range []gpumem.Kind{gpumem.Host, gpumem.GPU, gpumem.Host} {
				if err == nil {
					buffers[i], err = dev.Allocator(kind).Alloc(s, len(want))
					defer buffers[i].Free() //nolint:gocritic // They last for the scenario.
				}
			}
			got := make([]byte, len(want))
			for _, step := range []func() error{
				func() error { return buffers[0].UploadFrom(t.Context(), s, bytes.NewReader(want), 0) },
				func() error { return buffers[1].CopyFrom(s, buffers[0]) },
				func() error { return copyInBatch(s, buffers[2], buffers[1], 70*kib) },
				func() error { _, err := dev.Allocator(gpumem.Pinned).Trim(t.Context(), 0); return err },
				func() error { got, err = testdev.ReadAll(t.Context(), s, buffers[2]); return err },
				func() error { return testkit.Compare(got, want) },
			} {
				if err == nil {
					err = step()
				}
			}
			if err != nil {
				return err
			}
		}
		return nil
	})
}
