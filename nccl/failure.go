package nccl

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"runtime"
	"time"

	"github.com/gpumem/gpumem/internal/sys/callargs"
)

// inTurn calls fn as the only user of the handle, on one thread with the device current.
func (c *Comm) inTurn(ctx context.Context, fn func() error) error {
	if err := cmp.Or(c.check(), callargs.CheckContext(ctx)); err != nil {
		return err
	}
	select {
	case c.turn <- struct{}{}:
	default:
		select {
		case c.turn <- struct{}{}:
		case <-c.ended:
			return c.check()
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
	defer func() { <-c.turn }()
	if err := c.check(); err != nil {
		return err
	}
	return c.dev.Driver().Do(fn)
}

// settle waits for the call that returned started to finish in the background. If it cannot, the communicator is
// aborted, so either way NCCL is done with the call's arguments. It needs the turn.
func (c *Comm) settle(ctx context.Context, started error) error {
	err := started
	if err == nil {
		err = c.until(ctx, func() (bool, error) {
			busy, err := c.lib.Busy(c.handle)
			return !busy, err
		})
	}
	if err != nil {
		err = c.fail(err)
		c.abort()
		// NCCL may be the first to meet a kernel's fault, which it calls an unhandled CUDA error.
		if lost := c.dev.Lost(); lost != nil && !errors.Is(err, lost) {
			err = fmt.Errorf("%w: %w", err, lost)
		}
	}
	return err
}

// until polls, at first without sleeping, since NCCL's thread queues a warm call in microseconds.
func (c *Comm) until(ctx context.Context, done func() (bool, error)) error {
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

// end refuses further work, marks the streams whose work is in doubt, and only then lets an abort release them.
// It does not wait: an abort can wait for streams that a later callback of the group's has to release.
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
	c.pending = nil
	close(c.ended)
	c.workers.Go(func() {
		c.turn <- struct{}{}
		defer func() { <-c.turn }()
		c.abort()
		close(c.freed)
	})
}

// abort needs the turn, and follows end.
func (c *Comm) abort() {
	if handle := c.handle; handle != 0 {
		c.handle = 0
		// An aborted kernel may pass on whatever it has, so the peers' streams must be marked first.
		c.group.LetWordSpread()
		if err := c.evenIfLost(func() error { return c.lib.Abort(handle) }); err != nil {
			c.dev.Logger().Warn("NCCL could not abort", "error", err)
		}
	}
	for _, r := range c.registrations {
		r.release()
	}
	c.registrations = nil
}

// evenIfLost is the driver's Do, but also calls fn on a lost device, where NCCL still has threads and sockets.
func (c *Comm) evenIfLost(fn func() error) error {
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
