package transfer_test

import (
	"bytes"
	"context"
	"runtime"
	"runtime/debug"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/internal/testutil/testkit"
)

// stall ends with the context too, in case a driver call waits for the stream.
func (r rig) stall() (resume func()) {
	resume = testdev.Stall(r, r.s)
	context.AfterFunc(r.ctx, resume)
	return resume
}

// warm pins staging memory before a stall.
func (r rig) warm(size int) {
	b := r.alloc(gpumem.GPU, size)
	r.ok(r.upload(b, make([]byte, size)))
	r.ok(r.s.Sync(r.ctx))
}

func TestASourceMayChangeWhileItsCopyIsQueued(t *testing.T) {
	defer debug.SetGCPercent(debug.SetGCPercent(1))
	r := newRig(t)
	r.warm(8 * mib)
	for _, size := range []int{64, 600 * kib, 3 * mib} {
		for _, data := range [][]byte{make([]byte, size), r.pinnedSlice(size)} {
			b, before, want := r.alloc(gpumem.GPU, size), r.alloc(gpumem.GPU, size), testkit.Noise(size, size)
			r.ok(r.upload(b, data))
			old := bytes.Clone(data)
			resume := r.stall()
			r.ok(before.CopyFrom(r.s, b))
			copy(data, want)
			r.ok(r.upload(b, data))
			clear(data)
			runtime.GC()
			resume()
			r.holds(b, want)
			r.holds(before, old)
		}
	}
}

func TestSmallUploadsOnAStalledStreamShareSlots(t *testing.T) {
	r := newRig(t)
	count := 3 * defaults.StreamSlots
	b, want := r.alloc(gpumem.GPU, count*10), testkit.Noise(count*10, 1)
	r.warm(mib)
	resume := r.stall()
	for i := range count {
		r.ok(r.upload(r.slice(b, i*10, 10), want[i*10:][:10]))
	}
	resume()
	r.holds(b, want)
}

func TestStalledStreamsStarveNobody(t *testing.T) {
	r := newRig(t)
	stalled := 3
	if r.dev.Info().Backend == "host" {
		stalled = defaults.Reserve + 4
	}
	data, want := make([]byte, streamShare+2*mib), testkit.Noise(5*mib, 1)
	big, b := r.alloc(gpumem.GPU, len(data)), r.alloc(gpumem.GPU, len(want))
	r.ok(r.s.Sync(r.ctx))
	for i := range stalled {
		other := r.onNewStream()
		// Once the others hold every ordinary slot, this takes one of the reserve just before the stall.
		other.ok(other.upload(r.slice(big, 0, 1), data[:1]))
		other.stall()
		if i < 3 {
			other.fails(other.briefly().upload(big, data), context.DeadlineExceeded)
		}
	}
	r.ok(r.upload(b, want))
	r.holds(b, want)
	r.ok(b.UploadFrom(r.ctx, r.s, bytes.NewReader(data), 0))
	r.holds(b, data[:len(want)])
	if staging := r.dev.Stats().Staging; staging > defaults.Slots*defaults.SlotSize {
		t.Errorf("%d bytes are pinned", staging)
	}
}

func TestABlockedUploadGoesOnAfterTheStall(t *testing.T) {
	r := newRig(t)
	want := testkit.Noise(streamShare+3*mib, 1)
	b := r.alloc(gpumem.GPU, len(want))
	context.AfterFunc(r.briefly().ctx, r.stall())
	r.ok(r.upload(b, want))
	r.holds(b, want)
}

func TestACancelledDownloadKeepsItsSlotAndLeavesItsSlice(t *testing.T) {
	r := newRig(t)
	other := r.onNewStream()
	for _, size := range []int{64, 600 * kib, 3 * mib} {
		src, dst, want := r.alloc(gpumem.GPU, size), other.alloc(gpumem.GPU, size), testkit.Noise(size, 2)
		r.ok(r.upload(src, testkit.Noise(size, 1)))
		r.ok(r.s.Sync(r.ctx))
		r.ok(other.s.Sync(r.ctx))
		resume, resumeOther := r.stall(), other.stall()
		abandoned := make([]byte, size)
		r.fails(r.briefly().download(abandoned, src), context.DeadlineExceeded)
		// Were this staged in the download's slot, the late copy would overwrite it.
		r.ok(other.upload(dst, want))
		resume()
		r.ok(r.s.Sync(r.ctx))
		resumeOther()
		other.holds(dst, want)
		if !bytes.Equal(abandoned, make([]byte, size)) {
			t.Errorf("a cancelled download of %d bytes wrote to its slice", size)
		}
	}
}

func TestTheCPUWaitsForTheStream(t *testing.T) {
	r := newRig(t)
	b, want := r.alloc(gpumem.Pinned, 100), testkit.Noise(100, 1)
	r.ok(r.upload(b, want))
	resume := r.stall()
	r.fails(r.briefly().upload(b, make([]byte, 100)), context.DeadlineExceeded)
	r.fails(b.UploadFrom(r.briefly().ctx, r.s, bytes.NewReader(make([]byte, 100)), 0), context.DeadlineExceeded)
	resume()
	r.holds(b, want)
}

func TestAFreeDuringADownloadIsPutOff(t *testing.T) {
	r := newRig(t)
	other, want := r.onNewStream(), testkit.Noise(3*mib, 1)
	b := r.alloc(gpumem.GPU, len(want))
	r.ok(r.upload(b, want))
	resume := r.stall()
	got, done := make([]byte, len(want)), make(chan error, 1)
	go func() { done <- r.download(got, b) }()
	<-r.briefly().ctx.Done()
	r.ok(b.Free())
	runtime.GC()
	r.ok(other.upload(other.alloc(gpumem.GPU, len(want)), make([]byte, len(want))))
	r.ok(other.s.Sync(r.ctx))
	resume()
	r.ok(<-done)
	if !bytes.Equal(got, want) {
		t.Error("the download read memory that had been reused")
	}
}
