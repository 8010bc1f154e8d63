package streamrace

import (
	"slices"
	"testing"
)

// rig is two streams of one checker, and one allocation.
type rig struct {
	*testing.T
	a, b   *Stream
	memory *Memory
	races  []Race
}

func newRig(t *testing.T) *rig {
	t.Helper()
	r := &rig{T: t, memory: &Memory{Allocated: callers()}}
	c := New(func(race Race) { r.races = append(r.races, race) })
	r.a, r.b = c.Stream(3, false), c.Stream(4, false)
	return r
}

func (r *rig) read(start, end int) Access  { return Access{r.memory, []Span{{start, end}}, false} }
func (r *rig) write(start, end int) Access { return Access{r.memory, []Span{{start, end}}, true} }

// want takes the races since its last call, each as "earlier/later".
func (r *rig) want(pairs ...string) {
	r.Helper()
	var got []string
	for _, race := range r.races {
		got = append(got, race.Earlier.Operation+"/"+race.Later.Operation)
	}
	if r.races = nil; !slices.Equal(got, pairs) {
		r.Errorf("races: got %q, want %q", got, pairs)
	}
}

func TestRaceNeedsASharedByteAndAWrite(t *testing.T) {
	r := newRig(t)
	r.a.Touch("first", r.read(0, 8), r.write(8, 16))
	r.b.Touch("apart", r.read(0, 8), r.write(16, 24))
	r.want()
	r.b.Touch("second", r.read(15, 16))
	r.want("first/second")
}

func TestWaitsOrderStreams(t *testing.T) {
	r := newRig(t)
	r.a.Touch("first", r.write(0, 8))
	r.b.Follow(r.a.Now())
	r.b.Touch("second", r.write(0, 8))
	r.b.Now().Reached()
	r.a.Touch("third", r.write(0, 8))
	r.want()
	r.b.Touch("fourth", r.write(0, 8))
	r.want("third/fourth")
}
