package core

import (
	"errors"
	"testing"
	"time"

	"github.com/gpumem/gpumem/internal/mem/pool"
	"github.com/gpumem/gpumem/internal/mem/timeline"
	"github.com/gpumem/gpumem/internal/testutil/must"
)

// shortOf is an allocator with all of its limit of four pages in use, and a request for one more.
type shortOf struct {
	*testing.T
	retrier
	a       *Allocator
	s       *Stream
	buffers []Buffer
	short   pool.Shortage
}

func newShortOf(t *testing.T) *shortOf {
	d := openHost(t, 0)
	c := &shortOf{T: t, s: must.Get(d.NewStream(0)), short: pool.Shortage{Lack: page}}
	c.a = must.Get(d.NewAllocator(Config{Limit: 4 * page, Budget: new(Budget)}))
	for range 4 {
		c.buffers = append(c.buffers, allocate(t, c.a, c.s, page))
	}
	c.retrier = retrier{request: demands{{c.a, page}}, wake: make(chan struct{}, 1), deadline: time.Now().Add(time.Hour), tries: 1}
	return c
}

// freeUnderWork frees a buffer, and has the shortage say that its stream is still busy with it.
func (c *shortOf) freeUnderWork() {
	must.Pass(c, c.buffers[0].Free())
	c.short.Marks = []timeline.Mark{c.s.timeline.Now()}
}

func (c *shortOf) evictor(evict func() bool) {
	must.Pass(c, c.a.SetEvictor(func(int, int) bool { return evict() }))
}

func TestDecisionAfterAShortage(t *testing.T) {
	for _, test := range []struct {
		name    string
		arrange func(*shortOf)
		want    []step // of one shortage after another
	}{
		{"all is in use", func(*shortOf) {}, []step{giveUp}},
		{"the first try may have raced with a free", func(c *shortOf) { c.tries = 0 }, []step{tryAgain, giveUp}},
		{"something was freed during the try", func(c *shortOf) { c.wake <- struct{}{} }, []step{tryAgain, giveUp}},
		{"frees that never help", func(c *shortOf) { c.tries = maxTries; c.wake <- struct{}{} }, []step{giveUp}},
		{"blocking", func(c *shortOf) { c.blocking = true }, []step{awaitFree, awaitFree}},
		{"enough is pending", (*shortOf).freeUnderWork, []step{awaitWork}},
		{"too little is pending", func(c *shortOf) { c.freeUnderWork(); c.request[0].size = 2 * page }, []step{giveUp}},
		{"pending past the deadline", func(c *shortOf) { c.freeUnderWork(); c.deadline = time.Now() }, []step{giveUp}},
		{"blocking has no deadline", func(c *shortOf) { c.freeUnderWork(); c.deadline, c.blocking = time.Now(), true }, []step{awaitWork}},
		{"above the limit", func(c *shortOf) { c.blocking, c.request[0].size = true, 5*page }, []step{giveUp}},
		{"an evictor declines", func(c *shortOf) { c.evictor(func() bool { return false }) }, []step{giveUp}},
		{"pending memory comes before eviction", func(c *shortOf) {
			c.freeUnderWork()
			c.evictor(func() bool { c.Error("the evictor was called"); return true })
		}, []step{awaitWork}},
		{"an evictor that frees nothing", func(c *shortOf) {
			c.blocking = true
			c.evictor(func() bool { return true })
		}, []step{tryAgain, tryAgain, tryAgain, awaitFree}},
		{"another allocator of the budget has idle memory", func(c *shortOf) {
			budget := c.a.cfg.Budget
			other := must.Get(c.a.dev.NewAllocator(Config{Budget: budget}))
			must.Pass(c, errors.Join(allocate(c.T, other, c.s, page).Free(), c.a.SetLimit(0), budget.SetLimit(5*page)))
		}, []step{tryAgain}},
		{"it fails with nothing in its way", func(c *shortOf) {
			for _, b := range c.buffers {
				must.Pass(c, b.Free())
			}
			c.blocking, c.emptySince = true, time.Now().Add(-2*emptyPatience)
		}, []step{giveUp}},
		{"the device is lost", func(c *shortOf) { c.blocking, _ = true, c.a.dev.latch.Trip(errors.New("planted")) }, []step{giveUp}},
	} {
		t.Run(test.name, func(t *testing.T) {
			c := newShortOf(t)
			test.arrange(c)
			for i, want := range test.want {
				if got := c.decide(c.a, &c.short); got != want {
					t.Fatalf("decision %d is %d, want %d", i, got, want)
				}
			}
		})
	}
}
