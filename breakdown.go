package gpumem

import (
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/format/display"
)

// Breakdown says what each reserved byte is doing. Its sizes add up to the Reserved beside it. More may be added, so
// take the total from there.
type Breakdown struct {
	// InUse is the live buffers, as requested; a Resize that shrinks one lowers it only under WithMaxSize. Unlike
	// [Usage.InUse] it leaves out Graphs, and buffers that are asleep.
	InUse int
	// Pending has been freed, and no stream can have it until some queued work is known to have finished.
	Pending int
	// Graphs is kept until graphs close: their temporaries, and freed buffers that they use.
	Graphs int
	// Retired has been freed, but a client of package share that never released it may still touch it.
	Retired int
	// Rounding is what buffers take beyond their capacities.
	Rounding int
	// Free is ready for new buffers. It may be in small pieces, and while the stream that last used one is still busy
	// with it, only that stream can have it.
	Free int
	// RetiredReason says why, if anything is retired. It is for people to read, and its words may change.
	RetiredReason string

	_ struct{}
}

func breakdownOf(b core.Breakdown) Breakdown {
	return Breakdown{
		InUse: b.InUse, Pending: b.Pending, Graphs: b.Graphs, Retired: b.Retired, Rounding: b.Rounding, Free: b.Free,
		RetiredReason: b.RetiredReason(),
	}
}

func (b Breakdown) retiredText() string {
	return bytesize.Format(b.Retired) + " retired (" + b.RetiredReason + ")"
}

// Bound is what a request ran into when it did not fit. More may be added.
type Bound uint8

// The bounds. A request that is over both the limit and the budget has BoundLimit.
const (
	// BoundSource is where the memory comes from: the device, the system or a [Resource].
	BoundSource Bound = Bound(core.BoundSource)
	// BoundLimit is the allocator's own limit.
	BoundLimit Bound = Bound(core.BoundLimit)
	// BoundBudget is the limit of the allocator's [Budget].
	BoundBudget Bound = Bound(core.BoundBudget)
)

// String is "source", "limit" or "budget".
func (b Bound) String() string { return display.Enum("Bound", b, "source", "limit", "budget") }
