package gpumem

import (
	"fmt"
	"strings"

	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/format/display"
	"github.com/gpumem/gpumem/internal/mem/pool"
)

// Usage is an account of memory, in bytes and counts.
type Usage struct {
	// InUse is the sum of the live buffers' capacities, as requested and not rounded.
	InUse int
	// Reserved is what has been taken from the system. Breakdown divides it.
	Reserved     int
	PeakReserved int
	// Allocs and Frees count buffers.
	Allocs int64
	Frees  int64
	// Failures counts the allocations that the limit, the device or the resource refused.
	Failures int64
	// Waits counts the requests that had to wait for memory, or for their turn.
	Waits int64
	// PageMoves counts the times that an idle page was mapped at another address. A page that returns to an address
	// where it is still mapped does not count.
	PageMoves int64
	Breakdown Breakdown

	_ struct{}
}

func usageOf(u core.Usage) Usage {
	return Usage{
		InUse: u.InUse, Reserved: u.Reserved, PeakReserved: u.PeakReserved,
		Allocs: u.Allocs, Frees: u.Frees, Failures: u.Failures, Waits: u.Waits, PageMoves: u.PageMoves,
		Breakdown: breakdownOf(u.Breakdown),
	}
}

// String is one line. It names the retired bytes, if there are any.
func (u Usage) String() string {
	line := fmt.Sprintf("%s in use, %s reserved (peak %s), %d allocs, %d frees",
		bytesize.Format(u.InUse), bytesize.Format(u.Reserved), bytesize.Format(u.PeakReserved), u.Allocs, u.Frees)
	if u.Breakdown.Retired > 0 {
		line += ", " + u.Breakdown.retiredText()
	}
	return line
}

// AllocatorStats describes one allocator.
type AllocatorStats struct {
	Name     string
	Kind     Kind
	Strategy Strategy
	// Path says how the allocator gets its memory, and Reason why not in a better way, if there is one. Both are for
	// people to read, and their words may change.
	Path, Reason string
	// Limit is 0 if there is none.
	Limit int
	// BudgetLimit and BudgetReserved are those of its [Budget], or 0 if it has none.
	BudgetLimit, BudgetReserved int
	// LastFailure is the last request for which this allocator was short, or nil.
	LastFailure *OutOfMemoryError
	// Asleep is set between Sleep and Wake.
	Asleep bool
	// Unchanged is set while the promise of [Allocator.SetUnchanged] holds.
	Unchanged bool
	// SleepCopy is the pinned bytes that hold, or are kept to hold, the contents during a sleep.
	SleepCopy int
	Usage

	_ [0]func()
}

func allocatorStatsOf(s core.AllocatorStats) AllocatorStats {
	return AllocatorStats{
		Name: s.Name, Kind: Kind(s.Kind), Strategy: Strategy(s.Strategy), Path: s.Path, Reason: s.Reason, Limit: s.Limit,
		Usage: usageOf(s.Usage), Asleep: s.Asleep, Unchanged: s.Unchanged, SleepCopy: s.SleepCopy,
		BudgetLimit: s.Budget.Meter().Limit(), BudgetReserved: s.Budget.Meter().Used(), LastFailure: outOfMemoryOf(s.LastFailure),
	}
}

// String is one line.
func (s AllocatorStats) String() string {
	line := fmt.Sprintf("%q (%v, %v): %v", s.Name, s.Kind, s.Strategy, s.Usage)
	if s.Limit > 0 {
		line += ", limit " + bytesize.Format(s.Limit)
	}
	return line
}

// Stats reads the allocator's counters, without waiting for any stream.
func (a *Allocator) Stats() AllocatorStats { return allocatorStatsOf(a.core().Stats()) }

// Stats describes a device's memory.
type Stats struct {
	Device string
	// Kinds has the totals of each kind, over open and closed allocators.
	Kinds map[Kind]Usage
	// Allocators has the default pools, then the others that are open.
	Allocators []AllocatorStats
	// Staging is the pinned bytes that the device keeps for its own copies. Kinds leaves them out.
	Staging int

	_ struct{}
}

// Stats reads the device's counters, without waiting for any stream.
func (d *Device) Stats() Stats {
	from := d.core().Stats()
	stats := Stats{Device: d.String(), Kinds: map[Kind]Usage{}, Staging: from.Staging}
	for kind, usage := range from.Kinds {
		stats.Kinds[Kind(kind)] = usageOf(usage) //nolint:gosec // There are four.
	}
	for _, one := range from.Allocators {
		stats.Allocators = append(stats.Allocators, allocatorStatsOf(one))
	}
	return stats
}

// String is one line, with the bytes in use and reserved of each kind, and those retired if there are any.
func (s Stats) String() string {
	var parts []string
	for _, kind := range []Kind{GPU, Host, Pinned, Managed} {
		usage := s.Kinds[kind]
		part := fmt.Sprintf("%v %s / %s", kind, bytesize.Format(usage.InUse), bytesize.Format(usage.Reserved))
		if usage.Breakdown.Retired > 0 {
			part += " with " + usage.Breakdown.retiredText()
		}
		parts = append(parts, part)
	}
	return fmt.Sprintf("%s in use / reserved: %s", s.Device, strings.Join(parts, ", "))
}

// SegmentState is what a part of a pool is doing. More states may be added.
type SegmentState uint8

// The states of a segment.
const (
	// SegmentFree is reserved, and ready for a new buffer. While the stream that last used it is still busy with it,
	// only that stream can have it.
	SegmentFree SegmentState = SegmentState(pool.Free)
	// SegmentInUse is a live buffer.
	SegmentInUse SegmentState = SegmentState(pool.InUse)
	// SegmentPending has been freed, and no stream can have it until some queued work has finished.
	SegmentPending SegmentState = SegmentState(pool.Pending)
	// SegmentRetired has been freed, but another process may still touch it. See [Breakdown.Retired].
	SegmentRetired SegmentState = SegmentState(pool.Retired)
)

// String is "free", "in use", "pending" or "retired".
func (s SegmentState) String() string {
	return display.Enum("SegmentState", s, "free", "in use", "pending", "retired")
}

// Segment is a run of a pool's memory: one buffer, rounded up to 256 bytes, or the free space between buffers. A
// buffer made [WithMaxSize] is listed in whole pages.
type Segment struct {
	Ptr   uintptr
	Size  int
	State SegmentState
	// Base is the start of the chunk or address range that the segment lies in.
	Base uintptr
	// Stream is the handle of the stream whose cache the segment lies in, or 0 if it lies in none. A cache holds mostly
	// blocks of up to 1 MiB, so a larger buffer usually has 0, whichever stream allocated it.
	Stream uintptr

	_ struct{}
}

// Segments lists a [Pool]'s memory, by stream and then by address. Pages that have no address yet, as after
// [AllocatorConfig.Reserve], are not listed.
func (a *Allocator) Segments() ([]Segment, error) {
	found, err := a.core().Segments()
	if err != nil {
		return nil, a.fail("list the segments of", err)
	}
	segments := make([]Segment, len(found))
	for i, s := range found {
		segments[i] = Segment{Ptr: s.Addr, Size: s.Size, State: SegmentState(s.State), Base: s.Region}
		if s.Stream != nil {
			segments[i].Stream = s.Stream.Handle()
		}
	}
	return segments, nil
}
