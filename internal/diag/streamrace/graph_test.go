package streamrace

import "testing"

func TestBranchesRaceOnceAtTheFirstLaunch(t *testing.T) {
	r, g := newRig(t), new(Graph)
	g.Wait(1, g.Record(0))
	g.Touch(0, "first", r.write(0, 8), r.read(16, 24))
	g.Touch(1, "apart", r.write(8, 16), r.read(16, 24))
	g.Touch(1, "second", r.read(4, 12))
	g.Wait(0, g.Record(1))
	r.want()
	r.a.Launch(g)
	for _, race := range r.races {
		if race.Shared != (Span{4, 8}) || race.Allocated == nil {
			t.Errorf("the race shares %v of memory allocated at %v", race.Shared, race.Allocated)
		}
		for _, side := range []Side{race.Earlier, race.Later} {
			if side.Stack == nil || side.Launched == nil || side.StreamMade == nil {
				t.Errorf("a stack is missing from %+v", side)
			}
		}
	}
	r.want("first/second")
	r.b.Launch(g)
	r.want()
}

func TestPointCoversWhatItFollowsAndNothingLater(t *testing.T) {
	r, g := newRig(t), new(Graph)
	g.Touch(0, "before", r.write(0, 8))
	fork := g.Record(0)
	g.Touch(0, "after", r.write(8, 16))
	g.Wait(3, fork)
	g.Wait(1, g.Record(3))
	g.Wait(1, GraphPoint{})
	g.Touch(1, "ordered", r.write(0, 8))
	g.Touch(1, "unordered", r.write(8, 16))
	g.Wait(0, g.Record(1))
	g.Touch(0, "joined", r.write(0, 16))
	r.a.Launch(g)
	r.want("after/unordered")
}

func TestLaunchIsOneOperationToOtherStreams(t *testing.T) {
	r := newRig(t)
	var first, second Graph
	first.Touch(1, "first", r.write(0, 8))
	second.Touch(2, "second", r.write(0, 8))
	r.a.Launch(&first)
	r.b.Follow(r.a.Now())
	r.b.Launch(&second)
	r.want()
	r.a.Touch("outside", r.read(0, 8))
	r.want("second/outside")
}

func TestLargeGraph(t *testing.T) {
	const operations, branches = 8000, 4
	r, g := newRig(t), new(Graph)
	for i := range operations {
		g.Touch(i%branches, "slice", r.write(i, i+1))
	}
	g.Touch(1, "stray", r.read(0, 1))
	r.a.Launch(g)
	r.want("slice/stray")
}
