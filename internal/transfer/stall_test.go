package transfer_test

import (
	"bytes"
	"context"
	"runtime"
	"runtime/debug"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/testutil/testkit"
)

// warm pins staging memory before a stall.
func (r copier) warm(size int) {
	b := r.Alloc(gpumem.GPU, size)
	r.OK(r.upload(b, make([]byte, size)))
	r.OK(r.S.Sync(r.Ctx))
}

func TestASourceMayChangeWhileItsCopyIsQueued(t *testing.T) {
	defer debug.SetGCPercent(debug.SetGCPercent(1))
	r := newCopier(t)
	r.warm(8 * mib)
	for _, size := range []int{64, 600 * kib, 3 * mib} {
		for _, data := range [][]byte{make([]byte, size), r.pinnedSlice(size)} {
			b, before, want := r.Alloc(gpumem.GPU, size), r.Alloc(gpumem.GPU, size), testkit.Noise(size, size)
			r.OK(r.upload(b, data))
			old := bytes.Clone(data)
			resume := r.Stall(r.S)
			r.OK(before.CopyFrom(r.S, b))
			copy(data, want)
			r.OK(r.upload(b, data))
			clear(data)
			runtime.GC()
			resume()
			r.Holds(b, want)
			r.Holds(before, old)
		}
	}
}

func TestSmallUploadsOnAStalledStreamShareSlots(t *testing.T) {
	r := newCopier(t)
	count := 3 * defaults.StreamSlots
	b, want := r.Alloc(gpumem.GPU, count*10), testkit.Noise(count*10, 1)
	r.warm(mib)
	resume := r.Stall(r.S)
	for i := range count {
		r.OK(r.upload(r.View(b, i*10, 10), want[i*10:][:10]))
	}
	resume()
	r.Holds(b, want)
}

func TestStalledStreamsStarveNobody(t *testing.T) {
	r := newCopier(t)
	stalled := 3
	if r.Dev.Info().Backend == "host" {
		stalled = defaults.Reserve + 4
	}
	data, want := make([]byte, streamShare+2*mib), testkit.Noise(5*mib, 1)
	big, b := r.Alloc(gpumem.GPU, len(data)), r.Alloc(gpumem.GPU, len(want))
	r.OK(r.S.Sync(r.Ctx))
	for i := range stalled {
		other := r.onNewStream()
		// Once the others hold every ordinary slot, this takes one of the reserve just before the stall.
		other.OK(other.upload(r.View(big, 0, 1), data[:1]))
		other.Stall(other.S)
		if i < 3 {
			other.Is(other.briefly().upload(big, data), context.DeadlineExceeded)
		}
	}
	r.OK(r.upload(b, want))
	r.Holds(b, want)
	r.OK(b.UploadFrom(r.Ctx, r.S, bytes.NewReader(data), 0))
	r.Holds(b, data[:len(want)])
	if staging := r.Dev.Stats().Staging; staging > defaults.Slots*defaults.SlotSize {
		t.Errorf("%d bytes are pinned", staging)
	}
}

func TestABlockedUploadGoesOnAfterTheStall(t *testing.T) {
	r := newCopier(t)
	want := testkit.Noise(streamShare+3*mib, 1)
	b := r.Alloc(gpumem.GPU, len(want))
	context.AfterFunc(r.briefly().Ctx, r.Stall(r.S))
	r.OK(r.upload(b, want))
	r.Holds(b, want)
}

func TestACancelledDownloadKeepsItsSlotAndLeavesItsSlice(t *testing.T) {
	r := newCopier(t)
	other := r.onNewStream()
	for _, size := range []int{64, 600 * kib, 3 * mib} {
		src, dst, want := r.Alloc(gpumem.GPU, size), other.Alloc(gpumem.GPU, size), testkit.Noise(size, 2)
		r.OK(r.upload(src, testkit.Noise(size, 1)))
		r.OK(r.S.Sync(r.Ctx))
		r.OK(other.S.Sync(r.Ctx))
		resume, resumeOther := r.Stall(r.S), other.Stall(other.S)
		abandoned := make([]byte, size)
		r.Is(r.briefly().download(abandoned, src), context.DeadlineExceeded)
		// Were this staged in the download's slot, the late copy would overwrite it.
		r.OK(other.upload(dst, want))
		resume()
		r.OK(r.S.Sync(r.Ctx))
		resumeOther()
		other.Holds(dst, want)
		if !bytes.Equal(abandoned, make([]byte, size)) {
			t.Errorf("a cancelled download of %d bytes wrote to its slice", size)
		}
	}
}

func TestTheCPUWaitsForTheStream(t *testing.T) {
	r := newCopier(t)
	b, want := r.Alloc(gpumem.Pinned, 100), testkit.Noise(100, 1)
	r.OK(r.upload(b, want))
	resume := r.Stall(r.S)
	r.Is(r.briefly().upload(b, make([]byte, 100)), context.DeadlineExceeded)
	r.Is(b.UploadFrom(r.briefly().Ctx, r.S, bytes.NewReader(make([]byte, 100)), 0), context.DeadlineExceeded)
	resume()
	r.Holds(b, want)
}

func TestAFreeDuringADownloadIsPutOff(t *testing.T) {
	r := newCopier(t)
	other, want := r.onNewStream(), testkit.Noise(3*mib, 1)
	b := r.Alloc(gpumem.GPU, len(want))
	r.OK(r.upload(b, want))
	resume := r.Stall(r.S)
	got, done := make([]byte, len(want)), make(chan error, 1)
	go func() { done <- r.download(got, b) }()
	<-r.briefly().Ctx.Done()
	r.OK(b.Free())
	runtime.GC()
	r.OK(other.upload(other.Alloc(gpumem.GPU, len(want)), make([]byte, len(want))))
	r.OK(other.S.Sync(r.Ctx))
	resume()
	r.OK(<-done)
	if !bytes.Equal(got, want) {
		t.Error("the download read memory that had been reused")
	}
}
