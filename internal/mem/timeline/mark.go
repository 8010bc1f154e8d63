package timeline

import (
	"context"
	"errors"
	"time"

	"github.com/gpumem/gpumem/internal/driver"
)

// Mark is a moment in a stream. The zero Mark is reached.
type Mark struct {
	Timeline *Timeline
	Ticket   uint64
}

// Known reports whether the mark is already known to be reached. It makes no driver call.
func (m Mark) Known() bool { return m.Ticket == 0 || m.Timeline.Done() >= m.Ticket }

// Fence records a fence for the mark now if that is cheap, so that later work does not delay it. Where it cannot,
// Poll and Await will.
func (m Mark) Fence() {
	if m.Known() {
		return
	}
	t := m.Timeline
	t.mu.Lock()
	covered, crowded := t.covered(m.Ticket), len(t.fences) >= maxFences/2
	t.mu.Unlock()
	if covered {
		return
	}
	if crowded {
		_ = t.poll() // If the failure lasts, a later Await reports it.
	}
	select {
	case t.fenceLock <- struct{}{}:
		_ = t.cover(m.Ticket, false) // Await tries again after a failure.
	default:
	}
}

// Poll reports whether the mark is reached, asking the driver if need be. It never waits; a failure reads as false.
func (m Mark) Poll() bool {
	if m.Known() {
		return true
	}
	// A fence on an idle stream takes a moment to be reached, and the stream itself can answer at once.
	if t := m.Timeline; !t.hasFence(m.Ticket) && t.pollIdle() {
		return m.Known()
	}
	m.Fence()
	return m.Timeline.poll() == nil && m.Known()
}

// Await blocks until the mark is reached.
func (m Mark) Await(ctx context.Context) error {
	for t := m.Timeline; !m.Known(); {
		if err := t.dev.Latch().Err(); err != nil {
			return err
		}
		err := m.cover(ctx, false)
		if errors.Is(err, errUnfenced) {
			err = t.events.awaitDrain(ctx)
		}
		if err != nil {
			return err
		}
		f := t.acquireFence(m.Ticket)
		if f == nil {
			continue
		}
		err = f.each(func(event driver.Event) error { return t.dev.Await(ctx, event) })
		if err == nil {
			t.advance(f.ticket)
		}
		t.releaseFence(f)
		if err != nil {
			return err
		}
	}
	return nil
}

func (m Mark) cover(ctx context.Context, force bool) error {
	t := m.Timeline
	if t.hasFence(m.Ticket) {
		return nil
	}
	select {
	case t.fenceLock <- struct{}{}:
		return t.cover(m.Ticket, force)
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Precede makes later work on next wait for the mark. It blocks the caller only for an engine's stream that takes no
// fences, and fails if next is capturing.
func (m Mark) Precede(next *Timeline) error {
	if m.Known() || m.Timeline == next {
		return nil
	}
	t := m.Timeline
	switch err := m.cover(context.Background(), true); {
	case errors.Is(err, errUnfenced):
		return m.Await(context.Background())
	case err != nil:
		return err
	}
	f := t.acquireFence(m.Ticket)
	if f == nil {
		return t.dev.Latch().Err()
	}
	defer t.releaseFence(f)
	if m.Known() {
		return nil
	}
	// If the fence has finished, remembering that lets later calls return at Known.
	done, err := f.done(t.dev)
	if done {
		t.advance(f.ticket)
	}
	if done || err != nil {
		return err
	}
	return next.QueueUncaptured(func(s driver.Stream) error {
		return f.each(func(event driver.Event) error { return t.dev.Wait(s, event) })
	})
}

// Follow is Precede for each of the marks.
func (t *Timeline) Follow(marks []Mark) error {
	for _, m := range marks {
		if err := m.Precede(t); err != nil {
			return err
		}
	}
	return nil
}

// AwaitAny blocks until one of the marks is reached or wake is closed. A mark on a capturing stream is looked at
// again until the capture ends.
func AwaitAny(ctx context.Context, marks []Mark, wake <-chan struct{}) error {
	waits, cancel := context.WithCancel(ctx)
	results := make(chan error, len(marks))
	for _, m := range marks {
		go func() { results <- m.AwaitPastCapture(waits) }()
	}
	var err error
	running := len(marks)
	select {
	case err = <-results:
		running--
	case <-wake:
	case <-ctx.Done():
		err = ctx.Err()
	}
	cancel()
	for range running {
		<-results //nolint:errcheck // They were cancelled.
	}
	return err
}

// AwaitPastCapture is Await, but outlasts a capture instead of failing.
func (m Mark) AwaitPastCapture(ctx context.Context) error {
	for {
		if err := m.Await(ctx); !errors.Is(err, ErrCapturing) {
			return err
		}
		select {
		case <-time.After(time.Millisecond):
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}
