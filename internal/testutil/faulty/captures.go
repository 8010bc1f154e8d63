package faulty

import (
	"maps"

	"github.com/gpumem/gpumem/internal/driver"
)

// captures holds the streams and events of the captures under way, each with its capture's origin.
type captures struct {
	streams map[driver.Stream]driver.Stream
	events  map[driver.Event]driver.Stream
}

func (d *Device) noteBegin(origin driver.Stream) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.captures.streams[origin] = origin
}

func (d *Device) noteEnd(origin driver.Stream) {
	d.mu.Lock()
	defer d.mu.Unlock()
	maps.DeleteFunc(d.captures.streams, func(_, o driver.Stream) bool { return o == origin })
	maps.DeleteFunc(d.captures.events, func(_ driver.Event, o driver.Stream) bool { return o == origin })
}

func (d *Device) noteRecord(e driver.Event, s driver.Stream) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if origin, capturing := d.captures.streams[s]; capturing {
		d.captures.events[e] = origin
	} else {
		delete(d.captures.events, e)
	}
}

func (d *Device) noteWait(s driver.Stream, e driver.Event) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if origin, captured := d.captures.events[e]; captured {
		d.captures.streams[s] = origin
	}
}

// forgetCapturing is for a stream whose handle may be reused.
func (d *Device) forgetCapturing(s driver.Stream) {
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.capturing, s)
	delete(d.captures.streams, s)
}

// forgetCaptured is for an event whose handle may be reused.
func (d *Device) forgetCaptured(e driver.Event) {
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.captures.events, e)
}
