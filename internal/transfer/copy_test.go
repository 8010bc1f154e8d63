package transfer_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/mem/timeline"
	"github.com/gpumem/gpumem/internal/testutil/faulty"
	"github.com/gpumem/gpumem/internal/testutil/standin"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/internal/testutil/testkit"
)

func TestEverySizeAlignmentAndKind(t *testing.T) {
	r := newCopier(t)
	for _, kind := range kinds {
		checkSizes(r, kind)
	}
}

// checkSizes tries each side of every threshold, and looks at the bytes around the copy too.
func checkSizes(r copier, kind gpumem.Kind) {
	sizes := []int{0, 1, 63, 4097, 3*mib + 5}
	for _, edge := range []int{defaults.BypassMin, defaults.MinStep, defaults.SerialMax, defaults.DirectMin, defaults.SlotSize + 1} {
		sizes = append(sizes, edge-1, edge, edge+1)
	}
	const margin = 16
	pinned := r.pinnedSlice(4*mib + defaults.SerialMax)
	for i, size := range sizes {
		whole, want := r.Alloc(kind, size+margin), testkit.Noise(size+margin, i)
		r.OK(r.upload(whole, want))
		for shift, memory := range [][]byte{make([]byte, size+margin), pinned} {
			offset := (i + 3*shift) % margin
			view, data := r.View(whole, offset, size), memory[i%7:][:size]
			copy(data, testkit.Noise(size, 100+i+shift))
			copy(want[offset:], data)
			r.OK(r.upload(view, data))
			clear(data)
			r.Holds(whole, want)
			r.OK(r.download(data, view))
			if !bytes.Equal(data, want[offset:][:size]) {
				r.Fatalf("downloading %d bytes of %v memory at offset %d gave the wrong bytes", size, kind, offset)
			}
		}
		r.OK(whole.Free())
	}
}

func TestAgainstTheStandInDriver(t *testing.T) {
	dev, err := testdev.OpenCore("cuda:0", testdev.Options{Library: standin.New(t, standin.Config{}).Path})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := dev.Close(); err != nil {
			t.Error(err)
		}
	})
	checkSizes(copierOn(t, (*gpumem.Device)(dev)), gpumem.GPU)
}

func TestStagingIsLazyBoundedAndReleased(t *testing.T) {
	r := newCopier(t)
	if staging := r.Dev.Stats().Staging; staging != 0 {
		t.Fatalf("a new device has %d bytes of staging", staging)
	}
	data := testkit.Noise(defaults.Slots*defaults.SlotSize+mib+1, 1)
	b := r.Alloc(gpumem.GPU, len(data))
	r.OK(r.upload(b, data))
	r.Holds(b, data)
	if staging := r.Dev.Stats().Staging; staging == 0 || staging > streamShare+4*mib {
		t.Errorf("one stream has pinned %d bytes", staging)
	}
	r.OK(errors.Join(b.Free(), r.Dev.Close()))
	if staging := r.Dev.Stats().Staging; staging != 0 {
		t.Errorf("a closed device has %d bytes of staging", staging)
	}
}

func TestPinnedSlicesNeedNoStaging(t *testing.T) {
	r := newCopier(t)
	b, data := r.Alloc(gpumem.GPU, 2*mib), r.pinnedSlice(2*mib)
	r.OK(r.S.Sync(r.Ctx))
	r.OK(errors.Join(r.upload(b, data), r.download(data, b)))
	if staging := r.Dev.Stats().Staging; staging != 0 {
		t.Errorf("%d bytes were pinned for staging", staging)
	}
}

func TestUploadOfABuffersOwnBytes(t *testing.T) {
	r := newCopier(t)
	b, want := r.Alloc(gpumem.Host, 4*mib), testkit.Noise(4*mib, 1)
	r.OK(r.upload(b, want))
	own, err := b.Bytes()
	r.OK(err)
	r.OK(r.upload(r.View(b, 1, len(own)-1), own[:len(own)-1]))
	copy(want[1:], want)
	r.Holds(b, want)
}

func TestSmallTransfersMakeNoGarbage(t *testing.T) {
	if raceDetector {
		t.Skip("the race detector makes sync.Pool drop what it is given")
	}
	dev, err := testdev.OpenCore("cuda:0", testdev.Options{Library: standin.New(t, standin.Config{}).Path})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { dev.Close() })
	r := copierOn(t, (*gpumem.Device)(dev))
	for _, size := range []int{64, min(defaults.SerialMax, defaults.SlotSize)} {
		b, data := r.Alloc(gpumem.GPU, size), make([]byte, size)
		if garbage := testing.AllocsPerRun(100, func() {
			r.OK(errors.Join(r.upload(b, data), r.download(data, b)))
		}); garbage != 0 {
			t.Errorf("a round trip of %d bytes makes %g allocations", size, garbage)
		}
	}
}

func TestManyGoroutinesOnManyStreams(t *testing.T) {
	first := newCopier(t)
	copiers := make([]copier, defaults.Slots+6)
	for i := range copiers {
		copiers[i] = first.onNewStream()
	}
	var group sync.WaitGroup
	for i := range 2 * len(copiers) {
		r, size := copiers[i%len(copiers)], 1+i*i*131%(2*mib)
		b := r.Alloc(gpumem.GPU, size)
		group.Go(func() {
			want, got := testkit.Noise(size, i), make([]byte, size)
			err := r.upload(b, got)
			if i%3 == 0 {
				err = errors.Join(err, b.UploadFrom(r.Ctx, r.S, bytes.NewReader(want), 0))
			} else {
				err = errors.Join(err, r.upload(b, want))
			}
			if err = errors.Join(err, r.download(got, b)); err != nil || !bytes.Equal(got, want) {
				t.Errorf("%d bytes came back wrong, with the error %v", size, err)
			}
		})
	}
	group.Wait()
}

// everyPath calls try with each kind of transfer, at a size for each path.
func everyPath(r copier, kind gpumem.Kind, try func(transfer func(copier) error)) {
	for _, size := range []int{0, 64, 600 * kib, 3 * mib} {
		b := r.Alloc(kind, size)
		for _, data := range [][]byte{make([]byte, size), r.pinnedSlice(size)} {
			try(func(r copier) error { return r.upload(b, data) })
			try(func(r copier) error { return r.download(data, b) })
			try(func(r copier) error { return b.UploadFrom(r.Ctx, r.S, bytes.NewReader(data), 0) })
		}
	}
}

func TestEveryPathChecksItsArguments(t *testing.T) {
	r := newCopier(t)
	cancelled, closed, noContext := r, r.onNewStream(), r
	ctx, cancel := context.WithCancelCause(r.Ctx)
	cancel(errors.New("a cause, which does not replace the error"))
	cancelled.Ctx, noContext.Ctx = ctx, nil
	r.OK(closed.S.Close())
	everyPath(r, gpumem.GPU, func(transfer func(copier) error) {
		r.Is(transfer(cancelled), context.Canceled)
		r.Is(transfer(closed), gpumem.ErrClosed)
		if transfer(noContext) == nil {
			t.Error("a nil context was accepted")
		}
	})
	empty := r.Alloc(gpumem.GPU, 0)
	r.OK(empty.Free())
	r.Is(r.upload(empty, nil), gpumem.ErrFreed)
	r.Is(r.download(nil, empty), gpumem.ErrFreed)
	r.Is(empty.UploadFrom(r.Ctx, r.S, bytes.NewReader(nil), 0), gpumem.ErrFreed)
}

func wrappedCopier(t *testing.T) (copier, *faulty.Device) {
	dev, drv, err := testdev.OpenWrapped("")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := dev.Close(); err != nil || len(drv.Outstanding()) > 0 {
			t.Errorf("Close gave %v and left %q", err, drv.Outstanding())
		}
	})
	return copierOn(t, dev), drv
}

func TestEveryPathRefusesACapturingStream(t *testing.T) {
	r, drv := wrappedCopier(t)
	for _, kind := range []gpumem.Kind{gpumem.GPU, gpumem.Host} {
		everyPath(r, kind, func(transfer func(copier) error) {
			drv.SetCapturing(driver.Stream(r.S.Handle()), true)
			defer drv.SetCapturing(driver.Stream(r.S.Handle()), false)
			r.Is(transfer(r), timeline.ErrCapturing)
		})
	}
}

func TestADirectCopyOutlastsItsContext(t *testing.T) {
	r, drv := wrappedCopier(t)
	b, data, want := r.Alloc(gpumem.GPU, mib), r.pinnedSlice(mib), testkit.Noise(mib, 1)
	copy(data, want)
	r.OK(r.S.Sync(r.Ctx))
	brief := r.briefly()
	var once atomic.Bool
	drv.FailWhen(func(method string) error {
		if method == "Copy" && !once.Swap(true) { // The stream stalls just after it was found idle.
			return drv.Run(driver.Stream(r.S.Handle()), func() { <-brief.Ctx.Done() })
		}
		return nil
	})
	r.OK(brief.upload(b, data))
	if brief.Ctx.Err() == nil {
		t.Error("the upload returned before its copy could run")
	}
	clear(data)
	r.Holds(b, want)
}

func TestOnlyDownloadsReportTheStreamsFault(t *testing.T) {
	r, fault := newCopier(t), errors.New("a wrong result")
	r.OK(r.S.Run(func([][]byte) error { return fault }))
	for _, kind := range []gpumem.Kind{gpumem.GPU, gpumem.Pinned} {
		for _, size := range []int{64, 0, 600 * kib, 3 * mib} {
			b := r.Alloc(kind, size)
			r.Is(r.download(make([]byte, size), b), fault)
			r.OK(r.upload(b, make([]byte, size)))
		}
	}
}

func TestAdapters(t *testing.T) {
	r := newCopier(t)
	b, want := r.Alloc(gpumem.GPU, 2*mib+3), testkit.Noise(2*mib+3, 1)
	writer, reader := b.WriterAt(r.Ctx, r.S), b.ReaderAt(r.Ctx, r.S)
	_, err := io.Copy(io.NewOffsetWriter(writer, 0), bytes.NewReader(want))
	r.OK(err)
	for _, offset := range []int64{-1, int64(len(want)) - 1, 1 << 62} {
		if n, err := writer.WriteAt([]byte{1, 2}, offset); n != 0 || err == nil {
			t.Errorf("a write at %d gave %d, %v", offset, n, err)
		}
	}
	got := make([]byte, len(want)+1)
	if n, err := reader.ReadAt(got, 1); !errors.Is(err, io.EOF) || !bytes.Equal(got[:n], want[1:]) {
		t.Errorf("a read past the end gave %d, %v, or the wrong bytes", n, err)
	}
}

func TestEachDriverCallFails(t *testing.T) {
	want := testkit.Noise(2*mib+1, 1)
	testdev.Sweep(t, func(dev *gpumem.Device) error {
		s, err := dev.NewStream()
		if err != nil {
			return err
		}
		r := copier{testdev.Rig{Dev: dev, S: s}.For(t)}
		b, err := s.Alloc(len(want))
		if err != nil {
			return err
		}
		defer b.Free()
		pinned, err := dev.Allocator(gpumem.Pinned).Alloc(s, 600*kib)
		if err != nil {
			return err
		}
		defer pinned.Free()
		direct, _ := pinned.Bytes()
		for i, data := range [][]byte{make([]byte, 64), make([]byte, 600*kib), direct, make([]byte, len(want)-4)} {
			if err := roundTrip(r, r.View(b, 0, len(data)), data, want[i:][:len(data)]); err != nil {
				return err
			}
		}
		if err := b.UploadFrom(r.Ctx, s, bytes.NewReader(want), 0); err != nil {
			return err
		}
		return compare(r, b, make([]byte, len(want)), want)
	})
}

func roundTrip(r copier, b gpumem.Buffer, data, want []byte) error {
	copy(data, want)
	if err := r.upload(b, data); err != nil {
		return err
	}
	clear(data)
	return compare(r, b, data, want)
}

func compare(r copier, b gpumem.Buffer, data, want []byte) error {
	err := r.download(data, b)
	if err == nil && !bytes.Equal(data, want) {
		return errors.New("the wrong bytes came back")
	}
	return err
}
