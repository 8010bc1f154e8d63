package core

import (
	"slices"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/mem/hostmem"
	"github.com/gpumem/gpumem/internal/mem/pool"
)

// SetEvictor has evict called when nothing else makes room for a request. It returns whether to try again.
func (a *Allocator) SetEvictor(evict func(requested, lack int) bool) error {
	if err := a.enter(); err != nil {
		return err
	}
	defer a.exit()
	if evict == nil {
		a.evict.Store(nil)
	} else {
		a.evict.Store(&evict)
	}
	return nil
}

// toEvict is the least that must be freed for size bytes. A shortage counts the whole pages or chunks that the allocator
// could not add, but a freed buffer's place can be taken as it is.
func (a *Allocator) toEvict(size int, short *pool.Shortage) int {
	lack := short.Lack
	if short.Refusal != nil && a.cfg.PageSize == 0 { // It asked for all in one piece, of which the device may have most.
		if free := a.deviceFree(); free > 0 && free < lack {
			lack -= free
		}
	}
	if short.WholePages {
		return lack
	}
	return max(min(lack, size+max(-a.account.Room(), 0)), 1)
}

func (a *Allocator) drawsOnDevice() bool { return a.cfg.Kind == driver.GPU && a.cfg.Resource == nil }

// exceedsHostMemory reports whether the driver has refused more host memory than there is.
func (a *Allocator) exceedsHostMemory(size int, short *pool.Shortage) bool {
	if short.Refusal == nil || a.cfg.Kind == driver.GPU || a.cfg.Resource != nil {
		return false
	}
	total := hostmem.Total()
	return total > 0 && size > total
}

// atOwnLimit reports whether size bytes would be refused even with no budget.
func (a *Allocator) atOwnLimit(size int, short *pool.Shortage) bool {
	limit, room := a.meter.Limit(), max(a.account.Room(), 0)
	if limit == 0 {
		return false
	}
	wanted := short.Lack + room - room%max(a.cfg.PageSize, 1)
	return a.awakeInUse()+a.footprint(size) > limit || short.Refusal == nil && wanted > a.meter.Room()
}

// couldFit reports whether a's part of a request would fit if all that has been freed, here and in other allocators,
// were usable.
func (a *Allocator) couldFit(request demands, short *pool.Shortage) bool {
	if limit := a.meter.Limit(); limit > 0 && a.awakeInUse()+request.of(a) > limit {
		return false
	}
	total, onDevice := request.totals(a)
	if limit := a.cfg.Budget.Meter().Limit(); limit > 0 {
		for _, member := range a.cfg.Budget.allocators() {
			total += member.awakeInUse()
		}
		if total > limit {
			return false
		}
	}
	if short.Refusal == nil || !a.drawsOnDevice() {
		return true
	}
	// The idle bytes are read first, so that a release in between counts twice rather than not at all.
	idle := a.dev.idleBytes()
	free := a.deviceFree()
	return free < 0 || onDevice <= idle+free
}

// idleBytes is the device memory that allocators have reserved and that no buffer uses.
func (d *Device) idleBytes() (idle int) {
	for _, a := range d.liveAllocators() {
		if a.drawsOnDevice() {
			idle += max(a.meter.Used()-a.awakeInUse(), 0)
		}
	}
	return idle
}

// progress changes when a buffer is freed or an allocator gives memory back.
func progress(devices []*Device) (sum int64) {
	for _, d := range devices {
		for _, a := range d.liveAllocators() {
			usage := a.usage()
			sum += usage.Frees - int64(usage.Reserved) - int64(usage.InUse)
		}
	}
	return sum
}

// deviceFree is -1 where the device's free memory is unknown or beside the point.
func (a *Allocator) deviceFree() int {
	if !a.drawsOnDevice() {
		return -1
	}
	free, err := a.dev.drv.Available()
	if err != nil {
		return -1
	}
	return free
}

// reclaim trims the allocators that a competes with, and reports whether any gave memory back. Memory that they
// can give back only later goes into the shortage's forecast.
func (a *Allocator) reclaim(request demands, short *pool.Shortage) bool {
	// Those that the request draws on come last, or they would only pass the same memory back and forth.
	competitors := slices.SortedStableFunc(slices.Values(a.competitors(short)), func(x, y *Allocator) int { return request.of(x) - request.of(y) })
	lack := short.Lack
	for _, competitor := range competitors {
		if lack <= 0 {
			break
		}
		if competitor == a || !competitor.gate.enter() {
			continue
		}
		before := competitor.meter.Used()
		forecast, _ := competitor.strategy.trim(lack) // If another allocator cannot trim, this request just finds no room there.
		short.Merge(forecast)
		lack -= max(before-competitor.meter.Used(), 0)
		competitor.exit()
	}
	return lack < short.Lack
}

// competitorIsClosing reports whether memory that reclaim cannot reach is on its way back.
func (a *Allocator) competitorIsClosing(short *pool.Shortage) bool {
	return slices.ContainsFunc(a.competitors(short), func(other *Allocator) bool { return other.Closed() && other.meter.Used() > 0 })
}

func (a *Allocator) competitors(short *pool.Shortage) []*Allocator {
	if short.Refusal != nil {
		return slices.DeleteFunc(a.dev.liveAllocators(), func(other *Allocator) bool { return other.cfg.Kind != a.cfg.Kind })
	}
	if budget := a.cfg.Budget; budget != nil && budget.meter.Room() < a.meter.Room() {
		return budget.allocators()
	}
	return nil
}

func (a *Allocator) outOfMemory(size int, short *pool.Shortage) error {
	if err := a.dev.latch.Err(); err != nil {
		return err
	}
	usage, budget := a.usage(), a.cfg.Budget.Meter()
	e := &OutOfMemory{
		Allocator: a.cfg.Name, never: a.adviseIfImpossible(size, short),
		Requested: size, InUse: usage.InUse, Reserved: usage.Reserved, Limit: a.meter.Limit(), Pending: short.Pending,
		DeviceFree: a.deviceFree(), Refusal: short.Refusal, PageSize: a.cfg.PageSize,
		BudgetLimit: budget.Limit(), BudgetReserved: budget.Used(), holders: a.holders(a.competitors(short)),
		Bound: a.boundOf(size, short), Breakdown: a.breakdown(usage.Reserved), serial: a.serial, asleep: a.asleep.Load(),
	}
	if e.Bound == BoundBudget && a.cfg.Budget.Shared() {
		e.holders += "; " + a.cfg.Budget.Holders()
	}
	return e
}

func (a *Allocator) boundOf(size int, short *pool.Shortage) Bound {
	switch {
	case short.Refusal != nil:
		return BoundSource
	case a.cfg.Budget.Meter().Limit() == 0 || a.atOwnLimit(size, short):
		return BoundLimit
	}
	return BoundBudget
}

// adviseIfImpossible says what would let size bytes in, if freeing would not.
func (a *Allocator) adviseIfImpossible(size int, short *pool.Shortage) string {
	least := a.footprint(size)
	switch limit, budget := a.meter.Limit(), a.cfg.Budget.Meter().Limit(); {
	case a.drawsOnDevice() && least > a.dev.info.Memory:
		return "the device has " + bytesize.Format(a.dev.info.Memory) + " in all; ask for less"
	case a.exceedsHostMemory(size, short):
		return "the machine has " + bytesize.Format(hostmem.Total()) + " in all; ask for less"
	case limit > 0 && least > limit:
		return "raise the limit to at least " + bytesize.Format(least)
	case budget > 0 && least > budget:
		return "raise the budget to at least " + bytesize.Format(least)
	}
	return ""
}

// CheckFit gives the out-of-memory error at once if buffers of size bytes in all cannot fit beside those in use. It
// takes nothing, so passing is no promise.
func (a *Allocator) CheckFit(size int) (err error) {
	if err := a.enter(); err != nil {
		return err
	}
	defer a.exit()
	defer func() { a.noteOutcome(size, err) }()
	if err := (demands{{a, size}}).refuseImpossible(); err != nil {
		return err
	}
	// The system may promise more than it has, and end the process when it is written. Managed memory has the GPU's too.
	if refused := (&pool.Shortage{Refusal: driver.ErrOutOfMemory}); a.cfg.Kind != driver.Managed && a.exceedsHostMemory(size, refused) {
		return a.outOfMemory(size, refused)
	}
	if a.evict.Load() != nil {
		return nil // It may make room.
	}
	for _, short := range []*pool.Shortage{{}, {Refusal: driver.ErrOutOfMemory}} {
		if !a.couldFit(demands{{a, size}}, short) {
			return a.outOfMemory(size, short)
		}
	}
	return nil
}
