package timeline

import (
	"context"
	"runtime"
	"time"

	"github.com/gpumem/gpumem/internal/driver"
)

// idleSpin is how long Sync asks the stream itself, before it pays for a fence and lets other goroutines run. Either
// costs microseconds, which would show in a short wait.
const idleSpin = 200 * time.Microsecond

// burster is a driver that polls a stream several times while binding its context only once.
type burster interface {
	IdleWithinBurst(s driver.Stream, once bool) (idle, capturing bool, err error)
}

// Sync waits for the work queued so far, then reports the stream's fault.
func (t *Timeline) Sync(ctx context.Context) error {
	now := t.Now()
	if t.engine == nil {
		if err := t.spinWhileBusy(); err != nil {
			return err
		}
	}
	if err := now.Await(ctx); err != nil {
		return err
	}
	return t.Fault()
}

func (t *Timeline) spinWhileBusy() error {
	s, err := t.Enter()
	if err != nil {
		return err
	}
	defer t.Exit()
	if t.frozen {
		return ErrCapturing
	}
	ticket := t.issued.Add(1)
	idle, err := t.askIdle(s, false)
	// Where goroutines do the work, a spin would only keep them from their processors.
	if _, bursts := t.dev.(burster); bursts && !idle && err == nil {
		crowded := int(t.events.spinners.Add(1)) > runtime.GOMAXPROCS(0)/2
		for start := time.Now(); !crowded && !idle && err == nil && time.Since(start) < idleSpin; {
			idle, err = t.askIdle(s, false)
		}
		t.events.spinners.Add(-1)
	}
	if idle {
		t.advance(ticket)
	}
	return err
}

func (t *Timeline) askIdle(s driver.Stream, once bool) (bool, error) {
	if dev, ok := t.dev.(burster); ok {
		idle, capturing, err := dev.IdleWithinBurst(s, once)
		if capturing {
			return false, ErrCapturing
		}
		return idle, err
	}
	if err := t.refuseForeignCapture(); err != nil {
		return false, err
	}
	return t.dev.StreamIdle(s)
}

// pollIdle reports whether the stream has no work, and so has reached every ticket taken before the call.
func (t *Timeline) pollIdle() bool {
	s, err := t.Enter()
	if err != nil {
		return false
	}
	defer t.Exit()
	if t.frozen {
		return false
	}
	if t.engine != nil {
		return t.pollEngineIdle()
	}
	ticket := t.issued.Add(1)
	idle, err := t.askIdle(s, true)
	if idle && err == nil {
		t.advance(ticket)
	}
	return idle && err == nil
}
