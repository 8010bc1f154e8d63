package transfer

import (
	"context"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/timeline"
)

// Download copies src to dst after the work queued so far, and reports the stream's fault.
func (e *Engine) Download(ctx context.Context, dst []byte, src Target) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	if err := e.download(ctx, dst, src); err != nil {
		return err
	}
	return src.Line.Fault()
}

func (e *Engine) download(ctx context.Context, dst []byte, src Target) error {
	switch {
	case len(dst) == 0:
		return refuseCapture(src.Line)
	case src.Kind != driver.GPU:
		return e.copyOnCPU(ctx, src.Line, dst, driver.Bytes(src.Addr, len(dst)))
	}
	pinned := e.isPinned(dst)
	if !pinned && len(dst) <= min(e.cfg.SerialMax, e.cfg.SlotSize) {
		return e.downloadInSteps(ctx, dst, src)
	}
	// A direct copy cannot be called off, and workers would only hold slots while earlier work runs.
	if err := src.Line.Sync(ctx); err != nil {
		return err
	}
	if pinned {
		if done, err := e.copyDirectly(src.Line, addrOf(dst), src.Addr, len(dst)); done {
			return err
		}
	}
	return e.share(ctx, len(dst), func(ctx context.Context, start, end int) error {
		return e.downloadPiece(ctx, dst[start:end], src.plus(start))
	})
}

func (e *Engine) downloadInSteps(ctx context.Context, dst []byte, src Target) error {
	l, err := e.pinned.take(ctx, src.Line, len(dst))
	if err != nil {
		return err
	}
	defer e.pinned.giveBack(l)
	step := e.cfg.step(len(dst))
	marks := make([]timeline.Mark, 0, maxSteps)
	for start := 0; start < len(dst); start += step {
		err := e.queueCopy(src.Line, l.addr+uintptr(start), src.Addr+uintptr(start), min(step, len(dst)-start))
		mark := l.noteCopy()
		if err != nil {
			return err
		}
		if marks = append(marks, mark); len(dst) > step {
			mark.Fence()
		}
	}
	for i, mark := range marks {
		if len(marks) == 1 {
			err = src.Line.Sync(ctx) // needs no fence if the wait is short
		} else {
			err = mark.Await(ctx)
		}
		if err != nil {
			return err
		}
		copy(dst[i*step:min((i+1)*step, len(dst))], l.bytes()[i*step:])
	}
	return nil
}

func (e *Engine) downloadPiece(ctx context.Context, dst []byte, src Target) error {
	l, err := e.pinned.take(ctx, src.Line, len(dst))
	if err != nil {
		return err
	}
	defer e.pinned.giveBack(l)
	err = e.queueCopy(src.Line, l.addr, src.Addr, len(dst))
	mark := l.noteCopy()
	if err != nil {
		return err
	}
	mark.Fence()
	if err := e.pinned.await(ctx, mark); err != nil {
		return err
	}
	copy(dst, l.bytes())
	return nil
}
