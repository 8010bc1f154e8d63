package nccl

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/gpumem/gpumem/internal/mem/timeline"
)

const watchEvery = 10 * time.Millisecond

// work is one call's part of a stream. Its fields do not change once it is queued.
type work struct {
	ctx  context.Context
	line *timeline.Timeline
	// These are zero while it is being queued. They are set under the communicator's mu.
	end    timeline.Mark
	queued time.Time
}

func (w *work) finished() bool { return w.end.Timeline != nil && w.end.Known() }

// begin notes work before NCCL sees it, so that no abort can release a stream that has not been marked.
func (c *Comm) begin(ctx context.Context, line *timeline.Timeline) (*work, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.err != nil {
		return nil, c.err
	}
	w := &work{ctx: ctx, line: line}
	c.pending = append(c.pending, w)
	return w, nil
}

// queued is handOver for a caller that does not hold c.mu.
func (c *Comm) queued(w *work) timeline.Mark {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.handOver(w)
}

// handOver gives the watcher work that is on its stream, and returns the mark of its end. The caller holds c.mu.
func (c *Comm) handOver(w *work) timeline.Mark {
	w.end, w.queued = w.line.Now(), time.Now()
	c.wakeWatcher()
	return w.end
}

func (c *Comm) wakeWatcher() {
	select {
	case c.wake <- struct{}{}:
	default:
	}
}

// unfinished asks the device, and forgets the work that has finished.
func (c *Comm) unfinished() []*work {
	c.mu.Lock()
	list := slices.DeleteFunc(slices.Clone(c.pending), func(w *work) bool { return w.queued.IsZero() })
	c.mu.Unlock()
	busy := map[*timeline.Timeline]bool{}
	list = slices.DeleteFunc(list, func(w *work) bool {
		busy[w.line] = busy[w.line] || !w.end.Poll()
		return !busy[w.line]
	})
	c.mu.Lock()
	defer c.mu.Unlock()
	c.pending = slices.DeleteFunc(c.pending, (*work).finished)
	return list
}

// drain waits for all queued work. The caller holds c.sem.
func (c *Comm) drain(ctx context.Context) error {
	return c.poll(ctx, func() (bool, error) {
		if len(c.unfinished()) == 0 {
			c.mu.Lock()
			defer c.mu.Unlock()
			return true, c.abandoned
		}
		_, err := c.lib.Busy(c.handle)
		return false, err
	})
}

// watch aborts work that will not finish. It sleeps while there is none.
func (c *Comm) watch() {
	defer c.dev.Driver().Latch().OnTrip(func(lost error) { _ = c.fail(lost) })()
	for {
		select {
		case <-c.wake:
		case <-c.ended:
			return
		}
		for busy := true; busy; {
			select {
			case <-time.After(watchEvery):
			case <-c.ended:
				return
			}
			var err error
			if busy, err = c.inspect(); err != nil {
				_ = c.fail(err)
			}
		}
	}
}

func (c *Comm) inspect() (busy bool, err error) {
	list := c.unfinished()
	for _, w := range list {
		switch {
		// It may have finished, and been cancelled, since the last look.
		case w.ctx.Err() != nil && !w.end.Poll():
			return true, fmt.Errorf("a context ended before its work had finished: %w", context.Cause(w.ctx))
		case time.Since(w.queued) > c.group.Timeout():
			return true, c.errTimeout()
		}
	}
	c.mu.Lock()
	foreign := c.allForeignLaunches()
	c.mu.Unlock()
	for _, launches := range foreign {
		if launches.stalledFor() > c.group.Timeout() {
			return true, c.errTimeout()
		}
	}
	if len(list)+len(foreign) == 0 {
		return false, nil
	}
	return true, c.transferError()
}

// transferError is what NCCL's own threads have found, such as a broken connection.
func (c *Comm) transferError() error {
	select {
	case c.sem <- struct{}{}:
		defer func() { <-c.sem }()
	default:
		return nil // Whoever holds the lock is polling too.
	}
	if c.handle == 0 {
		return nil
	}
	return c.dev.Driver().Do(func() error {
		_, err := c.lib.Busy(c.handle)
		return err
	})
}
