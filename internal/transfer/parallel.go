package transfer

import (
	"context"
	"iter"
	"sync"
	"sync/atomic"
)

// parallelJob is one transfer whose pieces several goroutines take in turn.
type parallelJob struct {
	size, piece int
	move        worker
	next        atomic.Int64
	fail        context.CancelCauseFunc
	failed      atomic.Bool
	// Each helper goroutine holds a read lock while it works. The caller ends the job by taking the write lock and never
	// releasing it. Unlike a WaitGroup, that does not wait for helpers that have not been scheduled yet.
	working sync.RWMutex
}

// worker moves the pieces that it is given, each a start and an end.
type worker func(ctx context.Context, pieces iter.Seq2[int, int]) error

// eachPiece is the worker that finishes one piece before it takes the next.
func eachPiece(move func(ctx context.Context, start, end int) error) worker {
	return func(ctx context.Context, pieces iter.Seq2[int, int]) error {
		for start, end := range pieces {
			if err := move(ctx, start, end); err != nil {
				return err
			}
		}
		return nil
	}
}

// inParallel splits size bytes into pieces, and runs move on several goroutines. It returns the first error, once none
// is running.
func (e *Engine) inParallel(ctx context.Context, size int, move worker) error {
	piece, workers := e.cfg.split(size)
	jobCtx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	job := &parallelJob{size: size, piece: piece, move: move, fail: cancel}
	for range workers - 1 {
		go job.help(jobCtx)
	}
	job.work(jobCtx)
	if !spin(job.working.TryLock) {
		job.working.Lock()
	}
	if job.failed.Load() {
		return firstError(ctx, jobCtx)
	}
	return nil
}

func (j *parallelJob) help(ctx context.Context) {
	if j.working.TryRLock() {
		defer j.working.RUnlock()
		j.work(ctx)
	}
}

func (j *parallelJob) work(ctx context.Context) {
	err := j.move(ctx, func(yield func(start, end int) bool) {
		for {
			start := int(j.next.Add(int64(j.piece))) - j.piece
			if start >= j.size {
				return
			}
			if ctx.Err() != nil {
				j.failed.Store(true)
				return
			}
			if !yield(start, min(start+j.piece, j.size)) {
				return
			}
		}
	})
	if err != nil {
		j.failed.Store(true)
		j.fail(err)
	}
}

// firstError is what ended job, a child of ctx. The end of ctx reads as ctx.Err(), whatever cause it was given.
func firstError(ctx, job context.Context) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	return context.Cause(job)
}
