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

func (request demands) add(a *Allocator, size int) demands {
	for i := range request {
		if request[i].from == a {
			request[i].size = min(request[i].size+size, 2*MaxSize)
			return request
		}
	}
	return append(request, demand{a, size})
}

// of is the bytes asked of a.
func (request demands) of(a *Allocator) int {
	for _, d := range request {
		if d.from == a {
			return d.size
		}
	}
	return 0
}

// totals is the bytes that the request asks of a's budget, and of the device's memory.
func (request demands) totals(a *Allocator) (onBudget, onDevice int) {
	for _, d := range request {
		if d.from.cfg.Budget == a.cfg.Budget {
			onBudget += d.size
		}
		if d.from.drawsOnDevice() {
			onDevice += d.size
		}
	}
	return onBudget, onDevice
}

// devices lists those on which a free may make room for the request.
func (request demands) devices() (devices []*Device) {
	for _, d := range request {
		for _, a := range append(d.from.cfg.Budget.allocators(), d.from) {
			if !slices.Contains(devices, a.dev) {
				devices = append(devices, a.dev)
			}
		}
	}
	return devices
}

// refuseImpossible gives the error of a request that would not fit even if all else were freed.
func (request demands) refuseImpossible() error {
	least := make(demands, len(request))
	for i, d := range request {
		least[i] = demand{d.from, d.from.footprint(d.size)}
	}
	over := func(size, limit int) bool { return limit > 0 && size > limit }
	for i, d := range request {
		a := d.from
		onBudget, onDevice := least.totals(a)
		switch {
		case over(least[i].size, a.meter.Limit()), over(onBudget, a.cfg.Budget.Meter().Limit()):
			return a.outOfMemory(d.size, &pool.Shortage{})
		case a.drawsOnDevice() && onDevice > a.dev.info.Memory:
			return a.outOfMemory(d.size, &pool.Shortage{Refusal: driver.ErrOutOfMemory})
		}
	}
	return nil
}

// footprint is the least that size bytes reserve in an empty allocator.
func (a *Allocator) footprint(size int) int { return bytesize.RoundUp(size, max(a.cfg.PageSize, 1)) }
