package pool

import (
	"testing"

	"github.com/gpumem/gpumem/internal/testutil/must"
)

func TestAStreamReusesItsOwnBlocksWhileItIsBusy(t *testing.T) {
	f := newFixture(t, page, 0)
	a := f.arena()
	f.stall(a.stream)
	first := f.alloc(a, 3*mib)
	addr := first.Block.Addr
	free(first, a.stream)
	again := f.alloc(a, 3*mib)
	if again.Block.Addr != addr || again.Ready().Known() {
		t.Errorf("got %#x after %#x, ready for other streams: %t", again.Block.Addr, addr, again.Ready().Known())
	}
	f.wantReserved(2 * page)
}

func TestAShortageNamesTheWorkInTheWay(t *testing.T) {
	for name, pageSize := range map[string]int{"paged": page, "chunked": 0} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t, pageSize, 4*page)
			a, user := f.arena(), f.stream()
			resume := f.stall(user)
			free(f.alloc(a, 4*page), user)
			short := f.shortage(a, 4*page)
			if short.Pending != 4*page || len(short.Marks) != 1 || short.Marks[0].Timeline != user || short.Refusal != nil {
				t.Errorf("got %+v", *short)
			}
			resume()
			f.alloc(a, 4*page)
		})
	}
}

func TestPagesMoveOutOfHolesAtALimit(t *testing.T) {
	f := newFixture(t, page, 4*page)
	a := f.arena()
	pieces := []Piece{f.alloc(a, page), f.alloc(a, page), f.alloc(a, page), f.alloc(a, page)}
	free(pieces[0])
	free(pieces[2])
	if short := f.shortage(a, 3*page); short.Lack != page || short.WorthWaiting() {
		t.Errorf("got %+v", *short)
	}
	f.alloc(a, 2*page)
	if moves := f.PageMoves(); moves != 2 {
		t.Errorf("%d pages moved", moves)
	}
	f.wantReserved(4 * page)
}

func TestTrimKeepsWhatWorkMayTouch(t *testing.T) {
	f := newFixture(t, page, 0)
	a := f.arena()
	resume := f.stall(a.stream)
	free(f.alloc(a, 2*page), a.stream)
	if forecast := must.Get(f.Trim(2 * page)); forecast.Pending != 2*page || !forecast.WorthWaiting() {
		t.Errorf("got %+v", forecast)
	}
	f.wantReserved(2 * page)
	resume()
	must.Get(f.Trim(2 * page))
	f.wantReserved(0)
}

func TestChunksDouble(t *testing.T) {
	f := newFixture(t, 0, 0)
	for _, want := range []int{2, 4, 8, 8, 16, 16, 16, 16, 32} {
		f.alloc(f.shared, 2*mib)
		f.wantReserved(want * mib)
	}
}
