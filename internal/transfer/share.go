package transfer

import (
	"context"
	"sync"
	"sync/atomic"
)

// shared is one transfer whose pieces several goroutines take in turn.
type shared struct {
	size, piece int
	move        func(ctx context.Context, start, end int) error
	next        atomic.Int64
	fail        context.CancelCauseFunc
	failed      atomic.Bool
	// Helpers hold it for reading. The caller takes it for good, and so need not wait for one that has yet to wake.
	working sync.RWMutex
}

// share calls move for each piece of size bytes, and returns the first error once no call is running.
func (e *Engine) share(ctx context.Context, size int, move func(ctx context.Context, start, end int) error) error {
	piece, workers := e.cfg.split(size)
	jobCtx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	job := &shared{size: size, piece: piece, move: move, fail: cancel}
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

func (j *shared) help(ctx context.Context) {
	if j.working.TryRLock() {
		defer j.working.RUnlock()
		j.work(ctx)
	}
}

func (j *shared) work(ctx context.Context) {
	for {
		start := int(j.next.Add(int64(j.piece))) - j.piece
		if start >= j.size {
			return
		}
		err := ctx.Err()
		if err == nil {
			err = j.move(ctx, start, min(start+j.piece, j.size))
		}
		if err != nil {
			j.failed.Store(true)
			j.fail(err)
			return
		}
	}
}

// firstError is what ended job, a child of ctx. The end of ctx reads as ctx.Err(), whatever cause it was given.
func firstError(ctx, job context.Context) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	return context.Cause(job)
}
