package core

import (
	"errors"
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/gpumem/gpumem/internal/mem/quota"
	"github.com/gpumem/gpumem/internal/sys/lockrank"
)

// Budget is a limit that allocators share, on one device or several. The zero value has no limit.
type Budget struct {
	meter quota.Meter
	queue waitQueue

	sharing atomic.Pointer[sharing] // nil unless another process keeps the budget
	catchUp func()                  // see SetEngineBudget; may be nil

	mu      lockrank.Mutex[lockrank.Budget]
	members []*Allocator
}

// Meter counts the members' reserved bytes. It is never nil.
func (b *Budget) Meter() *quota.Meter {
	if b == nil {
		return new(quota.Meter)
	}
	return &b.meter
}

// SetLimit takes effect at once for new memory; the members give back any excess as it falls idle.
func (b *Budget) SetLimit(limit int) error {
	if b == nil {
		return errors.New("the budget is nil; get one from NewBudget")
	}
	return setLimit(&b.meter, limit, b.allocators)
}

// SetLimit is Budget.SetLimit for the allocator's own.
func (a *Allocator) SetLimit(limit int) error {
	if err := a.enter(); err != nil {
		return err
	}
	defer a.exit()
	return setLimit(&a.meter, limit, func() []*Allocator { return []*Allocator{a} })
}

func setLimit(meter *quota.Meter, limit int, members func() []*Allocator) error {
	if limit < 0 {
		return fmt.Errorf("the limit %d is negative", limit)
	}
	meter.SetLimit(limit)
	for _, a := range members() {
		a.dev.freed.Notify()
		a.trimToLimit()
	}
	return nil
}

// trimToLimit trims until the limits hold again: now as far as it can, and then in the background as buffers are freed.
func (a *Allocator) trimToLimit() {
	if a.account.Room() >= 0 || !a.gate.enter() {
		return
	}
	_, _ = a.strategy.trim(-a.account.Room()) // The goroutine below tries again after a failure.
	if a.trimming.Swap(true) {
		a.exit()
		return
	}
	go func() {
		defer a.exit()
		wake := make(chan struct{}, 1)
		defer a.dev.freed.Watch(wake)()
		for round := 0; a.account.Room() < 0 && a.ctx.Err() == nil && a.dev.latch.Err() == nil; round++ {
			forecast, _ := a.strategy.trim(-a.account.Room()) // A failed trim is tried again in the next round.
			if a.account.Room() < 0 {
				_ = awaitChange(a.ctx, round, forecast.Marks, wake) // The loop's condition covers its errors.
			}
		}
		a.trimming.Store(false)
		a.dev.freed.Notify()
		if a.dev.latch.Err() == nil {
			a.trimToLimit() // The limit may have been lowered again just now.
		}
	}()
}

func (b *Budget) join(a *Allocator) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.members = append(b.members, a)
}

func (b *Budget) leave(a *Allocator) {
	b.mu.Lock()
	b.members = slices.DeleteFunc(slices.Clone(b.members), func(member *Allocator) bool { return member == a })
	b.mu.Unlock()
	b.Notify()
}

// Notify wakes the members' waiters after memory has gone back other than through a free.
func (b *Budget) Notify() {
	if b.Shared() {
		b.sharing.Load().dev.freed.Notify() // A turn may be waiting with no allocator.
		return
	}
	for _, a := range b.allocators() {
		a.dev.freed.Notify()
	}
}

// Budget is nil if a has none.
func (a *Allocator) Budget() *Budget { return a.cfg.Budget }

// Allocators lists the members, which must not be changed.
func (b *Budget) Allocators() []*Allocator { return b.allocators() }

func (b *Budget) allocators() []*Allocator {
	if b == nil {
		return nil
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	return slices.Clip(b.members)
}
