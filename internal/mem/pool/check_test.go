package pool

import (
	"strings"
	"testing"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/mem/tlsf"
)

func TestChecksFindPlantedFaults(t *testing.T) {
	// The heap has a taken block of two pages, and then free addresses with no pages.
	type scene struct {
		*fixture
		arena       *Arena
		region      *region
		taken, rest *tlsf.Block
	}
	swap := func(field *int, value int) func() {
		old := *field
		*field = value
		return func() { *field = old }
	}
	for want, plant := range map[string]func(scene) (mend func()){
		"counts as backed where it has no page": func(s scene) func() { return swap(&s.rest.Backed, page) },
		"bytes backed":                          func(s scene) func() { return swap(&s.taken.Backed, 3*page) },
		"do not fill it":                        func(s scene) func() { return swap(&s.taken.Size, page) },
		"are counted":                           func(s scene) func() { return swap(&s.arena.pendingBytes, page) },
		"are charged": func(s scene) func() {
			s.cfg.Account.Refund(page)
			return func() { s.cfg.Account.Charge(page) }
		},
		"is in two places": func(s scene) func() {
			s.pages().spare = []driver.Page{s.region.slots[0].page}
			return func() { s.pages().spare = nil }
		},
		"both pending and free": func(s scene) func() {
			s.arena.enqueue(Piece{s.arena, s.rest, large}, s.arena.stream.Now(), nil)
			return func() { s.arena.pending = nil }
		},
	} {
		t.Run(want, func(t *testing.T) {
			f := newFixture(t, page, 0)
			a := f.arena()
			b := f.alloc(a, 2*page).Block
			defer plant(scene{f, a, a.heaps[large].regionOf(b), b, b.Right()})()
			if err := f.fault(); err == nil || !strings.Contains(err.Error(), want) {
				t.Errorf("got %v", err)
			}
		})
	}
}
