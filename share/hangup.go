package share

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/mem/timeline"
	"github.com/gpumem/gpumem/internal/sys/shm"
)

// hangUpTimeout is how long one side gives the other to mark its own waits as failed.
const hangUpTimeout = 2 * time.Second

func (c *Channel) counter(offset int) *shm.Counter {
	return shm.CounterAt(c.words.Host + uintptr(offset))
}

// end fails the streams whose signal has not come, and tells the other side. It leaves their waits in place: a released
// stream would run on to its next signal, which the other side would take for a valid result.
func (c *Channel) end(cause error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.err != nil {
		return
	}
	c.err = fmt.Errorf("channel %.200q: %w", c.name, cause)
	c.finalSignals = c.waits + int64(int32(c.counter(c.layout.Wait).Load()-uint32(c.waits)))
	for line, u := range c.users {
		if u.lastWait > max(c.finalSignals, 0) {
			line.Fail(fmt.Errorf("a signal that the stream waited for never came: %w", c.err))
		}
	}
	close(c.done)
	// These fail only on a lifeline that is dead, where watch returns anyway.
	_ = c.lifeline.CloseWrite()
	_ = c.lifeline.SetReadDeadline(time.Now().Add(hangUpTimeout))
}

// watch returns when the channel has ended and no stream uses its page any more.
func (c *Channel) watch() {
	latch := c.dev.Driver().Latch()
	defer latch.OnTrip(c.end)()             // The signals that the other side waits for will never come.
	_, _ = c.lifeline.Read(make([]byte, 1)) // Data, EOF and errors all end the channel.
	c.end(cmp.Or(latch.Err(), ErrPeerGone))
	c.lifeline.Close()

	var releaser sync.WaitGroup
	defer releaser.Wait()
	ctx, passed := context.WithCancel(context.Background())
	defer passed()
	releaser.Go(func() { c.keepReleasing(ctx) })
	for _, m := range c.lastMarks() {
		// Unmapping under a waiting stream would lose the device, so no failure short of that ends the wait.
		for err := m.AwaitPastCapture(ctx); err != nil && !errors.Is(err, driver.ErrDeviceLost); err = m.AwaitPastCapture(ctx) {
			time.Sleep(time.Millisecond)
		}
	}
}

// keepReleasing raises the counters again and again, because a store that either side has queued can lower them.
func (c *Channel) keepReleasing(ctx context.Context) {
	c.mu.Lock()
	waits, signals := uint32(c.waits), uint32(c.signals)
	c.mu.Unlock()
	for {
		c.counter(c.layout.Wait).Raise(waits)
		c.counter(c.layout.Signal).Raise(signals - 1) // which the last signal waits for
		select {
		case <-ctx.Done():
			return
		case <-time.After(time.Millisecond):
		}
	}
}

// lastMarks returns the end of each stream's work on the channel, once calls that are still queueing have returned.
func (c *Channel) lastMarks() (marks []timeline.Mark) {
	c.signalling.Lock()
	defer c.signalling.Unlock()
	c.waiting.Lock()
	defer c.waiting.Unlock()
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, u := range c.users {
		marks = append(marks, u.passed)
	}
	return marks
}
