// Package trace reads, writes and replays allocation logs.
//
// [Read] and [ReadFile] load the CSV of RMM's logging adaptor, a PyTorch memory snapshot or a minimalloc CSV. [Replay]
// runs one through an allocator to show how much memory it takes, how fast it goes, and whether every block keeps its
// contents, and [Fit] finds the smallest limit under which it finishes.
//
// To record a program that uses gpumem, set GPUMEM_TRACE to a path, or see package observe.
package trace

import (
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/gpumem/gpumem/internal/diag/tracelog"
)

// Trace is a sequence of allocations and frees.
//
// It may start and end in the middle of a run, so a free of a pointer that it has not mentioned before is legal, as is
// a block that it never frees. Allocating a live pointer, freeing a block twice, and freeing it with another size than
// its own (or zero) are errors.
type Trace struct {
	Events []Event // nil if the trace was read with [WithPacking]
	// Format is that of the file that the trace was read from: "rmm", "pytorch" or "minimalloc". More may be added.
	Format string
	// Notes are sentences for people about what the reader added or left out.
	Notes []string

	packed *packedEvents // stands for Events while that is nil
	plan   *plan         // of packed, which cannot change

	_ struct{}
}

func (t *Trace) notef(format string, args ...any) {
	t.Notes = append(t.Notes, fmt.Sprintf(format, args...))
}

// Event is one row of a log.
type Event struct {
	_ struct{} // first, where it adds no padding

	Action  Action
	Pointer uint64        // tells blocks apart; 0 is nil
	Size    int           // in bytes, as requested
	Stream  uint64        // tells streams apart
	Thread  uint64        // 0 where the log gives none that can be read
	Time    time.Duration // since midnight; 0 where the log gives none that can be read
	Line    int           // in the file that the event was read from, or 0
	Stack   *Stack        // where an allocation was asked for; nil if the file does not say
}

// Action is what an [Event] did. More may be added.
type Action uint8

// The actions.
const (
	Allocate Action = iota + 1
	Free
	AllocateFailure // a request that the recorded program was refused
)

// String returns the action as a log spells it.
func (a Action) String() string {
	switch a {
	case Allocate:
		return tracelog.Allocate
	case Free:
		return tracelog.Free
	case AllocateFailure:
		return tracelog.AllocateFailure
	}
	return fmt.Sprintf("Action(%d)", uint8(a))
}

// Write writes t as an RMM log, which has no stacks. It writes nothing if t breaks the rules of a [Trace].
func Write(w io.Writer, t *Trace) error {
	if w == nil {
		return errors.New("trace: write: the writer is nil")
	}
	if _, err := newPlan(t); err != nil {
		return fmt.Errorf("trace: write: %w", err)
	}
	log := tracelog.NewWriter(w)
	for i := range t.Len() {
		e := t.row(i)
		row := tracelog.Row{Thread: e.Thread, Time: e.Time, Action: e.Action.String(), Pointer: e.Pointer, Size: e.Size, Stream: e.Stream}
		if log.Write(row) != nil {
			break // Flush returns the error
		}
	}
	if err := log.Flush(); err != nil {
		return fmt.Errorf("trace: write: %w", err)
	}
	return nil
}

// ParseError is a fault in a log, and the line that it is on.
type ParseError struct {
	Line int // counted from 1
	Err  error

	_ struct{}
}

// Error gives the line and the fault.
func (e *ParseError) Error() string {
	if e == nil {
		return "malformed log"
	}
	return fmt.Sprintf("line %d: %v", e.Line, e.Err)
}

// Unwrap returns Err.
func (e *ParseError) Unwrap() error {
	if e == nil {
		return nil
	}
	return e.Err
}

// place says where the event at index is, for a message.
func (t *Trace) place(index int) string {
	if line := t.Event(index).Line; line > 0 {
		return fmt.Sprintf("line %d", line)
	}
	return fmt.Sprintf("Events[%d]", index)
}
