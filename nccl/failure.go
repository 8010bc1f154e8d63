package nccl

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"runtime"
	"time"

	"github.com/gpumem/gpumem/internal/ranks/libnccl"
	"github.com/gpumem/gpumem/internal/sys/callargs"
)

// An abort that waits for a graph gives no sign of its progress, so callers wait for it only so long.
const (
	callPatience  = time.Second      // for it to stop the call in progress, which it does first
	closePatience = 10 * time.Second // for it to free everything, unless the group's timeout is less
)

// withLock calls fn with c.sem held, on one thread with the device current.
func (c *Comm) withLock(ctx context.Context, fn func() error) error {
	if err := cmp.Or(c.check(), callargs.CheckContext(ctx)); err != nil {
		return err
	}
	select {
	case c.sem <- struct{}{}:
	default:
		select {
		case c.sem <- struct{}{}:
		case <-c.ended:
			return c.check()
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
	defer func() { <-c.sem }()
	if err := c.check(); err != nil {
		return err
	}
	return c.dev.Driver().Do(fn)
}

// takeTurn is bounded by the group's timeout, since two graphs may take two communicators' turns in opposite orders.
func (c *Comm) takeTurn(ctx context.Context) error {
	select {
	case c.turn <- struct{}{}:
		return nil
	default:
	}
	select {
	case c.turn <- struct{}{}:
		return nil
	case <-c.ended:
		return c.check()
	case <-ctx.Done():
		return c.fail(context.Cause(ctx)) // The peers may have queued theirs.
	case <-time.After(c.group.Timeout()):
		return c.fail(fmt.Errorf("another goroutine is still queueing its work: %w", c.errTimeout()))
	}
}

func (c *Comm) endTurn() { <-c.turn }

// awaitCall waits for a non-blocking NCCL call, which returned started, to finish in the background. On any error it
// aborts the communicator, so either way NCCL is done with the call's arguments. The caller holds c.sem.
func (c *Comm) awaitCall(ctx context.Context, started error) error {
	err := started
	if err == nil {
		err = c.poll(ctx, func() (bool, error) {
			busy, err := c.lib.Busy(c.handle)
			return !busy, err
		})
	}
	if err != nil {
		err = c.fail(err)
		c.abort()
		c.awaitFreed(callPatience)
		// NCCL may be the first to meet a kernel's fault, which it calls an unhandled CUDA error.
		if lost := c.dev.Lost(); lost != nil && !errors.Is(err, lost) {
			err = fmt.Errorf("%w: %w", err, lost)
		}
	}
	return err
}

// poll calls done until it reports true, at first without sleeping, since NCCL queues a warm call in microseconds.
func (c *Comm) poll(ctx context.Context, done func() (bool, error)) error {
	const spin = time.Millisecond
	for start := time.Now(); ; {
		if ok, err := done(); ok || err != nil {
			return err
		}
		waited := time.Since(start)
		if waited < spin {
			continue
		}
		if waited > c.group.Timeout() {
			return c.errTimeout()
		}
		select {
		case <-time.After(min(waited/10, 10*time.Millisecond)):
		case <-c.ended:
			return c.check()
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

func (c *Comm) errTimeout() error {
	return fmt.Errorf("the group's timeout of %v has passed: %w", c.group.Timeout(), context.DeadlineExceeded)
}

// fail fails the group, and returns why the communicator has ended.
func (c *Comm) fail(cause error) error {
	if c.check() == nil {
		cause = c.group.Fail(fmt.Errorf("it aborted NCCL: %w", cause))
	}
	c.end(cmp.Or(c.check(), cause))
	return c.check()
}

// end refuses further work, marks the streams with unfinished work as failed, and then starts the abort that releases
// them. It does not wait for that: an abort can wait for streams that a later failure callback has to release.
func (c *Comm) end(cause error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.err != nil {
		return
	}
	c.err = cause
	for _, w := range c.pending {
		if !w.finished() {
			w.line.Fail(wrap("work was aborted", cause))
			c.abandoned = cause
		}
	}
	for _, launches := range c.allForeignLaunches() {
		launches.line.Fail(wrap("work was aborted", cause))
	}
	c.pending = nil
	close(c.ended)
	c.workers.Go(func() {
		c.sem <- struct{}{}
		defer func() { <-c.sem }()
		c.abort()
	})
}

// abort frees the NCCL communicator and the registered buffers. The caller holds c.sem, and has called end.
//
// NCCL ends the kernels at once, but then waits for the graphs that hold them, which only the user can close. So once
// there have been graphs, it does that in the background.
func (c *Comm) abort() {
	if c.aborted {
		return
	}
	handle, registrations := c.handle, c.registrations
	c.aborted, c.handle, c.registrations = true, 0, nil
	if handle != 0 {
		// An aborted kernel may pass on whatever it has, so the peers' streams must be marked first.
		c.group.AwaitFailurePropagation()
	}
	if handle != 0 && c.lib.Captured() {
		go c.free(handle, registrations)
	} else {
		c.free(handle, registrations)
	}
}

func (c *Comm) free(handle libnccl.Comm, registrations []*Registration) {
	defer close(c.freed)
	if handle != 0 {
		if err := c.doEvenIfLost(func() error { return c.lib.Abort(handle) }); err != nil {
			c.dev.Logger().Warn("NCCL could not abort", "error", err)
		}
	}
	for _, r := range registrations {
		r.release()
	}
}

// awaitFreed reports whether an abort has finished in time.
func (c *Comm) awaitFreed(patience time.Duration) bool {
	select {
	case <-c.freed:
		return true
	case <-time.After(patience):
		return false
	}
}

// doEvenIfLost is the driver's Do, but also calls fn on a lost device, where NCCL still has threads and sockets.
func (c *Comm) doEvenIfLost(fn func() error) error {
	called := false
	err := c.dev.Driver().Do(func() error {
		called = true
		return fn()
	})
	if called {
		return err
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	return errors.Join(err, fn())
}
