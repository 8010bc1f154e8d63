package core

import (
	"errors"
	"fmt"
	"strings"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/format/display"
)

// Bound is what a request ran into. The root package documents the values.
type Bound uint8

// The bounds.
const (
	BoundSource Bound = iota
	BoundLimit
	BoundBudget

	BoundCount
)

// OutOfMemory is the state of an allocator when a request failed. The root package documents the fields.
type OutOfMemory struct {
	Allocator                                              string
	Requested, InUse, Reserved, Limit, Pending, DeviceFree int
	BudgetLimit, BudgetReserved                            int
	Bound                                                  Bound
	Breakdown                                              Breakdown

	// Refusal is the device's or the resource's own error, or nil when the limit was in the way.
	Refusal error
	// PageSize is set for a paged pool.
	PageSize int

	serial int // the allocator's
	asleep bool
	// never is the advice for a request that would not fit even if all else were freed.
	never   string
	holders string
}

// Unwrap lets a Resource's author find their own error, which wraps ErrOutOfMemory too.
func (e *OutOfMemory) Unwrap() error {
	if errors.Is(e.Refusal, driver.ErrOutOfMemory) {
		return e.Refusal
	}
	return driver.ErrOutOfMemory
}

// As lets errors.As find the root package's form of the error.
func (e *OutOfMemory) As(target any) bool { return OutOfMemoryAs != nil && OutOfMemoryAs(e, target) }

// OutOfMemoryAs is set by the root package, whose types this one cannot import.
var OutOfMemoryAs func(e *OutOfMemory, target any) bool

func (e *OutOfMemory) Error() string {
	var text strings.Builder
	fmt.Fprintf(&text, "out of memory: %s, and %s", e.describeTaken(), e.describeFree())
	if e.BudgetLimit > 0 {
		fmt.Fprintf(&text, "; %s of its %s budget is reserved", bytesize.Format(e.BudgetReserved), bytesize.Format(e.BudgetLimit))
	}
	if e.DeviceFree >= 0 {
		fmt.Fprintf(&text, "; the device has %s free", bytesize.Format(e.DeviceFree))
	}
	if e.Refusal != nil && e.Refusal != driver.ErrOutOfMemory { //nolint:errorlint // The bare error adds nothing.
		fmt.Fprintf(&text, " (%v)", e.Refusal)
	}
	return text.String() + "; " + e.advice() + e.holders
}

func (e *OutOfMemory) describeTaken() string {
	b := e.Breakdown
	text := fmt.Sprintf("%s is in use by %s", bytesize.Format(b.InUse), display.Count(b.buffers, "buffer"))
	if e.asleep {
		text = fmt.Sprintf("%s is asleep in %s", bytesize.Format(e.InUse), display.Count(b.buffers, "buffer"))
	}
	add := func(size int, state string) {
		if size > 0 {
			text += ", " + bytesize.Format(size) + " is " + state
		}
	}
	add(b.Pending, "pending until queued work has finished")
	add(b.Graphs, "kept by graphs")
	add(b.Retired, "retired ("+b.RetiredReason()+")")
	add(b.Rounding, "lost to rounding")
	return text
}

// describeFree also says why free bytes that look like enough are not.
func (e *OutOfMemory) describeFree() string {
	free := e.Breakdown.Free
	text := bytesize.Format(free) + " more is reserved and free"
	if e.Limit > 0 {
		free = max(free+e.Limit-e.Reserved, 0)
		text = fmt.Sprintf("%s of the %s limit is free", bytesize.Format(free), bytesize.Format(e.Limit))
	}
	if e.Bound != BoundLimit {
		free = e.Breakdown.Free // The rest of the limit is out of reach.
	}
	switch busy := min(e.Pending-e.Breakdown.Pending, e.Breakdown.Free); {
	case busy > 0:
		return text + fmt.Sprintf(" (%s of it only once queued work has finished)", bytesize.Format(busy))
	case free < e.Requested || e.never != "":
		return text
	case e.PageSize > 0:
		return text + fmt.Sprintf(" (but not in enough whole pages of %s)", bytesize.Format(e.PageSize))
	}
	return text + " (but not in one piece that is large enough)"
}

func (e *OutOfMemory) advice() string {
	switch {
	case e.never != "":
		return "it can never fit: " + e.never
	case e.Pending > 0:
		return "let the streams catch up, free some" + e.remedy()
	case e.Breakdown.Graphs >= e.Requested:
		return "close a graph, free some" + e.remedy()
	}
	return "free some" + e.remedy()
}

func (e *OutOfMemory) remedy() string {
	switch {
	case e.Bound == BoundSource:
		return " or ask for less"
	case e.Bound == BoundBudget:
		return " or raise the budget"
	case e.BudgetLimit > 0 && e.BudgetLimit-e.BudgetReserved <= e.Limit-e.Reserved:
		return " or raise the limit and the budget"
	}
	return " or raise the limit"
}
