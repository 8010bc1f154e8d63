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

// hangUpPatience is how long one side gives the other to mark its own waits as failed.
const hangUpPatience = 2 * time.Second

func (c *Channel) counter(offset int) *shm.Counter {
	return shm.CounterAt(c.words.Host + uintptr(offset))
}

// end fails the streams whose signal has not come, and tells the other side. It releases nothing: a released stream
// runs on to its next signal, which the other side must not take for a result.
func (c *Channel) end(cause error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.err != nil {
		return
	}
	c.err = fmt.Errorf("channel %.200q: %w", c.name, cause)
	c.granted = c.waits + int64(int32(c.counter(c.layout.Wait).Load()-uint32(c.waits)))
	for line, u := range c.users {
		if u.lastWait > max(c.granted, 0) {
			line.Fail(fmt.Errorf("a signal that the stream waited for never came: %w", c.err))
		}
	}
	close(c.done)
	// These fail only on a lifeline that is dead, where watch returns anyway.
	_ = c.lifeline.CloseWrite()
	_ = c.lifeline.SetReadDeadline(time.Now().Add(hangUpPatience))
}

// watch returns when the channel has ended and no stream uses its page any more.
func (c *Channel) watch() {
	latch := c.dev.Driver().Latch()
	defer latch.OnTrip(c.end)()             // The signals that the other side waits for will never come.
	_, _ = c.lifeline.Read(make([]byte, 1)) // Whatever comes is the end.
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

// lastMarks waits for the calls that are still queueing.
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
