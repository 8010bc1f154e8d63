package transfer

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/mem/timeline"
)

// lookAhead is how many loads Add may be ahead of the workers.
const lookAhead = 1024

// Loader fills targets from readers and files, in no particular order. The loads of readers share one set of workers,
// which read a piece of one load at a time. Those of a [File] share another.
type Loader struct {
	engine  *Engine
	parent  context.Context //nolint:containedctx // A Loader lasts for one call.
	ctx     context.Context //nolint:containedctx // A Loader lasts for one call.
	fail    context.CancelCauseFunc
	queue   chan *load
	started int // workers
	workers sync.WaitGroup

	planner  planner
	requests chan request // nil until there is a file
	fetchers int          // the workers that take those

	pieceMu sync.Mutex
	current *load

	progressMu sync.Mutex
	progress   func(bytes int)
}

type load struct {
	src     Source
	dst     Target
	ready   timeline.Mark // what the CPU must wait for before it writes to dst
	piece   int
	next    int          // under Loader.pieceMu
	left    atomic.Int64 // bytes that no worker has finished with
	release func()
}

// finish notes that no more will be done with some bytes of the load.
func (job *load) finish(bytes int) {
	if job.left.Add(-int64(bytes)) == 0 {
		job.release()
	}
}

// NewLoader starts loads on line, and must be followed by Wait. progress may be nil.
func (e *Engine) NewLoader(ctx context.Context, line *timeline.Timeline, progress func(bytes int)) *Loader {
	l := &Loader{engine: e, parent: ctx, queue: make(chan *load, lookAhead), progress: progress}
	l.ctx, l.fail = context.WithCancelCause(ctx)
	if err := refuseCapture(line); err != nil {
		l.fail(err)
	}
	return l
}

// Fail cancels the loads. Wait returns the first error.
func (l *Loader) Fail(err error) { l.fail(err) }

// Failed reports whether adding loads has become pointless.
func (l *Loader) Failed() bool { return l.ctx.Err() != nil }

// Add starts a load. Whatever happens, release is called once nothing more will be queued on dst. One goroutine makes
// all calls of Add and Wait.
func (l *Loader) Add(dst Target, src Source, release func()) {
	if err := src.check(); err != nil {
		l.fail(err)
	}
	if l.Failed() || src.Size == 0 {
		release()
		return
	}
	cfg := &l.engine.cfg
	job := &load{src: src, dst: dst, ready: dst.Timeline.Now(), piece: src.pieceSize(cfg.SlotSize), release: release}
	job.left.Store(int64(src.Size))
	if src.File != nil {
		l.plan(job)
		return
	}
	for wanted := min(cfg.Workers, l.started+(src.Size+job.piece-1)/job.piece); l.started < wanted; l.started++ {
		l.workers.Go(l.work)
	}
	l.queue <- job
}

// Wait returns when every load has been queued or cancelled, and no reader is in use.
func (l *Loader) Wait() error {
	close(l.queue)
	if l.requests != nil {
		l.planner.flush()
		close(l.requests)
	}
	l.workers.Wait()
	defer l.fail(nil)
	return firstError(l.parent, l.ctx)
}

// workerScratch is one worker's Go memory, made when it is first needed.
type workerScratch struct {
	span  []byte // runs and the gaps between them
	piece []byte // a piece for which no slot could be lent, or that the CPU converts
}

func (l *Loader) work() {
	var scratch workerScratch
	for {
		job, at, size := l.nextPiece()
		if job == nil {
			return
		}
		if !l.Failed() {
			if err := l.move(job, at, size, &scratch); err != nil {
				l.fail(err)
			} else {
				l.report(size)
			}
		}
		job.finish(size)
	}
}

// nextPiece waits for a piece of a load, and returns a nil job after the last. Once the loader has failed, the rest of
// each load is one piece, which the worker skips.
func (l *Loader) nextPiece() (job *load, at, size int) {
	l.pieceMu.Lock()
	defer l.pieceMu.Unlock()
	if l.current == nil {
		if l.current = <-l.queue; l.current == nil {
			return nil, 0, 0
		}
	}
	job = l.current
	at, size = job.next, job.src.Size-job.next
	if !l.Failed() {
		size = min(size, job.piece)
	}
	if job.next += size; job.next == job.src.Size {
		l.current = nil
	}
	return job, at, size
}

func (l *Loader) move(job *load, at, size int, scratch *workerScratch) error {
	if job.dst.Kind != driver.GPU {
		if job.src.Converter != nil {
			return l.moveThroughScratch(job, at, size, scratch)
		}
		if err := job.ready.Await(l.ctx); err != nil {
			return err
		}
		return job.src.read(driver.Bytes(job.dst.plus(at).Addr, size), at, &scratch.span)
	}
	ring := &l.engine.pinned
	stage, err := ring.acquire(l.ctx, job.dst.Timeline, size)
	if err != nil {
		return err
	}
	if !ring.lend(stage) {
		return l.moveThroughScratch(job, at, size, scratch)
	}
	defer ring.release(stage)
	if err := job.src.read(stage.bytes(), at, &scratch.span); err != nil {
		return err
	}
	return l.send(job, at, stage)
}

func (l *Loader) moveThroughScratch(job *load, at, size int, scratch *workerScratch) error {
	scratch.piece = slices.Grow(scratch.piece[:0], size)[:size]
	if err := job.src.read(scratch.piece, at, &scratch.span); err != nil {
		return err
	}
	return l.deliver(job, at, scratch.piece)
}

func (l *Loader) report(bytes int) {
	if l.progress != nil {
		l.progressMu.Lock()
		defer l.progressMu.Unlock()
		l.progress(bytes)
	}
}
