package models

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sort"
	"strings"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/control"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/format/display"
)

// pollInterval is how often a waiter looks for room. Other processes free the device's memory with no notice.
const pollInterval = 25 * time.Millisecond

// waiter is a load that needs room. It is under Catalog.placing.
type waiter struct {
	model   string
	size    int
	arrival time.Time
	mem     *memory
	err     error
	// admitted means that it has room within the limit, and goes on to ask the keeper of the shared budget.
	admitted bool
}

func (w *waiter) served() bool { return w.mem != nil || w.err != nil || w.admitted }

// checkCanEverFit needs m's turn.
func (c *Catalog) checkCanEverFit(m *model, size int) error {
	limit := c.budget.Limit()
	bound := "the limit is " + bytesize.Format(limit) + "; raise the limit"
	if limit != c.cfg.Limit {
		bound = c.describeBudget(limit) + "; raise the budget"
	}
	switch {
	case limit == 0:
	case size > limit:
		return fmt.Errorf("%w: it needs %s, and %s", gpumem.ErrOutOfMemory, bytesize.Format(size), bound)
	case m.current != nil && size+m.current.size > limit:
		return fmt.Errorf("%w: it needs %s beside the %s of the generation that it replaces, and %s, or remove the model and add it again",
			gpumem.ErrOutOfMemory, bytesize.Format(size), bytesize.Format(m.current.size), bound)
	}
	return nil
}

// reserve gets the memory for a generation of m. It waits for room until MaxWait after the request's arrival.
func (c *Catalog) reserve(ctx context.Context, m *model, size int, arrival time.Time) (*memory, error) {
	c.placing.Lock()
	defer c.placing.Unlock()
	if !c.cfg.onDemand() {
		return c.newMemory(m.name, size)
	}
	w := &waiter{model: m.name, size: size, arrival: arrival}
	c.queue = slices.Insert(c.queue, sort.Search(len(c.queue), func(i int) bool { return c.queue[i].arrival.After(arrival) }), w)
	defer func() { c.queue = slices.DeleteFunc(c.queue, func(other *waiter) bool { return other == w }) }()
	for round := 0; !w.served(); round++ {
		if err := ctx.Err(); err != nil {
			return nil, err
		}
		if c.serveQueue(); w.served() {
			break
		}
		if time.Since(arrival) >= c.cfg.MaxWait {
			return nil, c.noRoom(size)
		}
		if round == 0 {
			c.setActivity(m, control.Waiting, size)
			c.cfg.Log.Info("waiting for room", "model", m.name, "size", bytesize.Format(size))
		}
		c.placing.Unlock()
		time.Sleep(pollInterval)
		c.placing.Lock()
	}
	if w.admitted {
		return c.reserveShared(ctx, m, w)
	}
	return w.mem, w.err
}

// serveQueue gives room, in order of arrival, to each waiter that fits. One that does not holds up no other, and has
// nothing unloaded for it in vain. It needs c.placing.
func (c *Catalog) serveQueue() {
	for _, w := range c.queue {
		if w.served() {
			continue
		}
		var room int
		if room, w.err = c.room(); w.err != nil || w.size > room+c.idleBytes() {
			continue
		}
		c.Unload(w.size - room)
		if w.admitted = c.member != nil; w.admitted {
			continue
		}
		for {
			mem, err := c.newMemory(w.model, w.size)
			if !errors.Is(err, gpumem.ErrOutOfMemory) {
				w.mem, w.err = mem, err
				break
			}
			if c.Unload(1) == 0 { // The device may need more than it says is lacking.
				break
			}
		}
	}
}

// room is the bytes that both the budget and the device have free. It needs c.placing.
func (c *Catalog) room() (int, error) {
	if c.member != nil {
		return c.roomToAskFor(), nil
	}
	room, err := c.dev.Available()
	if limit := c.budget.Limit(); limit > 0 {
		room = min(room, limit-c.budget.Reserved())
	}
	return room, err
}

// idle needs Catalog.mu.
func (m *model) idle() bool { return m.current != nil && m.clients == 0 && len(m.turn) == 0 }

func (c *Catalog) idleBytes() (bytes int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, m := range c.models {
		if m.idle() {
			bytes += m.current.size
		}
	}
	return bytes
}

// Unload unloads models that have no client, least recently used first, until it has freed at least that many bytes or
// there are no more. It waits for no client and no load. A model that was unloaded loads again at its next client.
func (c *Catalog) Unload(bytes int) (freed int) { return c.unload(bytes, "unloading to make room") }

func (c *Catalog) unload(bytes int, event string) (freed int) {
	for freed < bytes {
		m, mem := c.takeLeastRecentlyUsed()
		if m == nil {
			break
		}
		c.cfg.Log.Info(event, "model", m.name)
		freed += c.withdraw(mem)
		<-m.turn
	}
	return freed
}

// takeLeastRecentlyUsed takes an idle model's turn, and the model out of service. It returns nil if none is idle.
func (c *Catalog) takeLeastRecentlyUsed() (*model, *memory) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for {
		var oldest *model
		for _, m := range c.models {
			if m.idle() && (oldest == nil || m.lastUsed < oldest.lastUsed) {
				oldest = m
			}
		}
		if oldest == nil {
			return nil, nil
		}
		select {
		case oldest.turn <- struct{}{}:
			return oldest, oldest.takeOutOfService()
		default: // A reload has just begun.
		}
	}
}

func (c *Catalog) noRoom(size int) error {
	status := c.Status()
	var facts []string
	if status.LimitBytes > 0 {
		facts = append(facts, "the limit is "+bytesize.Format(status.LimitBytes))
	}
	if free, err := c.dev.Available(); err == nil && free < size {
		facts = append(facts, fmt.Sprintf("the device has %s free", bytesize.Format(free)))
	}
	const most = 10
	holders := slices.DeleteFunc(status.Models, func(m control.ModelStatus) bool { return m.ReservedBytes == 0 })
	slices.SortStableFunc(holders, func(a, b control.ModelStatus) int { return b.ReservedBytes - a.ReservedBytes })
	for _, m := range holders[:min(len(holders), most)] {
		who := "with " + display.Count(m.Clients, "client")
		if m.State == control.Removed {
			who = "for clients from before its removal"
		}
		facts = append(facts, fmt.Sprintf("%q holds %s %s", m.Name, bytesize.Format(m.ReservedBytes), who))
	}
	advice := "end some clients, or raise --limit or --max-wait"
	if c.member != nil {
		facts = append(facts, (*core.Budget)(c.budget).Holders())
		advice = "end some clients or members, or raise --budget, --limit or --max-wait"
	}
	return fmt.Errorf("%w: it needs %s, and no room came within %v: %s; %s",
		gpumem.ErrOutOfMemory, bytesize.Format(size), c.cfg.MaxWait, strings.Join(facts, ", "), advice)
}
