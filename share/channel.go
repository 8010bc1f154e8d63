package share

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"sync"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/mem/timeline"
	"github.com/gpumem/gpumem/internal/sys/prune"
)

// Channel lets streams of the owner and of one client wait for each other. The nth Wait on one side passes at the nth
// Signal on the other, and the work after it sees the writes that were queued before that Signal.
//
// When a channel ends, because either side closes it or dies, streams that still wait are released, and every later
// Sync or Download on them reports why. So give each channel a stream of its own.
//
// A client makes one with [Client.OpenChannel], or open_channel in Python, and the owner gets it from [Server.Accept].
type Channel struct {
	dev      *core.Device
	name     string
	words    driver.Words
	layout   pageLayout
	lifeline *net.UnixConn
	done     chan struct{}

	// These keep signals, and waits, numbered in the order of their queueing. A holder can block in the driver on a
	// full queue until the channel ends, so end takes neither.
	signalling, waiting sync.Mutex
	lastSignaller       *timeline.Timeline // under signalling

	mu           sync.Mutex
	signals      int64
	waits        int64
	users        map[*timeline.Timeline]*streamUse
	passes       prune.Schedule
	err          error
	finalSignals int64 // the other side's signals when the channel ended
}

// streamUse is what one stream has queued on a channel.
type streamUse struct {
	lastWait int64
	passed   timeline.Mark
	queueing int
}

// Name is the label that the client gave.
func (c *Channel) Name() string {
	if c == nil {
		return ""
	}
	return c.name
}

// Path says in words how streams reach the channel's counters.
func (c *Channel) Path() string {
	switch {
	case c == nil || c.dev == nil:
		return ""
	case c.words.Refusal != nil:
		return "the CPU, in stream order"
	case c.dev.Info().CPUStreams:
		return "shared host memory"
	}
	return "stream memory operations"
}

// Reason says why the Path is not a faster one. It is empty if there is none.
func (c *Channel) Reason() string {
	if c == nil || c.words.Refusal == nil {
		return ""
	}
	return fmt.Sprintf("the GPU cannot reach shared host memory: %v", c.words.Refusal)
}

// Done is closed when the channel ends.
func (c *Channel) Done() <-chan struct{} {
	if c == nil || c.dev == nil {
		done := make(chan struct{})
		close(done)
		return done
	}
	return c.done
}

// Err is nil until the channel ends. Then it wraps [ErrPeerGone], [gpumem.ErrClosed] if this side ended it, or
// [gpumem.ErrDeviceLost].
func (c *Channel) Err() error {
	if c == nil || c.dev == nil {
		return errNoChannel
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.err
}

// Signal queues the next signal behind the work on s. A stream that has failed has nothing to vouch for, and is refused.
func (c *Channel) Signal(s *gpumem.Stream) error {
	return fail(c.signal((*core.Stream)(s)), "signal")
}

func (c *Channel) signal(s *core.Stream) error {
	line, err := c.timelineOf(s)
	if err != nil {
		return err
	}
	c.signalling.Lock()
	defer c.signalling.Unlock()
	c.mu.Lock()
	if err := cmp.Or(c.err, line.Fault()); err != nil {
		c.mu.Unlock()
		return err
	}
	c.signals++
	n, u := uint32(c.signals), c.begin(line)
	c.mu.Unlock()

	ops := []driver.WordOp{{Offset: c.layout.Signal, Value: n - 1, Wait: true}, {Offset: c.layout.Signal, Value: n}}
	if c.lastSignaller == nil || c.lastSignaller == line {
		ops = ops[1:] // Only a store from another stream could be overtaken.
	}
	err = c.queue(line, u, ops, func() { c.signals-- })
	if err == nil {
		c.lastSignaller = line
	}
	return err
}

// Wait holds later work on s back until the other side's next signal. It does not block the caller. Once the channel
// has ended it fails, unless that signal came first.
func (c *Channel) Wait(s *gpumem.Stream) error {
	return fail(c.wait((*core.Stream)(s)), "wait")
}

func (c *Channel) wait(s *core.Stream) error {
	line, err := c.timelineOf(s)
	if err != nil {
		return err
	}
	c.waiting.Lock()
	defer c.waiting.Unlock()
	c.mu.Lock()
	if c.err != nil {
		defer c.mu.Unlock()
		if c.waits >= c.finalSignals {
			return c.err
		}
		c.waits++
		return nil
	}
	c.waits++
	n, u := uint32(c.waits), c.begin(line)
	before := u.lastWait
	u.lastWait = c.waits
	c.mu.Unlock()
	return c.queue(line, u, []driver.WordOp{{Offset: c.layout.Wait, Value: n, Wait: true}}, func() {
		c.waits--
		u.lastWait = before
	})
}

func (c *Channel) timelineOf(s *core.Stream) (*timeline.Timeline, error) {
	if c == nil || c.dev == nil {
		return nil, errNoChannel
	}
	if err := s.Check(); err != nil {
		return nil, err
	}
	if s.Device() != c.dev {
		return nil, errors.New("the stream belongs to another device than the channel's")
	}
	return s.Timeline(), nil
}

// begin notes that a call is queueing on line; follow it with queue. The caller holds c.mu.
func (c *Channel) begin(line *timeline.Timeline) *streamUse {
	u := c.users[line]
	if u == nil {
		// A channel that outlives many streams must not collect them all.
		if c.passes.Due(len(c.users)) {
			c.users = prune.Map(&c.passes, c.users, func(_ *timeline.Timeline, old *streamUse) bool { return old.queueing == 0 && old.passed.Known() })
		}
		u = new(streamUse)
		c.users[line] = u
	}
	u.queueing++
	return u
}

// queue queues ops, and ends the call that begin noted. If the driver fails, it calls undo with c.mu held.
func (c *Channel) queue(line *timeline.Timeline, u *streamUse, ops []driver.WordOp, undo func()) error {
	err := line.QueueUncaptured(func(s driver.Stream) error { return c.dev.Driver().QueueWords(s, c.words, ops) })
	passed := line.Now()
	if err == nil {
		passed.Fence() // now, so that closing does not wait for later work too
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	u.queueing--
	if err != nil {
		undo()
	} else {
		u.passed = timeline.Mark{Timeline: line, Ticket: max(passed.Ticket, u.passed.Ticket)}
	}
	return err
}

// Close ends the channel for both sides. Signals that are still queued are lost, so Sync first.
func (c *Channel) Close() error {
	if c != nil && c.dev != nil {
		c.end(errChannelClosed)
	}
	return nil
}
