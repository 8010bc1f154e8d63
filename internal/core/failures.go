package core

import (
	"slices"
	"time"

	"github.com/gpumem/gpumem/internal/diag/callsite"
)

// keptFailures is how many a device remembers.
const keptFailures = 10

// Failure is a request that was refused for lack of memory.
type Failure struct {
	*OutOfMemory
	Time  time.Time
	Stack []uintptr // for callsite.Frames
}

// remember runs on the goroutine that asked.
func (a *Allocator) remember(e *OutOfMemory) {
	a.lastFailure.Store(e)
	if a.role == roleInternal {
		return
	}
	f, d := Failure{e, time.Now(), callsite.Capture()}, a.dev
	d.mu.Lock()
	defer d.mu.Unlock()
	d.failures = slices.Insert(d.failures[:min(len(d.failures), keptFailures-1)], 0, f)
}

// Failures lists the last ones, newest first, also those of allocators that have closed.
func (d *Device) Failures() []Failure {
	d.mu.Lock()
	defer d.mu.Unlock()
	return slices.Clone(d.failures)
}
