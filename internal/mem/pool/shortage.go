package pool

import (
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/mem/timeline"
)

// Forecast is the memory that will come free with nobody doing more than wait.
type Forecast struct {
	// Pending is freed bytes that queued work may still touch.
	Pending int
	// Marks has, for each stream in the way, the first moment that frees some of them.
	Marks []timeline.Mark
	// Busy says that other goroutines are taking or giving back memory. Config.Freed tells when one has finished.
	Busy bool
}

// WorthWaiting reports whether waiting can change anything.
func (o *Forecast) WorthWaiting() bool { return o.Busy || len(o.Marks) > 0 }

// Merge adds another forecast.
func (o *Forecast) Merge(other Forecast) {
	o.Pending += other.Pending
	o.Busy = o.Busy || other.Busy
	for _, m := range other.Marks {
		o.await(m)
	}
}

func (o *Forecast) await(m timeline.Mark) {
	for i := range o.Marks {
		if o.Marks[i].Timeline == m.Timeline {
			o.Marks[i].Ticket = min(o.Marks[i].Ticket, m.Ticket)
			return
		}
	}
	o.Marks = append(o.Marks, m)
}

// Shortage is an allocation that does not fit now.
type Shortage struct {
	Forecast
	// Lack is how many more bytes would have to be reserved than could be.
	Lack int
	// Refusal is the device's or the source's error. It is nil when a limit was in the way.
	Refusal error
}

func (s *Shortage) Error() string { return driver.ErrOutOfMemory.Error() }

func (s *Shortage) Unwrap() error { return driver.ErrOutOfMemory }
