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

const (
	// pollInterval is how often room is looked for. Other processes free the device's memory with no notice.
	pollInterval = 25 * time.Millisecond
	// leastWait is for an admitted load however short MaxWait is, since even free memory takes a word from a keeper.
	leastWait = 2 * time.Second
)

// waiter is a load that needs room. It is under Catalog.placing.
type waiter struct {
	size    int
	arrival time.Time
	// admitted means that room is set aside for it, as far as the catalog can tell. It has yet to allocate that.
	admitted bool
	proceed  chan struct{} // closed when it is admitted
}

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
func (c *Catalog) reserve(ctx context.Context, m *model, size int, arrival time.Time) (mem *memory, err error) {
	if !c.cfg.onDemand() {
		mem, err = c.newMemory(ctx, m.name, size)
		c.track(mem)
		return mem, err
	}
	w := &waiter{size: size, arrival: arrival, proceed: make(chan struct{})}
	defer func() { c.dequeue(w, mem) }()
	admitted := c.enqueue(w)
	c.setActivity(m, control.Waiting, size)
	if !admitted {
		c.cfg.Log.Info("waiting for room", "model", m.name, "size", bytesize.Format(size))
		c.lookForRoom()
		select {
		case <-w.proceed:
		case <-time.After(c.cfg.MaxWait - time.Since(arrival)):
			return nil, c.noRoom(size)
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
	// A keeper may have to put other members to sleep, or wait for their turns to end.
	bounded, cancel := context.WithTimeout(ctx, max(c.cfg.MaxWait-time.Since(arrival), leastWait))
	defer cancel()
	if mem, err = c.newMemory(bounded, m.name, size); errors.Is(err, context.DeadlineExceeded) && ctx.Err() == nil {
		err = c.noRoom(size)
	}
	return mem, err
}

func (c *Catalog) enqueue(w *waiter) (admitted bool) {
	c.placing.Lock()
	defer c.placing.Unlock()
	c.queue = slices.Insert(c.queue, sort.Search(len(c.queue), func(i int) bool { return c.queue[i].arrival.After(w.arrival) }), w)
	c.admit()
	return w.admitted
}

// dequeue counts the waiter's memory, if it has got any, in place of the room that was set aside.
func (c *Catalog) dequeue(w *waiter, mem *memory) {
	c.placing.Lock()
	defer c.placing.Unlock()
	c.queue = slices.DeleteFunc(c.queue, func(other *waiter) bool { return other == w })
	c.track(mem)
}

// lookForRoom does not wait.
func (c *Catalog) lookForRoom() {
	select {
	case c.roomNews <- struct{}{}:
	default:
	}
}

// admitAsRoomComes looks for all the waiters at once, until the catalog stops.
func (c *Catalog) admitAsRoomComes() {
	var poll <-chan time.Time
	for {
		select {
		case <-c.roomNews:
		case <-poll:
		case <-c.life.Done():
			return
		}
		c.placing.Lock()
		if c.admit(); len(c.queue) > 0 {
			poll = time.After(pollInterval)
		}
		c.placing.Unlock()
	}
}

// admit gives room, in order of arrival, to each waiter that fits. One that does not holds up no other, and has
// nothing unloaded for it in vain. It needs c.placing.
func (c *Catalog) admit() {
	if len(c.queue) == 0 {
		return
	}
	room, idle := c.room(), c.idleBytes()
	for _, w := range c.queue {
		if w.admitted || w.size > room+idle {
			continue
		}
		if w.size > room {
			c.unloadFor(w.size - room)
			room, idle = c.room(), c.idleBytes()
		}
		if w.size <= room { // An idle model may have got a client meanwhile, or still be mapped by a lost one.
			w.admitted, room = true, room-w.size
			close(w.proceed)
		}
	}
}

// room is what the models and the admitted waiters leave of the limit. Whether other members of a budget have that is
// for the keeper to say; with no keeper, the device must have it free. It needs c.placing.
func (c *Catalog) room() int {
	room := c.budget.Limit()
	c.mu.Lock()
	for mem := range c.memories {
		room -= mem.size
	}
	c.mu.Unlock()
	if c.member == nil {
		if free, err := c.dev.Available(); err == nil { // The load reports a broken device.
			room = min(room, free)
		}
	}
	for _, w := range c.queue {
		if w.admitted {
			room -= w.size
		}
	}
	return room
}

// unloadForDevice makes room for size bytes that the budget has and the device has refused, and reports whether it has
// freed any. The device may need more than it says is lacking.
func (c *Catalog) unloadForDevice(size int) bool {
	free, err := c.dev.Available()
	if err != nil || (*core.Budget)(c.budget).Meter().Room() < size || free+c.idleBytes() < size {
		return false
	}
	return c.unloadFor(max(size-free, 1)) > 0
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

// unloadFor unloads models that have no client, least recently used first, until it has freed at least that many bytes or
// there are no more. It waits for no client and no load. A model that was unloaded loads again at its next client.
func (c *Catalog) unloadFor(bytes int) (freed int) { return c.unload(bytes, "unloading to make room") }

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
