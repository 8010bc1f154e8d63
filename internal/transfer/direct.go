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

// isPinned reports whether data is worth copying without staging. When in doubt, staging is right.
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

// copyDirectly copies to or from the caller's pinned slice, and waits whatever becomes of the caller's context. It is
// not done if the driver refuses, as it does a slice that spans two registrations.
func (e *Engine) copyDirectly(line *timeline.Timeline, dst, src uintptr, size int) (done bool, err error) {
	refusal := e.queueCopy(line, dst, src, size)
	if errors.Is(refusal, timeline.ErrCapturing) {
		return true, refusal
	}
	// Part of a refused copy may have been queued.
	err = outlast(line.Now())
	return refusal == nil || err != nil, err
}

// outlast waits for a mark through failures that pass, since the caller may reuse the memory as soon as it returns.
func outlast(m timeline.Mark) (err error) {
	const tries = 100
	for range tries {
		if err = m.AwaitPastCapture(context.Background()); err == nil || errors.Is(err, driver.ErrDeviceLost) {
			break
		}
		time.Sleep(time.Millisecond)
	}
	return err
}

// copyOnCPU serves a buffer that the CPU can touch.
func (e *Engine) copyOnCPU(ctx context.Context, line *timeline.Timeline, dst, src []byte) error {
	if err := catchUp(ctx, line); err != nil {
		return err
	}
	// The slice may be part of the buffer itself.
	overlap := max(addrOf(dst), addrOf(src))-min(addrOf(dst), addrOf(src)) < uintptr(len(src))
	if len(src) <= e.cfg.SerialMax || overlap {
		copy(dst, src)
		return nil
	}
	return e.share(ctx, len(src), eachPiece(func(_ context.Context, start, end int) error {
		copy(dst[start:end], src[start:end])
		return nil
	}))
}
