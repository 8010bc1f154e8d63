package core

import (
	"errors"
	"time"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/mem/timeline"
)

// What package engine needs to serve a library that knows only addresses and stream handles.

// AdoptEngineStream is AdoptStream with the timeline of an engine's stream, which names the handle only where it is
// allowed to.
func (d *Device) AdoptEngineStream(handle uintptr) (*Stream, error) {
	if err := d.Enter(); err != nil {
		return nil, err
	}
	defer d.Exit()
	priority, err := d.drv.AdoptStream(driver.Stream(handle))
	if err != nil {
		return nil, err
	}
	return d.addStream(&Stream{handle: driver.Stream(handle), priority: priority, adopted: true, engines: true}), nil
}

// inEngineCapture asks the driver. Such a graph can wait for nothing outside it, so the engine orders its launches.
func (s *Stream) inEngineCapture() bool {
	return s.engines && errors.Is(s.timeline.RefuseCapture(), ErrCapturing)
}

// SetCaptureKey names the graphs of an engine that may share user buffers, for the captures on its stream. 0 is none.
func (s *Stream) SetCaptureKey(key uint64) { s.captureKey.Store(key) }

// StreamOf is an open stream that the program has made or adopted with this handle, or nil.
func (d *Device) StreamOf(handle uintptr) *Stream {
	d.mu.Lock()
	defer d.mu.Unlock()
	// One that is closing may have given up its handle already.
	if s := d.byHandle[driver.Stream(handle)]; s != nil && !s.Closed() {
		return s
	}
	return nil
}

// Fences is what the device's timelines share.
func (d *Device) Fences() *timeline.Events { return d.fences }

// Closed reports whether Close has succeeded.
func (s *Stream) Closed() bool { return s.closed.Load() }

// Outlived reports whether s has closed, and work that came later may still use its memory. That is also so if its
// handle lives on, since an engine has not been told of the Close.
func (s *Stream) Outlived() bool {
	if s.engines {
		return s.timeline.Outlived()
	}
	return s.adopted && !s.owned && s.Closed()
}

// Strategy is the one that the allocator was made with.
func (a *Allocator) Strategy() Strategy { return a.cfg.Strategy }

// BriefWait is MaxWait for work that may well be waiting for the caller.
func (a *Allocator) BriefWait() time.Duration { return min(a.cfg.MaxWait, defaultMaxWait) }

// Asleep reports whether the allocator is between Sleep and Wake.
func (a *Allocator) Asleep() bool { return a.asleep.Load() }

// NoteUse is Ptr for a caller that has the address already, and orders its streams by itself.
func (b Buffer) NoteUse(s *Stream) error {
	if err := b.checkStream(s); err != nil {
		return err
	}
	base, err := b.lock()
	if err != nil {
		return err
	}
	defer b.unlock()
	base.noteUse(s)
	base.widenReach(reachFree)
	return nil
}
