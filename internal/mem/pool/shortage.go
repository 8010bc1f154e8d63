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

	index map[*timeline.Timeline]int // into Marks, unless the caller has changed those
}

// WorthWaiting reports whether waiting can change anything.
func (f *Forecast) WorthWaiting() bool { return f.Busy || len(f.Marks) > 0 }

// Merge adds another forecast.
func (f *Forecast) Merge(other Forecast) {
	f.Pending += other.Pending
	f.Busy = f.Busy || other.Busy
	for _, m := range other.Marks {
		f.await(m)
	}
}

func (f *Forecast) await(m timeline.Mark) {
	if at, seen := f.index[m.Timeline]; seen && at < len(f.Marks) && f.Marks[at].Timeline == m.Timeline {
		f.Marks[at].Ticket = min(f.Marks[at].Ticket, m.Ticket)
		return
	}
	if f.index == nil {
		f.index = map[*timeline.Timeline]int{}
	}
	f.index[m.Timeline], f.Marks = len(f.Marks), append(f.Marks, m)
}

// Shortage is an allocation that does not fit now.
type Shortage struct {
	Forecast
	// Lack is how many more bytes would have to be reserved than could be.
	Lack int
	// WholePages says that no free block will do, however large.
	WholePages bool
	// Refusal is the device's or the source's error. It is nil when a limit was in the way.
	Refusal error
}

func (s *Shortage) Error() string { return driver.ErrOutOfMemory.Error() }

func (s *Shortage) Unwrap() error { return driver.ErrOutOfMemory }
