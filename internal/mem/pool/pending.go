package pool

import (
	"slices"

	"github.com/gpumem/gpumem/internal/mem/timeline"
	"github.com/gpumem/gpumem/internal/mem/tlsf"
)

// keptQueues is how many queues an arena keeps when they run empty, so that steady traffic makes no garbage.
const keptQueues = 8

// pendingQueue is the freed pieces that wait for one stream, oldest first.
type pendingQueue struct {
	stream *timeline.Timeline
	items  []pendingFree
	head   int
}

type pendingFree struct {
	piece  Piece
	ticket uint64
	others []timeline.Mark // to wait for next
}

func (q *pendingQueue) empty() bool { return q.head == len(q.items) }

func (q *pendingQueue) oldest() timeline.Mark {
	return timeline.Mark{Timeline: q.stream, Ticket: q.items[q.head].ticket}
}

func (q *pendingQueue) push(item pendingFree) {
	if q.head > 0 && q.head >= len(q.items)/2 {
		q.items, q.head = slices.Delete(q.items, 0, q.head), 0
	}
	q.items = append(q.items, item)
}

// Release takes a piece back once the marks are reached. It never waits. It reorders marks, and does not keep them.
func (p Piece) Release(marks []timeline.Mark) {
	a := p.Arena
	a.Mu.Lock()
	marks = slices.DeleteFunc(marks, func(m timeline.Mark) bool {
		if m.Timeline == a.stream {
			p.Block.Stamp = max(p.Block.Stamp, m.Ticket)
			return true
		}
		return m.Known()
	})
	if len(marks) == 0 {
		a.Put(p.Block, p.Class, false)
	} else {
		a.pendingBytes += p.Block.Size
		a.enqueue(p, marks[0], append([]timeline.Mark(nil), marks[1:]...))
	}
	a.Mu.Unlock()
	for _, m := range marks {
		m.Fence()
	}
}

func (a *Arena) enqueue(piece Piece, first timeline.Mark, others []timeline.Mark) {
	at := slices.IndexFunc(a.pending, func(q pendingQueue) bool { return q.stream == first.Timeline })
	if at < 0 {
		at = slices.IndexFunc(a.pending, func(q pendingQueue) bool { return q.empty() })
	}
	if at < 0 {
		at = len(a.pending)
		a.pending = append(a.pending, pendingQueue{})
	}
	a.pending[at].stream = first.Timeline
	a.pending[at].push(pendingFree{piece, first.Ticket, others})
}

// collect takes back the pending pieces whose marks are known to be reached. The caller holds Mu.
func (a *Arena) collect() (progress bool) {
	for i := 0; i < len(a.pending); i++ { //nolint:intrange // enqueue can add to the list.
		for q := &a.pending[i]; !q.empty() && q.oldest().Known(); q = &a.pending[i] {
			item := q.items[q.head]
			q.head++
			progress = true
			if others := slices.DeleteFunc(item.others, timeline.Mark.Known); len(others) > 0 {
				a.enqueue(item.piece, others[0], others[1:])
				continue
			}
			a.pendingBytes -= item.piece.Block.Size
			a.Put(item.piece.Block, item.piece.Class, false)
		}
	}
	if len(a.pending) > keptQueues {
		a.pending = slices.DeleteFunc(a.pending, func(q pendingQueue) bool { return q.empty() })
	}
	return progress
}

// poll is collect after asking the driver, which it does outside the lock.
func (a *Arena) poll() (progress bool) {
	for {
		var room [keptQueues]timeline.Mark
		oldest := room[:0]
		a.Mu.Lock()
		progress = a.collect() || progress
		for i := range a.pending {
			if q := &a.pending[i]; !q.empty() {
				oldest = append(oldest, q.oldest())
			}
		}
		a.Mu.Unlock()

		reached := false
		for _, m := range oldest {
			reached = m.Poll() || reached
		}
		if !reached {
			return progress
		}
	}
}

// pendingBlocks needs Mu.
func (a *Arena) pendingBlocks() map[*tlsf.Block]bool {
	pending := map[*tlsf.Block]bool{}
	for _, q := range a.pending {
		for _, item := range q.items[q.head:] {
			pending[item.piece.Block] = true
		}
	}
	return pending
}

func (a *Arena) appendPendingMarks(marks []timeline.Mark) []timeline.Mark {
	for _, q := range a.pending {
		for _, item := range q.items[q.head:] {
			marks = append(append(marks, timeline.Mark{Timeline: q.stream, Ticket: item.ticket}), item.others...)
		}
	}
	return marks
}
