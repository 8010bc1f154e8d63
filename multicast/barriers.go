package multicast

import (
	"github.com/gpumem/gpumem/internal/kernels"
)

// collective queues a kernel between two barriers. The first waits for every rank's input, and the second for every part of
// the result. kernel gets the barrier to build in, or the zero value. A call of no bytes is one barrier.
func (w *work) collective(c call, kernel func(kernels.Barrier) kernels.Call) error {
	if w.ranks == 1 {
		if c.size == 0 {
			return nil
		}
		return w.launch(kernel(kernels.Barrier{}))
	}
	var enter, leave func() error
	st, line := step{&w.barriers, 1}, w.s.Timeline()
	switch {
	case w.info.Barrier == Flags && c.size > 0 && c.size <= w.info.OneLaunchLimit:
		return w.inTurn(st, &c, func() error { return w.launch(kernel(w.flags(c))) })
	case w.info.Barrier == Flags:
		st.ticks = 1 + uint32(min(c.size, 1))
		enter = func() error { return w.launch(w.kernels.Barrier(w.ranks, w.flags(c))) }
		leave = enter
	case w.entry != nil && c.size > 0:
		st.ticks = 0
		enter, leave = func() error { return w.queueWords(line, w.entry) }, func() error { return w.queueWords(line, w.exit) }
	default:
		st.ticks = 1 + uint32(min(c.size, 1))
		enter = func() error { return w.count(&w.barriers) }
		leave = enter
	}
	return w.inTurn(st, &c, func() error {
		err := enter()
		if err == nil && c.size > 0 {
			if err = w.meetAtEntry(); err == nil {
				err = w.launch(kernel(kernels.Barrier{}))
			}
			if err == nil {
				err = leave()
			}
		}
		if err != nil || w.info.Barrier == Flags {
			return err
		}
		return w.faultIfFailed()
	})
}

// meetAtEntry keeps the rest of a collective from being queued behind its first barrier's kernel before the siblings have
// launched theirs, which it could hold up in a shared hardware queue.
func (w *work) meetAtEntry() error {
	seq := &w.barriers
	if w.captured || !seq.byKernel || !w.siblingsShareGPU {
		return nil
	}
	entered := seq.count.Load() + 1
	seq.announceQueued(entered)
	return w.awaitQueued(seq, entered)
}

func (r *region) flags(c call) kernels.Barrier {
	b := kernels.Barrier{
		Area: r.base + uintptr(r.area), Stride: r.stride, Rank: r.rank,
		Alarm: r.alarm(), Digest: uint16(c.digest(0)), Fatal: r.deviceFault,
	}
	if r.shared != nil {
		b.Report = r.deviceWord(r.shared.statusOffset(mismatchStatus))
	}
	return b
}
