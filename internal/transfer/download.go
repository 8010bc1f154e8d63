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
	return e.share(ctx, len(dst), func(ctx context.Context, pieces iter.Seq2[int, int]) error {
		return e.downloadPieces(ctx, dst, src, pieces)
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

// arrival is a piece on its way into a lease. The zero arrival is none.
type arrival struct {
	lease
	mark timeline.Mark
	dst  []byte
	cold bool // part of a download that fits no cache
}

// downloadPieces is one worker. In a long download it orders its next piece before it copies out the last, but only if
// a slot is free: workers that each held one and waited for another would wait for ever.
func (e *Engine) downloadPieces(ctx context.Context, dst []byte, src Target, pieces iter.Seq2[int, int]) error {
	var last arrival
	defer func() { e.drop(&last) }()
	for start, end := range pieces {
		var l lease
		var err error
		if last.slot != nil {
			l, err = e.pinned.takeIfFree(src.Line, end-start)
		}
		if err == nil && l.slot == nil {
			if err = e.land(ctx, &last); err == nil {
				l, err = e.pinned.take(ctx, src.Line, end-start)
			}
		}
		if err != nil {
			return err
		}
		err = e.queueCopy(src.Line, l.addr, src.Addr+uintptr(start), l.size)
		next := arrival{l, l.noteCopy(), dst[start:end], len(dst) > e.cfg.ColdAbove}
		if err == nil {
			next.mark.Fence()
			err = e.land(ctx, &last)
		}
		e.drop(&last)
		if last = next; err == nil && !last.cold {
			err = e.land(ctx, &last)
		}
		if err != nil {
			return err
		}
	}
	return e.land(ctx, &last)
}

// land waits for an arrival and copies it out. Whatever happens, it is dropped.
func (e *Engine) land(ctx context.Context, a *arrival) error {
	if a.slot == nil {
		return nil
	}
	defer e.drop(a)
	if err := e.pinned.await(ctx, a.mark); err != nil {
		return err
	}
	if a.cold {
		copyCold(a.dst, a.bytes(), true)
	} else {
		copy(a.dst, a.bytes())
	}
	return nil
}

func (e *Engine) drop(a *arrival) {
	if a.slot != nil {
		e.pinned.giveBack(a.lease)
		*a = arrival{}
	}
}
