package ops

import (
	"testing"

	"github.com/gpumem/gpumem/internal/driver/backends"
	"github.com/gpumem/gpumem/internal/mem/timeline"
	"github.com/gpumem/gpumem/internal/testutil/must"
)

func TestAModuleForgetsOnlyStreamsThatHaveEnded(t *testing.T) {
	d := must.Get(Open("host", backends.Config{}))
	defer func() { must.Pass(t, d.Close()) }()
	m := &Module{streams: map[*timeline.Timeline]bool{}}
	var open []*timeline.Timeline
	for i := range 1000 {
		s := must.Get(d.NewStream(0))
		if m.NoteLaunch(s); i%10 == 0 {
			open = append(open, s.Timeline())
			continue
		}
		must.Pass(t, s.Close())
		must.Pass(t, s.Timeline().Now().Await(t.Context()))
	}
	for _, line := range open {
		if !m.streams[line] || len(m.streams) > len(open)*5/4+1 {
			t.Fatalf("of %d open streams the module has %d; it has this one: %v", len(open), len(m.streams), m.streams[line])
		}
	}
}
