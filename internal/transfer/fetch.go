package transfer

import (
	"errors"
	"io"
	"slices"
	"syscall"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/format/bytesize"
)

// plan hands a load of a file to the planner.
func (l *Loader) plan(job *load) {
	if l.requests == nil {
		l.requests = make(chan request, lookAhead)
		l.planner = planner{windowSize: l.engine.cfg.SlotSize, submit: l.submit}
	}
	at := 0
	for at < job.src.Size && !l.Failed() {
		at += l.planner.addSpan(job, at)
	}
	if skipped := job.src.Size - at; skipped > 0 {
		job.finish(skipped)
	}
}

func (l *Loader) submit(r request) {
	if l.fetchers < max(r.file.Depth, 1) {
		l.fetchers++
		l.workers.Go(l.fetchAll)
	}
	l.requests <- r
}

func (l *Loader) fetchAll() {
	scratch := windowScratch{size: l.planner.windowSize}
	defer scratch.free()
	for r := range l.requests {
		if !l.Failed() {
			if err := l.fetch(r, &scratch); err != nil {
				l.fail(err)
			}
		}
		for _, w := range r.windows {
			for _, sp := range w.spans {
				sp.job.finish(sp.size)
			}
		}
	}
}

func (l *Loader) fetch(r request, scratch *windowScratch) error {
	position, align := r.offset(), int64(r.file.alignment())
	body, err := r.file.Open(l.ctx, position, (r.last().end-position+align-1)/align*align)
	if err != nil {
		return err
	}
	defer body.Close()
	for i := range r.windows {
		w := &r.windows[i]
		for position < w.offset && !l.Failed() { // A gap can be most of a file, so it is skipped in steps.
			n, err := io.CopyN(io.Discard, body, min(w.offset-position, int64(l.planner.windowSize)))
			if err != nil {
				return err
			}
			position += n
		}
		if err := l.ctx.Err(); err != nil {
			return err
		}
		if err := l.moveWindow(r.file, w, body, scratch); err != nil {
			return err
		}
		position = w.end
		l.report(w.wanted())
	}
	return nil
}

func (w *window) wanted() (bytes int) {
	for _, sp := range w.spans {
		bytes += sp.size
	}
	return bytes
}

// moveWindow reads w from body, and copies its spans to their targets.
func (l *Loader) moveWindow(file *File, w *window, body io.Reader, scratch *windowScratch) error {
	need := int(w.end - w.offset)
	size := bytesize.RoundUp(need, file.alignment())
	stage, err := l.borrowSlot(file, w)
	if err != nil {
		return err
	}
	var head []byte // what reached the slot before it was refused
	if stage.slot != nil {
		n, err := io.ReadAtLeast(body, stage.bytes()[:size], need)
		if !errors.Is(err, syscall.EFAULT) {
			defer l.engine.pinned.release(stage)
			if err != nil {
				return err
			}
			return l.sendSpans(w, stage)
		}
		file.refusedStaging.Store(true) // Direct I/O cannot reach memory that the driver has mapped itself.
		head = slices.Clone(stage.bytes()[:n])
		l.engine.pinned.release(stage)
	}
	data, err := scratch.bytes(file)
	if err != nil {
		return err
	}
	have := copy(data, head)
	if _, err := io.ReadAtLeast(body, data[have:size], need-have); err != nil {
		return err
	}
	return l.copySpans(w, data)
}

// borrowSlot returns a whole slot to read w into, or the zero buffer if w has to go through scratch memory.
func (l *Loader) borrowSlot(file *File, w *window) (stagingBuffer, error) {
	onCPU := func(sp span) bool { return sp.job.dst.Kind != driver.GPU }
	if file.RefusedStaging() || len(w.spans) > slotCopies || slices.ContainsFunc(w.spans, onCPU) {
		return stagingBuffer{}, nil
	}
	ring := &l.engine.pinned
	stage, err := ring.acquire(l.ctx, w.spans[0].job.dst.Timeline, l.planner.windowSize)
	if err != nil || !ring.lend(stage) {
		return stagingBuffer{}, err
	}
	if stage.addr%uintptr(file.alignment()) != 0 { // The driver's own allocator promises less than a page.
		file.refusedStaging.Store(true)
		ring.release(stage)
		return stagingBuffer{}, nil
	}
	return stage, nil
}

// sendSpans queues the copies of a window that is in a slot.
func (l *Loader) sendSpans(w *window, stage stagingBuffer) error {
	for _, sp := range w.spans {
		err := l.queueStaged(sp.job, sp.at, sp.pack(w, stage.bytes()))
		if stage.noteCopy(); err != nil {
			return err
		}
	}
	l.engine.fenceIfDue(stage, stage.slot.mark())
	return nil
}

// copySpans delivers a window that is in scratch memory.
func (l *Loader) copySpans(w *window, data []byte) error {
	for _, sp := range w.spans {
		if err := l.deliver(sp.job, sp.at, sp.pack(w, data)); err != nil {
			return err
		}
	}
	return nil
}
