package core

import (
	"testing"

	"github.com/gpumem/gpumem/internal/diag/streamrace"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/testutil/must"
)

func TestAfterSeeFollowsEveryChange(t *testing.T) {
	d := openHost(t, 0)
	a, s := must.Get(d.NewAllocator(Config{Limit: 8 * page})), must.Get(d.NewStream(0))
	b := allocate(t, a, s, 1000)
	var unflushed, seen int
	var detach func()
	steps := []func(){
		func() {
			detach = must.Get(d.Observe(Observer{
				See:      func(Change) { unflushed, seen = unflushed+1, seen+1 },
				AfterSee: func() { unflushed = 0; a.Stats() }, // It would hang under a shard's lock.
			}))
		},
		func() { allocate(t, a, s, 1000) },
		func() { allocate(t, a, s, 2*page) },
		func() { b = must.Get(b.Resize(s, 5000)) },
		func() { must.Pass(t, b.Free()) },
		func() { _, _ = a.Alloc(s, 9*page) },
	}
	if d.drv.Supports(driver.FeatureVirtualMemory) == nil {
		steps = append(steps,
			func() { b = must.Get(Alloc(s, Need{From: a, Size: 1, MaxSize: page})) },
			func() { b = must.Get(b.Resize(s, page)) },
			func() { b = must.Get(b.Resize(s, 1)) },
			func() { must.Pass(t, b.Free()) })
	}
	for i, step := range steps {
		before := seen
		if step(); seen == before || unflushed != 0 {
			t.Errorf("step %d showed %d changes, and %d had no AfterSee", i, seen-before, unflushed)
		}
	}
	detach()
}

func TestRacesAreCheckedOnceAndFromTheStart(t *testing.T) {
	races := Observer{Race: func(streamrace.Race) {}}
	checked, started := openHost(t, 0), openHost(t, 0)
	must.Get(checked.Observe(races))
	must.Get(started.NewStream(0))
	for _, d := range []*Device{checked, started} {
		if _, err := d.Observe(races); err == nil {
			t.Error("a checker was attached that would miss work")
		}
	}
}
