package transfer

import (
	"context"
	"iter"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/mem/timeline"
)

// Download copies src to dst after the work queued so far, and reports the stream's fault.
func (e *Engine) Download(ctx context.Context, dst []byte, src Target) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	if err := e.download(ctx, dst, src); err != nil {
		return err
	}
	return src.Timeline.Fault()
}

func (e *Engine) download(ctx context.Context, dst []byte, src Target) error {
	switch {
	case len(dst) == 0:
		return refuseCapture(src.Timeline)
	case src.Kind != driver.GPU:
		return e.copyOnCPU(ctx, src.Timeline, dst, driver.Bytes(src.Addr, len(dst)))
	}
	pinned := e.isPinned(dst)
	if !pinned && len(dst) <= min(e.cfg.SerialMax, e.cfg.SlotSize) {
		return e.downloadInSteps(ctx, dst, src)
	}
	// A direct copy cannot be cancelled, and workers would only hold slots while earlier work runs.
	if err := src.Timeline.Sync(ctx); err != nil {
		return err
	}
	if pinned {
		if done, err := e.copyDirectly(src.Timeline, addrOf(dst), src.Addr, len(dst)); done {
			return err
		}
	}
	return e.inParallel(ctx, len(dst), func(ctx context.Context, pieces iter.Seq2[int, int]) error {
		return e.downloadPieces(ctx, dst, src, pieces)
	})
}

// downloadInSteps makes a download that fits one slot. It copies out each step while the device copies the next.
func (e *Engine) downloadInSteps(ctx context.Context, dst []byte, src Target) error {
	buf, err := e.pinned.acquire(ctx, src.Timeline, len(dst))
	if err != nil {
		return err
	}
	defer e.pinned.release(buf)
	step := e.cfg.step(len(dst))
	marks := make([]timeline.Mark, 0, maxSteps)
	for start := 0; start < len(dst); start += step {
		err := e.queueCopy(src.Timeline, buf.addr+uintptr(start), src.Addr+uintptr(start), min(step, len(dst)-start))
		mark := buf.noteCopy()
		if err != nil {
			return err
		}
		if marks = append(marks, mark); len(dst) > step {
			mark.Fence()
		}
	}
	for i, mark := range marks {
		if len(marks) == 1 {
			err = src.Timeline.Sync(ctx) // needs no fence if the wait is short
		} else {
			err = mark.Await(ctx)
		}
		if err != nil {
			return err
		}
		copy(dst[i*step:min((i+1)*step, len(dst))], buf.bytes()[i*step:])
	}
	return nil
}

// pendingPiece is a piece of a download that the device is copying into staging memory. The zero value is no piece.
type pendingPiece struct {
	stagingBuffer
	mark timeline.Mark
	dst  []byte
	cold bool // part of a download that fits no cache
}

// downloadPieces is one worker. In a long download it queues its next piece before it copies out the last, but only if
// a slot is free: workers that each held one and waited for another would wait for ever.
func (e *Engine) downloadPieces(ctx context.Context, dst []byte, src Target, pieces iter.Seq2[int, int]) error {
	var last pendingPiece
	defer func() { e.discard(&last) }()
	for start, end := range pieces {
		var buf stagingBuffer
		var err error
		if last.slot != nil {
			buf, err = e.pinned.tryAcquire(src.Timeline, end-start)
		}
		if err == nil && buf.slot == nil {
			if err = e.copyOut(ctx, &last); err == nil {
				buf, err = e.pinned.acquire(ctx, src.Timeline, end-start)
			}
		}
		if err != nil {
			return err
		}
		err = e.queueCopy(src.Timeline, buf.addr, src.Addr+uintptr(start), buf.size)
		next := pendingPiece{buf, buf.noteCopy(), dst[start:end], len(dst) > e.cfg.ColdAbove}
		if err == nil {
			next.mark.Fence()
			err = e.copyOut(ctx, &last)
		}
		e.discard(&last)
		if last = next; err == nil && !last.cold {
			err = e.copyOut(ctx, &last)
		}
		if err != nil {
			return err
		}
	}
	return e.copyOut(ctx, &last)
}

// copyOut waits for a piece to arrive, and copies it to the caller's slice. It discards the piece even if it fails.
func (e *Engine) copyOut(ctx context.Context, p *pendingPiece) error {
	if p.slot == nil {
		return nil
	}
	defer e.discard(p)
	if err := e.pinned.await(ctx, p.mark); err != nil {
		return err
	}
	if p.cold {
		copyCold(p.dst, p.bytes(), true)
	} else {
		copy(p.dst, p.bytes())
	}
	return nil
}

// discard releases the staging memory of a piece, if there is one.
func (e *Engine) discard(p *pendingPiece) {
	if p.slot != nil {
		e.pinned.release(p.stagingBuffer)
		*p = pendingPiece{}
	}
}
