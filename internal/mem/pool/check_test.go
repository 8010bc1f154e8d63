package pool

import (
	"strings"
	"testing"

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
		"counts as backed where it has no page": func(s scene) func() { return swap(&s.rest.Backed, onePage) },
		"bytes backed":                          func(s scene) func() { return swap(&s.taken.Backed, 3*onePage) },
		"do not fill it":                        func(s scene) func() { return swap(&s.rest.Size, onePage) },
		"are counted":                           func(s scene) func() { return swap(&s.arena.pool.shared.pending.bytes, onePage) },
		"are charged": func(s scene) func() {
			s.cfg.Account.Refund(onePage)
			return func() { s.cfg.Account.Charge(onePage) }
		},
		"serves in two places": func(s scene) func() {
			pg := s.region.slots[0].page
			places := pg.places
			pg.places = nil
			return func() { pg.places = places }
		},
		"both pending and free": func(s scene) func() {
			s.shared.pending.push(s.arena.stream, pendingFree{piece: Piece{Arena: s.shared, Block: s.rest}})
			return func() { s.shared.pending = pendingFrees{} }
		},
	} {
		t.Run(want, func(t *testing.T) {
			f := newFixture(t, onePage, 0)
			a := f.arena()
			b := f.alloc(a, 2*onePage).Block
			defer plant(scene{f, a, f.shared.regionOf(b.Addr), b, b.Right()})()
			if err := f.fault(); err == nil || !strings.Contains(err.Error(), want) {
				t.Errorf("got %v", err)
			}
		})
	}
}
