package pool

import (
	"errors"
	"runtime"
	"testing"
	"time"

	"github.com/gpumem/gpumem/internal/mem/tlsf"
)

func TestStreamThatKeepsCollidingStaysOutOfTheSharedArena(t *testing.T) {
	f := newFixture(t, onePage, 0)
	a := f.arena()
	collideOnceMore := func(sinceLast time.Duration) {
		const before = contendedScore - collisionWeight
		a.collisions.Store(before)
		a.lastCollision.Store(int64(time.Since(processStart) - sinceLast))
		locked := make(chan struct{})
		f.shared.Mu.Lock()
		go func() {
			defer close(locked)
			if a.LockShared(f.shared) {
				f.shared.Mu.Unlock()
			}
		}()
		for a.collisions.Load() == before {
			runtime.Gosched()
		}
		f.shared.Mu.Unlock()
		<-locked
	}
	if collideOnceMore(time.Second); a.contended() {
		t.Error("collisions count that were long ago")
	}
	collideOnceMore(-time.Hour) // No pause, however slow the machine is.
	if a.LockShared(f.shared) {
		f.shared.Mu.Unlock()
		t.Error("it went to the shared arena")
	}
	if piece := f.alloc(a, onePage); piece.Arena != a || !a.HasOwn(onePage) {
		t.Error("its large block is not its own")
	}
}

func TestLargeLeaseIsTakenBackOnlyOnceItsWorkHasFinished(t *testing.T) {
	for name, pageSize := range map[string]int{"paged": onePage, "chunked": 0} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t, pageSize, 0)
			a, b := f.arena(), f.arena()
			a.collisions.Store(contendedScore)
			resume := f.stall(a.stream)
			leased := f.alloc(a, onePage)
			addr := leased.Block.Addr
			free(leased, a.stream)
			if f.alloc(b, onePage).Block.Addr == addr {
				t.Error("another stream got it too soon")
			}
			resume()
			if f.alloc(b, onePage).Block.Addr != addr || a.HasLeases() || a.contended() {
				t.Error("the idle stream has kept its lease, or will take another")
			}
		})
	}
}

// A sleep may begin before the owner of a new piece has noted its stamp.
func TestMarksCoverTheWorkOnAPieceThatIsHandedOutAgain(t *testing.T) {
	for _, size := range []int{tlsf.Unit, onePage} {
		f := newFixture(t, onePage, onePage)
		a := f.arena()
		line, whole := a.stream, func() (pieces []Piece) {
			for range min(onePage/size, firstLease/tlsf.Unit) {
				pieces = append(pieces, f.alloc(a, size))
			}
			return pieces
		}
		f.stall(line)
		for _, piece := range whole() {
			free(piece, line)
		}
		whole()
		f.Detach(a)
		if marks := f.Marks(); len(marks) == 0 || marks[0].Timeline != line {
			t.Errorf("pieces of %d bytes: got %v", size, marks)
		}
	}
}

func TestRequestOfADetachedArenaTakesNothing(t *testing.T) {
	f := newFixture(t, onePage, 0)
	a := f.arena()
	closed := a.stream
	f.Detach(a)
	f.Attach(a, f.stream())
	if _, err := f.Alloc(a, closed, tlsf.Unit); !errors.Is(err, ErrDetached) || a.HasLeases() {
		t.Errorf("got %v", err)
	}
}

func TestArenaThatAllocatesAtTheSameMomentKeepsItsBlocks(t *testing.T) {
	f := newFixture(t, onePage, 0)
	running, other := f.arena(), f.arena()
	piece := f.alloc(running, SmallMax)
	addr := piece.Block.Addr
	f.alloc(running, SmallMax)
	free(piece)
	running.requests.Add(1)
	if f.alloc(other, SmallMax).Block.Addr == addr {
		t.Error("its block was taken")
	}
}

// The work ends in the middle of a page that has followed its stream elsewhere, so the rest of that slot is of no use yet.
func TestGraphGrowsPastASlotThatAStalledStreamHasLeft(t *testing.T) {
	f := newFixture(t, onePage, 0)
	first, second := new(Arena), new(Arena)
	f.AttachGraph(first)
	result := f.alloc(first, onePage+mib)
	f.Dissolve(first, nil)
	f.Attach(first, f.stream())
	f.stall(first.stream)
	free(result, first.stream)
	f.alloc(first, 2*onePage)
	if f.PageMoves() != 2 {
		t.Fatalf("%d pages have moved", f.PageMoves())
	}
	f.AttachGraph(second)
	f.alloc(second, onePage)
}
