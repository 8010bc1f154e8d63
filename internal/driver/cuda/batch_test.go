package cuda

import (
	"bytes"
	"errors"
	"testing"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/driver/cuda/cu"
	"github.com/gpumem/gpumem/internal/testutil/standin"
	"github.com/gpumem/gpumem/internal/testutil/testkit"
)

func inParts(dst, src uintptr, size, part int) *driver.Copies {
	list := new(driver.Copies)
	for at := 0; at < size; at += part {
		list.Add(dst+uintptr(at), src+uintptr(at), min(part, size-at))
	}
	return list
}

// batchRoundTrip copies to the GPU and back, in a batch each way. It calls ready just before them.
func (f fixture) batchRoundTrip(s driver.Stream, size, part int, ready func()) {
	f.t.Helper()
	gpu, src, dst, want := f.alloc(driver.GPU, size), f.alloc(driver.Pinned, size), f.alloc(driver.Pinned, size), testkit.Noise(size, part)
	copy(driver.Bytes(src, size), want)
	ready()
	f.ok(errors.Join(f.CopyBatch(s, inParts(gpu, src, size, part)), f.CopyBatch(s, inParts(dst, gpu, size, part))))
	f.sync(s)
	if !bytes.Equal(driver.Bytes(dst, size), want) {
		f.t.Errorf("copies of %d bytes changed the bytes", part)
	}
}

func TestBatchCrossesTheEdgesOfPieces(t *testing.T) {
	onBoth(t, func(_ *testing.T, f fixture) {
		f.ok(f.Supports(driver.FeatureHugePinning))
		f.batchRoundTrip(f.stream(), 2*testPiece+999, 300_007, func() {})
	})
}

func TestBatchOnTheDefaultStream(t *testing.T) {
	onBoth(t, func(_ *testing.T, f fixture) { f.batchRoundTrip(cu.STREAM_LEGACY, 1000, 100, func() {}) })
}

func TestRefusedBatchBecomesALoop(t *testing.T) {
	for _, result := range []cu.Result{cu.ERROR_INVALID_VALUE, cu.ERROR_NOT_SUPPORTED} {
		f, lib := openStandIn(t, standin.Config{})
		f.batchRoundTrip(f.stream(), 1000, 100, func() { lib.Fail("cuMemcpyBatchAsync", 1, int(result)) })
		if batches, copies := lib.Calls("cuMemcpyBatchAsync"), lib.Calls("cuMemcpyAsync"); batches < 2 || copies < 10 {
			t.Errorf("after %v: %d batches and %d copies, want at least 2 and 10", result, batches, copies)
		}
	}
}
