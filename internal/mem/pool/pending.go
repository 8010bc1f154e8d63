package pool

import (
	"iter"
	"slices"

	"github.com/gpumem/gpumem/internal/mem/timeline"
	"github.com/gpumem/gpumem/internal/mem/tlsf"
	"github.com/gpumem/gpumem/internal/sys/lockrank"
)

// keptQueues is how many empty queues an arena keeps, so that steady traffic makes no garbage.
const keptQueues = 8

// pendingFrees is the freed pieces that wait for other streams, in a queue for each stream. The queues form a ring. A
// new one comes first, and one that was found busy goes last, so stalled streams sink out of the way.
type pendingFrees struct {
	bytes    int
	first    *pendingQueue
	byStream map[*timeline.Timeline]*pendingQueue
	empty    []*pendingQueue
}

// pendingQueue is the pieces that wait for one stream. In the ring it is never empty. It is a binary heap by ticket,
// because pieces are not freed in the order of their last uses. container/heap would make garbage of each item.
type pendingQueue struct {
	stream     *timeline.Timeline
	items      []pendingFree
	prev, next *pendingQueue
}

type pendingFree struct {
	piece  Piece
	ticket uint64
	others []timeline.Mark // to look at next
}

func (q *pendingQueue) oldest() timeline.Mark {
	return timeline.Mark{Timeline: q.stream, Ticket: q.items[0].ticket}
}

func (q *pendingQueue) add(item pendingFree) {
	at := len(q.items)
	q.items = append(q.items, item)
	for ; at > 0 && q.items[(at-1)/2].ticket > item.ticket; at = (at - 1) / 2 {
		q.items[at] = q.items[(at-1)/2]
	}
	q.items[at] = item
}

func (q *pendingQueue) removeOldest() pendingFree {
	end := len(q.items) - 1
	oldest, last, at := q.items[0], q.items[end], 0
	for child := 1; child < end; at, child = child, 2*child+1 {
		if child+1 < end && q.items[child+1].ticket < q.items[child].ticket {
			child++
		}
		if q.items[child].ticket >= last.ticket {
			break
		}
		q.items[at] = q.items[child]
	}
	q.items[at] = last
	q.items[end], q.items = pendingFree{}, q.items[:end]
	return oldest
}

func (f *pendingFrees) push(stream *timeline.Timeline, item pendingFree) {
	q := f.byStream[stream]
	if q == nil {
		q = f.addQueue(stream)
	}
	q.add(item)
	f.bytes += item.piece.Block.Size
}

func (f *pendingFrees) addQueue(stream *timeline.Timeline) (q *pendingQueue) {
	if last := len(f.empty) - 1; last >= 0 {
		q, f.empty = f.empty[last], f.empty[:last]
	} else {
		q = new(pendingQueue)
	}
	if f.byStream == nil {
		f.byStream = map[*timeline.Timeline]*pendingQueue{}
	}
	q.stream, q.prev, q.next, f.byStream[stream] = stream, q, q, q
	if f.first != nil {
		q.prev, q.next = f.first.prev, f.first
		q.prev.next, q.next.prev = q, q
	}
	f.first = q
	return q
}

func (f *pendingFrees) pop(q *pendingQueue) pendingFree {
	item := q.removeOldest()
	f.bytes -= item.piece.Block.Size
	if len(q.items) > 0 {
		return item
	}
	delete(f.byStream, q.stream)
	q.prev.next, q.next.prev = q.next, q.prev
	if f.first == q {
		if f.first = q.next; q.next == q {
			f.first = nil
		}
	}
	if *q = (pendingQueue{items: q.items[:0]}); len(f.empty) < keptQueues {
		f.empty = append(f.empty, q)
	}
	return item
}

// all visits each pending piece with the stream that it waits for first.
func (f *pendingFrees) all() iter.Seq2[*timeline.Timeline, pendingFree] {
	return func(yield func(*timeline.Timeline, pendingFree) bool) {
		for stream, q := range f.byStream {
			for _, item := range q.items {
				if !yield(stream, item) {
					return
				}
			}
		}
	}
}

func (f *pendingFrees) blocks() map[*tlsf.Block]bool {
	pending := map[*tlsf.Block]bool{}
	for _, item := range f.all() {
		pending[item.piece.Block] = true
	}
	return pending
}

// Release takes a piece back once the marks are reached. They cover all the work on it, also that of the owner before.
// It never waits. It reorders marks, and does not keep them.
func (p Piece) Release(marks []timeline.Mark) {
	a := p.Arena
	a.Mu.Lock()
	awaited := a.release(p, append(marks, a.launches...))
	a.Mu.Unlock()
	for _, m := range awaited {
		m.Fence()
	}
}

// release returns the marks of other streams that the piece is pending on. The caller holds Mu.
func (a *Arena) release(p Piece, marks []timeline.Mark) (awaited []timeline.Mark) {
	own := timeline.Mark{Timeline: a.stream}
	if a.role == roleShared {
		own.Timeline = p.Stream
	}
	awaited = slices.DeleteFunc(marks, func(m timeline.Mark) bool {
		if m.Timeline == own.Timeline {
			own.Ticket = max(own.Ticket, m.Ticket)
		}
		return m.Timeline == own.Timeline || m.Known()
	})
	if len(awaited) > 0 {
		others := append([]timeline.Mark(nil), awaited[1:]...)
		if !own.Known() {
			others = append(others, own)
		}
		a.pending.push(awaited[0].Timeline, pendingFree{p, awaited[0].Ticket, others})
		return awaited
	}
	if a.role != roleStream || a.stream != nil {
		a.Put(p.Block, p.Class, own.Timeline, own.Ticket)
		return nil
	}
	// No stream will ask this arena for the block.
	lockrank.LockInner(&a.pool.shared.Mu)
	defer lockrank.UnlockInner(&a.pool.shared.Mu)
	h := a.heaps[p.Class]
	p.Block.Stamp = 0
	a.giveBack(h, h.Release(p.Block))
	return nil
}

// collect takes back the pieces of the first queue whose marks are known to be reached. The caller holds Mu.
func (a *Arena) collect() { a.collectQueue(a.pending.first) }

func (a *Arena) collectQueue(q *pendingQueue) (progress bool) {
	for stream := q.stream; q.stream == stream && q.oldest().Known(); progress = true {
		item := a.pending.pop(q)
		a.release(item.piece, item.others)
	}
	return progress
}

// pollFirst asks the driver about the first queue, and takes back what has finished. If nothing has, the queue goes last.
func (a *Arena) pollFirst() (progress bool) {
	a.Mu.Lock()
	var oldest timeline.Mark
	if q := a.pending.first; q != nil {
		oldest = q.oldest()
	}
	a.Mu.Unlock()
	oldest.Poll()
	a.Mu.Lock()
	defer a.Mu.Unlock()
	q := a.pending.byStream[oldest.Timeline]
	if q == nil || a.collectQueue(q) {
		return true
	}
	if a.pending.first == q {
		a.pending.first = q.next
	}
	return false
}

func (a *Arena) pendingStreams() int {
	a.Mu.Lock()
	defer a.Mu.Unlock()
	return len(a.pending.byStream)
}

// pollAll takes back every pending piece whose work has finished.
func (a *Arena) pollAll() {
	for again := true; again; {
		a.Mu.Lock()
		var oldest []timeline.Mark
		for _, q := range a.pending.byStream {
			oldest = append(oldest, q.oldest())
		}
		a.Mu.Unlock()
		again = false
		for _, m := range oldest {
			if m.Poll() {
				a.Mu.Lock()
				if q := a.pending.byStream[m.Timeline]; q != nil {
					again = a.collectQueue(q) || again
				}
				a.Mu.Unlock()
			}
		}
	}
}
