package pool

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/gpumem/gpumem/internal/mem/timeline"
)

func TestPendingQueueGivesTheLeastTicketFirst(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2)) //nolint:gosec // A seeded list is the point.
	var q pendingQueue
	var want []uint64
	for range 2000 {
		if len(want) == 0 || random.IntN(2) == 0 {
			ticket := random.Uint64N(50)
			q.add(pendingFree{ticket: ticket})
			want = append(want, ticket)
			continue
		}
		slices.Sort(want)
		if got := q.removeOldest().ticket; got != want[0] {
			t.Fatalf("got ticket %d of %v", got, want)
		}
		want = want[1:]
	}
}

// One request asks about so many streams only, and the next goes on where it has stopped.
func TestFinishedFreeIsFoundBehindStalledStreams(t *testing.T) {
	const stalled = 3 * maxInquiries
	f := newFixture(t, 0, 0)
	f.SetChunkSize(mib)
	var pieces []Piece
	for range stalled + 1 {
		pieces = append(pieces, f.alloc(f.shared, mib))
	}
	var resumes []func()
	for _, piece := range pieces {
		line := f.stream()
		resumes = append(resumes, f.stall(line))
		free(piece, line)
	}
	resumes[0]()
	for range stalled/maxInquiries + 1 {
		f.alloc(f.shared, mib)
	}
	f.wantReserved((stalled + 1 + stalled/maxInquiries) * mib)
}

func TestPieceWaitsForEachOfItsStreams(t *testing.T) {
	for _, order := range [][]int{{0, 1, 2}, {2, 1, 0}, {1, 2, 0}} {
		f := newFixture(t, onePage, onePage)
		a := f.arena()
		users := []*timeline.Timeline{f.stream(), f.stream(), f.stream()}
		resumes := []func(){f.stall(users[0]), f.stall(users[1]), f.stall(users[2])}
		free(f.alloc(a, onePage), users...)
		for _, i := range order {
			_ = f.shortage(a, onePage)
			resumes[i]()
		}
		f.alloc(a, onePage)
	}
}
