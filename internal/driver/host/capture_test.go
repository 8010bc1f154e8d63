package host

import (
	"errors"
	"testing"
	"time"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/testutil/must"
)

// forked is a capture on origin that has drawn side in by the event.
type forked struct {
	*Device
	origin, side, outsider driver.Stream
	event                  driver.Event
}

func fork(t *testing.T) forked {
	t.Helper()
	d := must.Get(Open(Config{}))
	t.Cleanup(func() { _ = d.Close() }) // which frees what the test holds
	f := forked{d, must.Get(d.NewStream(0)), must.Get(d.NewStream(0)), must.Get(d.NewStream(0)), must.Get(d.NewEvent(true))}
	must.Do(errors.Join(d.BeginCapture(f.origin), d.Record(f.event, f.origin), d.Wait(f.side, f.event)))
	return f
}

func TestBranchesRunAtOnce(t *testing.T) {
	f, meeting := fork(t), make(chan struct{})
	meet := &driver.Launch{Twin: func(*driver.Args) {
		select {
		case meeting <- struct{}{}:
		case <-meeting:
		case <-time.After(10 * time.Second):
			t.Error("one branch waited for the other")
		}
	}}
	must.Do(errors.Join(f.Launch(f.side, meet), f.Launch(f.origin, meet), f.Record(f.event, f.side), f.Wait(f.origin, f.event)))
	g := must.Get(f.EndCapture(f.origin))
	must.Do(errors.Join(f.LaunchGraph(g, f.side), f.Record(f.event, f.side), f.Await(t.Context(), f.event)))
}

func TestIdleBranchNeedsNoJoin(t *testing.T) {
	f := fork(t)
	must.Get(f.EndCapture(f.origin))
	if _, err := f.EventDone(f.event); err == nil || f.Wait(f.side, f.event) == nil {
		t.Error("a captured event served after its capture")
	}
}

func TestMistakesSpoilACapture(t *testing.T) {
	for name, mistake := range map[string]func(forked) error{
		"Await":               func(f forked) error { return f.Await(t.Context(), f.event) },
		"Elapsed":             func(f forked) error { _, err := f.Elapsed(f.event, f.event); return err },
		"ending on a branch":  func(f forked) error { _, err := f.EndCapture(f.side); return err },
		"the default stream":  func(f forked) error { return f.Wait(legacyStream, f.event) },
		"an unrecorded event": func(f forked) error { return f.Wait(f.side, must.Get(f.NewEvent(false))) },
		"another capture": func(f forked) error {
			must.Do(f.BeginCapture(f.outsider))
			return f.Wait(f.outsider, f.event)
		},
	} {
		f := fork(t)
		if mistake(f) == nil {
			t.Errorf("%s was allowed", name)
		}
		if _, err := f.EndCapture(f.origin); err == nil || must.Get(f.Capturing(f.side)) {
			t.Errorf("after %s the capture gave a graph, or did not end: %v", name, err)
		}
	}
}
