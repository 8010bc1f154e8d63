package core

import (
	"slices"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/mem/pool"
)

// demand is all that one request asks of one allocator, which the caller has entered.
type demand struct {
	from *Allocator
	size int
}

// demands is a whole request. Its allocators are of one device.
type demands []demand

func (cs demands) add(a *Allocator, size int) demands {
	for i := range cs {
		if cs[i].from == a {
			cs[i].size = min(cs[i].size+size, 2*MaxSize)
			return cs
		}
	}
	return append(cs, demand{a, size})
}

// of is the bytes asked of a.
func (cs demands) of(a *Allocator) int {
	for _, c := range cs {
		if c.from == a {
			return c.size
		}
	}
	return 0
}

// totals is the bytes that the request asks of a's budget, and of the device's memory.
func (cs demands) totals(a *Allocator) (onBudget, onDevice int) {
	for _, c := range cs {
		if c.from.cfg.Budget == a.cfg.Budget {
			onBudget += c.size
		}
		if c.from.drawsOnDevice() {
			onDevice += c.size
		}
	}
	return onBudget, onDevice
}

// devices lists those on which a free may make room for the request.
func (cs demands) devices() (devices []*Device) {
	for _, c := range cs {
		for _, a := range append(c.from.cfg.Budget.allocators(), c.from) {
			if !slices.Contains(devices, a.dev) {
				devices = append(devices, a.dev)
			}
		}
	}
	return devices
}

// refuseImpossible gives the error of a request that would not fit even if all else were freed.
func (cs demands) refuseImpossible() error {
	least := make(demands, len(cs))
	for i, c := range cs {
		least[i] = demand{c.from, c.from.footprint(c.size)}
	}
	over := func(size, limit int) bool { return limit > 0 && size > limit }
	for i, c := range cs {
		a := c.from
		onBudget, onDevice := least.totals(a)
		switch {
		case over(least[i].size, a.meter.Limit()), over(onBudget, a.cfg.Budget.Meter().Limit()):
			return a.outOfMemory(c.size, &pool.Shortage{})
		case a.drawsOnDevice() && onDevice > a.dev.info.Memory:
			return a.outOfMemory(c.size, &pool.Shortage{Refusal: driver.ErrOutOfMemory})
		}
	}
	return nil
}

// footprint is the least that size bytes reserve in an empty allocator.
func (a *Allocator) footprint(size int) int { return bytesize.RoundUp(size, max(a.cfg.PageSize, 1)) }
