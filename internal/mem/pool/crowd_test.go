package pool

import "testing"

// crowdedPool has a busy stream with two pages of unfinished frees, and so many idle pages in holes of one.
func crowdedPool(t *testing.T, holes int) (f *fixture, busy, other *Arena) {
	f = newFixture(t, onePage, 0)
	busy, other = f.arena(), f.arena()
	inTheWay := f.alloc(busy, 2*onePage)
	var freed []Piece
	for range holes {
		f.alloc(other, onePage)
		freed = append(freed, f.alloc(other, onePage))
	}
	f.alloc(other, onePage)
	for _, piece := range freed {
		free(piece)
	}
	f.stall(busy.stream)
	free(inTheWay, busy.stream)
	return f, busy, other
}

func TestRequestTakesTheGapBesideABusyStreamsHazard(t *testing.T) {
	f := newFixture(t, onePage, 0)
	busy, other := f.arena(), f.arena()
	first, second := f.alloc(busy, onePage), f.alloc(busy, onePage)
	want := second.Block.Addr
	f.stall(busy.stream)
	free(first, busy.stream)
	free(second)
	if got := f.alloc(other, onePage).Block.Addr; got != want {
		t.Errorf("got %#x, want %#x", got, want)
	}
	f.wantReserved(2 * onePage)
}

func TestCrowdedPoolMovesStrandedPagesOnlyNowAndThen(t *testing.T) {
	const holes = 8 * moveBurst
	f, _, other := crowdedPool(t, holes)
	before := f.meter.Used()
	if f.shared.WantsFence(fencedSize) {
		t.Error("it wants fences before any stream has been in another's way")
	}
	for range moveBurst {
		f.alloc(other, 2*onePage)
	}
	f.wantReserved(before)
	if !f.shared.WantsFence(fencedSize) || f.shared.WantsFence(SmallMax) {
		t.Error("it does not want fences for just the large blocks")
	}
	f.alloc(other, 2*onePage)
	f.alloc(other, 2*onePage)
	if f.meter.Used() == before {
		t.Errorf("%d pages have moved, and the pool has not grown", f.PageMoves())
	}
}

func TestPoolThatIsNotCrowdedGrowsRatherThanMove(t *testing.T) {
	f, busy, _ := crowdedPool(t, 8)
	f.alloc(busy, 3*onePage)
	if moves := f.PageMoves(); moves != 0 {
		t.Errorf("%d pages moved", moves)
	}
}
