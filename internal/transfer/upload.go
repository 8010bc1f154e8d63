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
		return refuseCapture(dst.Line)
	case dst.Kind != driver.GPU:
		return e.copyOnCPU(ctx, dst.Line, driver.Bytes(dst.Addr, len(src)), src)
	case e.isPinned(src) && e.isIdle(dst.Line):
		if done, err := e.copyDirectly(dst.Line, dst.Addr, addrOf(src), len(src)); done {
			return err
		}
	}
	if len(src) > e.cfg.ColdAbove {
		return e.uploadCold(ctx, dst, src)
	}
	stage := copyThroughCache
	if len(src) >= e.cfg.BypassMin {
		stage = copyPastCache
	}
	if len(src) > e.cfg.SerialMax {
		return e.uploadShared(ctx, dst, src, stage)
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
	bypass, pinned, start := e.stores.choose(), e.Pinned(), time.Now()
	err := e.uploadShared(ctx, dst, src, func(dst, src []byte) { copyCold(dst, src, bypass) })
	// The time says little if slots had to be pinned, or if much of the upload is still in them.
	if err == nil && e.Pinned() == pinned && len(src) >= 4*e.cfg.StreamSlots*e.cfg.SlotSize {
		e.stores.learn(bypass, time.Since(start).Seconds()/float64(len(src)))
	}
	return err
}

func (e *Engine) uploadShared(ctx context.Context, dst Target, src []byte, stage func(dst, src []byte)) error {
	return e.share(ctx, len(src), eachPiece(func(ctx context.Context, start, end int) error {
		return e.uploadPiece(ctx, dst.plus(start), src[start:end], stage)
	}))
}

func (e *Engine) uploadPiece(ctx context.Context, dst Target, src []byte, stage func(dst, src []byte)) error {
	l, err := e.pinned.take(ctx, dst.Line, len(src))
	if err != nil {
		return err
	}
	defer e.pinned.giveBack(l)
	stage(l.bytes(), src)
	return e.send(dst, l)
}

// send queues the copy of a lease that has been written.
func (e *Engine) send(dst Target, l lease) error {
	err := e.queueCopy(dst.Line, dst.Addr, l.addr, l.size)
	mark := l.noteCopy()
	if err == nil {
		e.fenceIfDue(l, mark)
	}
	return err
}

// fenceIfDue lets slots come free without waiting for work that is queued later. A slot with little in it gets no
// fence, which would slow a small upload: the stream's next Sync frees it. One of the reserve always does, since
// the stream may stall next.
func (e *Engine) fenceIfDue(l lease, mark timeline.Mark) {
	filled := l.slot.copies == slotCopies || l.slot.used+l.size > e.cfg.SlotSize
	if l.slot.reserve || filled && e.filled.Add(1)%int64(e.cfg.FenceEvery) == 0 {
		mark.Fence()
	}
}
