package gpumem

import (
	"fmt"

	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/format/bytesize"
)

// Budget is a limit on the bytes that several allocators reserve between them, on one device or more. One that runs
// short takes back the others' idle memory. See [AllocatorConfig.Budget]. The zero Budget has no limit.
type Budget core.Budget

func (b *Budget) core() *core.Budget { return (*core.Budget)(b) }

// NewBudget makes a budget of limit bytes; 0 is no limit.
func NewBudget(limit int) (*Budget, error) {
	b := new(Budget)
	if err := b.core().SetLimit(limit); err != nil {
		return nil, fail("new budget", err)
	}
	return b, nil
}

// Limit is 0 if there is none. Under a budget that processes share, it is at most what the others' guarantees leave.
func (b *Budget) Limit() int { return b.core().Meter().Limit() }

// Reserved is the bytes that the budget's allocators have reserved.
func (b *Budget) Reserved() int { return b.core().Meter().Used() }

// PeakReserved is the most that Reserved has been.
func (b *Budget) PeakReserved() int { return b.core().Meter().Peak() }

// String is one line.
func (b *Budget) String() string {
	line := fmt.Sprintf("%s reserved (peak %s)", bytesize.Format(b.Reserved()), bytesize.Format(b.PeakReserved()))
	if limit := b.Limit(); limit > 0 {
		line += ", limit " + bytesize.Format(limit)
	}
	return line
}

// SetLimit changes the limit. See [Allocator.SetLimit].
func (b *Budget) SetLimit(limit int) error {
	return fail("set a budget's limit", b.core().SetLimit(limit))
}

// SetLimit changes [AllocatorConfig.Limit]. Raising it lets waiters through. Lowering it takes nothing from live
// buffers: the allocator stops growing, and gives back the excess as it falls idle.
func (a *Allocator) SetLimit(limit int) error {
	return a.fail("set the limit of", a.core().SetLimit(limit))
}

// Shortfall is a request that does not fit.
type Shortfall struct {
	Requested int
	// Lack is about the least that must be freed for it. If the freed bytes turn out to be in the wrong places, the evictor
	// is called again.
	Lack int

	_ [0]func()
}

// SetEvictor has evict called when a request fits neither in the allocator's idle memory nor in that of the others
// that share its device or budget. It may free buffers or put allocators to sleep, and returns whether to try again;
// it is then called again if need be. Otherwise Alloc fails, and AllocWait waits.
//
// evict runs on the requesting goroutine, and on several at once. It must not wait for memory itself, or close this
// allocator. Nil removes it.
func (a *Allocator) SetEvictor(evict func(Shortfall) (retry bool)) error {
	var adapted func(requested, lack int) bool
	if evict != nil {
		adapted = func(requested, lack int) bool { return evict(Shortfall{Requested: requested, Lack: lack}) }
	}
	return a.fail("set the evictor of", a.core().SetEvictor(adapted))
}
