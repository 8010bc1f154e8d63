package pool

import (
	"testing"

	"github.com/gpumem/gpumem/internal/testutil/must"
)

func TestAStreamReusesItsOwnBlocksWhileItIsBusy(t *testing.T) {
	f := newFixture(t, onePage, 0)
	a := f.arena()
	f.stall(a.stream)
	first := f.alloc(a, 3*mib)
	addr := first.Block.Addr
	free(first, a.stream)
	again := f.alloc(a, 3*mib)
	if again.Block.Addr != addr || again.Block.Stamp == 0 {
		t.Errorf("got %#x after %#x, ready for other streams: %t", again.Block.Addr, addr, again.Block.Stamp == 0)
	}
	f.wantReserved(2 * onePage)
}

func TestAShortageNamesTheWorkInTheWay(t *testing.T) {
	for name, pageSize := range map[string]int{"paged": onePage, "chunked": 0} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t, pageSize, 4*onePage)
			a, user := f.arena(), f.stream()
			resume := f.stall(user)
			free(f.alloc(a, 4*onePage), user)
			short := f.shortage(a, 4*onePage)
			if short.Pending != 4*onePage || len(short.Marks) != 1 || short.Marks[0].Timeline != user || short.Refusal != nil {
				t.Errorf("got %+v", *short)
			}
			resume()
			f.alloc(a, 4*onePage)
		})
	}
}

func TestPagesMoveOutOfHolesAtALimit(t *testing.T) {
	f := newFixture(t, onePage, 4*onePage)
	a := f.arena()
	pieces := []Piece{f.alloc(a, onePage), f.alloc(a, onePage), f.alloc(a, onePage), f.alloc(a, onePage)}
	free(pieces[0])
	free(pieces[2])
	if short := f.shortage(a, 3*onePage); short.Lack != onePage || short.WorthWaiting() {
		t.Errorf("got %+v", *short)
	}
	f.alloc(a, 2*onePage)
	if moves := f.PageMoves(); moves != 2 {
		t.Errorf("%d pages moved", moves)
	}
	f.wantReserved(4 * onePage)
}

func TestTrimKeepsWhatWorkMayTouch(t *testing.T) {
	f := newFixture(t, onePage, 0)
	a := f.arena()
	resume := f.stall(a.stream)
	free(f.alloc(a, 2*onePage), a.stream)
	if forecast := must.Get(f.Trim(2 * onePage)); forecast.Pending != 2*onePage || !forecast.WorthWaiting() {
		t.Errorf("got %+v", forecast)
	}
	f.wantReserved(2 * onePage)
	resume()
	must.Get(f.Trim(2 * onePage))
	f.wantReserved(0)
}

func TestChunksDouble(t *testing.T) {
	f := newFixture(t, 0, 0)
	for _, want := range []int{2, 4, 8, 8, 16, 16, 16, 16, 32} {
		f.alloc(f.shared, 2*mib)
		f.wantReserved(want * mib)
	}
}

func TestAnExtentOfLargeBlocksWakesOnOnePage(t *testing.T) {
	for size, wantKept := range map[int]int{8 * mib: 32 * mib, 4 * mib: 8 * mib} {
		f := newFixture(t, onePage, 0)
		a := f.arena()
		var pieces []Piece
		for range extentSize / size {
			pieces = append(pieces, f.alloc(a, size))
		}
		f.Freeze()
		must.Pass(t, f.DropAll())
		for _, e := range f.Live() {
			must.Pass(t, f.RefillExtent(e))
		}
		f.Thaw()
		f.wantReserved(extentSize)

		for _, piece := range pieces[1:] {
			free(piece)
		}
		must.Get(f.Trim(extentSize))
		f.wantReserved(wantKept)
		free(pieces[0])
		f.meter.SetLimit(extentSize)
		f.alloc(a, onePage)
		f.alloc(a, extentSize-onePage)
		f.wantReserved(extentSize)
	}
}
