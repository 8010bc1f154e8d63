package transfer

import (
	"context"
	"errors"
	"time"
	"unsafe"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/mem/timeline"
)

func addrOf(data []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(data))) }

// isPinned reports whether data is pinned, and large enough to be worth copying without staging. If the driver cannot
// tell, the answer is no, since staging always works.
func (e *Engine) isPinned(data []byte) bool {
	if len(data) < e.cfg.DirectMin {
		return false
	}
	for _, addr := range [...]uintptr{addrOf(data), addrOf(data) + uintptr(len(data)-1)} {
		if kind, err := e.drv.KindOf(addr); err != nil || kind != driver.Pinned {
			return false
		}
	}
	return true
}

func (e *Engine) isIdle(line *timeline.Timeline) (idle bool) {
	err := line.QueueUncaptured(func(s driver.Stream) (err error) {
		idle, err = e.drv.StreamIdle(s)
		return err
	})
	return idle && err == nil
}

// copyDirectly copies to or from the caller's pinned slice, and waits; it cannot be cancelled. done is false if the
// driver refuses the slice, as it does one that spans two registrations, and the caller must then stage the copy.
func (e *Engine) copyDirectly(line *timeline.Timeline, dst, src uintptr, size int) (done bool, err error) {
	copyErr := e.queueCopy(line, dst, src, size)
	if errors.Is(copyErr, timeline.ErrCapturing) {
		return true, copyErr
	}
	// Part of a refused copy may have been queued.
	err = awaitWithRetries(line.Now())
	return copyErr == nil || err != nil, err
}

// awaitWithRetries waits for m, and retries after a transient failure. Returning early would let the user reuse memory
// that the device is still copying.
func awaitWithRetries(m timeline.Mark) (err error) {
	const tries = 100
	for range tries {
		if err = m.AwaitPastCapture(context.Background()); err == nil || errors.Is(err, driver.ErrDeviceLost) {
			break
		}
		time.Sleep(time.Millisecond)
	}
	return err
}

// copyOnCPU copies to or from a buffer that the CPU can address, after the work queued on line.
func (e *Engine) copyOnCPU(ctx context.Context, line *timeline.Timeline, dst, src []byte) error {
	if err := syncIgnoringFault(ctx, line); err != nil {
		return err
	}
	// The slice may be part of the buffer itself.
	overlap := max(addrOf(dst), addrOf(src))-min(addrOf(dst), addrOf(src)) < uintptr(len(src))
	if len(src) <= e.cfg.SerialMax || overlap {
		copy(dst, src)
		return nil
	}
	return e.inParallel(ctx, len(src), eachPiece(func(_ context.Context, start, end int) error {
		copy(dst[start:end], src[start:end])
		return nil
	}))
}
