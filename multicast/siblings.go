package multicast

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/sys/shm"
)

// siblings is a sequence's ranks that are goroutines of this process, on GPUs. They share the driver's locks and a few
// hardware queues, where work that waits can keep a sibling from queueing what it waits for. So they tell each other how far
// they have queued: a memory operation waits only for a store that is queued, and kernels that spin are launched together.
type siblings struct {
	told    []*shm.Counter // the count that this rank has queued
	arrival *shm.Counter   // of barriers: the count that it is about to queue
	heard   []sibling
}

type sibling struct {
	rank            int
	queued, arrival *shm.Counter
}

func (s *siblings) hasSiblings() bool { return s.told != nil || s.heard != nil }

// meetSiblings needs the shared state.
func (r *region) meetSiblings(inProcess []bool) {
	note := func(to, from, word int) *shm.Counter { return r.shared.note(r.offset(to, from, word)) }
	for rank, near := range inProcess {
		if !near {
			continue
		}
		r.siblingsShareGPU = r.siblingsShareGPU || slices.ContainsFunc(r.workers.sharers(rank), func(other int) bool {
			return other != rank && inProcess[other]
		})
		queued := note(r.rank, rank, signalWord)
		r.sent[rank].told, r.awaited[rank].heard = []*shm.Counter{note(rank, r.rank, signalWord)}, []sibling{{rank, queued, queued}}
		if rank != r.rank {
			r.barriers.told, r.barriers.arrival = []*shm.Counter{note(r.rank, r.rank, barrierWord)}, note(r.rank, r.rank, barrierReceipt)
			r.barriers.heard = append(r.barriers.heard, sibling{rank, note(rank, rank, barrierWord), note(rank, rank, barrierReceipt)})
		}
	}
	if r.siblingsShareGPU {
		stop := driver.ExpectPauses()
		r.onRelease(func() error { stop(); return nil })
	}
}

func (s *siblings) announceArrival(count uint32) {
	if s.arrival != nil {
		s.arrival.Store(count)
	}
}

func (s *siblings) announceQueued(count uint32) {
	if s.arrival != nil && s.arrival.Load() != count {
		s.arrival.Store(count)
	}
	for _, word := range s.told {
		word.Store(count)
	}
}

func (r *region) awaitArrival(seq *sequence, count uint32) error {
	return r.awaitSiblings(seq, count, func(s sibling) *shm.Counter { return s.arrival })
}

func (r *region) awaitQueued(seq *sequence, count uint32) error {
	return r.awaitSiblings(seq, count, func(s sibling) *shm.Counter { return s.queued })
}

func (r *region) awaitSiblings(seq *sequence, count uint32, word func(sibling) *shm.Counter) error {
	for _, s := range seq.heard {
		if shm.Reached(word(s).Load(), count) {
			continue
		}
		start := time.Now()
		if !word(s).Await(count, func() bool { return r.anyUntracked() || r.outOfPatience(start) }) && !r.anyUntracked() {
			return fmt.Errorf("it waited for rank %d, of the same process, to queue its signal: %w", s.rank, context.DeadlineExceeded)
		}
	}
	return nil
}

func (r *region) outOfPatience(since time.Time) bool {
	return r.err() != nil || time.Since(since) > r.g.Timeout()
}
