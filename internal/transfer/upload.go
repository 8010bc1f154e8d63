package transfer

import (
	"context"
	"time"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/mem/timeline"
)

// Upload copies src to dst. The copy may still be queued on return.
func (e *Engine) Upload(ctx context.Context, dst Target, src []byte) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	switch {
	case len(src) == 0:
		return refuseCapture(dst.Timeline)
	case dst.Kind != driver.GPU:
		return e.copyOnCPU(ctx, dst.Timeline, driver.Bytes(dst.Addr, len(src)), src)
	case e.isPinned(src) && e.isIdle(dst.Timeline):
		if done, err := e.copyDirectly(dst.Timeline, dst.Addr, addrOf(src), len(src)); done {
			return err
		}
	}
	if len(src) > e.cfg.ColdAbove {
		return e.uploadCold(ctx, dst, src)
	}
	stage := copyThroughCache
	if len(src) >= e.cfg.BypassMin {
		stage = copyNonTemporal
	}
	if len(src) > e.cfg.SerialMax {
		return e.uploadInParallel(ctx, dst, src, stage)
	}
	step := e.cfg.step(len(src))
	for start := 0; start < len(src); start += step {
		if err := e.uploadPiece(ctx, dst.plus(start), src[start:min(start+step, len(src))], stage); err != nil {
			return err
		}
	}
	return nil
}

func copyThroughCache(dst, src []byte) { copy(dst, src) }

func (e *Engine) uploadCold(ctx context.Context, dst Target, src []byte) error {
	bypass, pinned, start := e.stores.choose(), e.PinnedBytes(), time.Now()
	err := e.uploadInParallel(ctx, dst, src, func(dst, src []byte) { copyCold(dst, src, bypass) })
	// The time says little if slots had to be pinned, or if much of the upload is still in them.
	if err == nil && e.PinnedBytes() == pinned && len(src) >= 4*e.cfg.StreamSlots*e.cfg.SlotSize {
		e.stores.learn(bypass, time.Since(start).Seconds()/float64(len(src)))
	}
	return err
}

func (e *Engine) uploadInParallel(ctx context.Context, dst Target, src []byte, stage func(dst, src []byte)) error {
	return e.inParallel(ctx, len(src), eachPiece(func(ctx context.Context, start, end int) error {
		return e.uploadPiece(ctx, dst.plus(start), src[start:end], stage)
	}))
}

func (e *Engine) uploadPiece(ctx context.Context, dst Target, src []byte, stage func(dst, src []byte)) error {
	buf, err := e.pinned.acquire(ctx, dst.Timeline, len(src))
	if err != nil {
		return err
	}
	defer e.pinned.release(buf)
	stage(buf.bytes(), src)
	return e.noteSent(buf, e.queueCopy(dst.Timeline, dst.Addr, buf.addr, buf.size))
}

// noteSent follows the queueing of the work that reads buf, and passes on its error.
func (e *Engine) noteSent(buf stagingBuffer, err error) error {
	mark := buf.noteCopy()
	if err == nil {
		e.fenceIfDue(buf, mark)
	}
	return err
}

// fenceIfDue records an event after every few full slots, so that they come free without waiting for work that is
// queued later. An event would slow a small upload, so a slot with room left waits for the stream's next Sync instead.
// A slot of the reserve always gets one, since the stream may stall and keep it from others.
func (e *Engine) fenceIfDue(buf stagingBuffer, mark timeline.Mark) {
	filled := buf.slot.copies == slotCopies || buf.slot.used+buf.size > e.cfg.SlotSize
	if buf.slot.reserve || filled && e.filled.Add(1)%int64(e.cfg.FenceEvery) == 0 {
		mark.Fence()
	}
}
