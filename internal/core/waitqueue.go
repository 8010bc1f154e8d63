package core

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"sync/atomic"

	"golang.org/x/sync/semaphore"
)

// waitQueue is a fair lock that a context can give up on: waiters for memory try one at a time, first come first served.
type waitQueue struct {
	present atomic.Int32 // goroutines that wait for it or hold it

	setUp sync.Once
	turn  *semaphore.Weighted
	rank  uint64 // several are always taken in this order, so that waiters cannot block each other
}

var waitQueuesMade atomic.Uint64

func (q *waitQueue) empty() bool { return q.present.Load() == 0 }

// waitQueues is a set that is entered and left together.
type waitQueues struct {
	list []*waitQueue
	held int
}

func (qs *waitQueues) add(q *waitQueue) {
	q.setUp.Do(func() { q.turn, q.rank = semaphore.NewWeighted(1), waitQueuesMade.Add(1) })
	at, found := slices.BinarySearchFunc(qs.list, q, func(a, b *waitQueue) int { return cmp.Compare(a.rank, b.rank) })
	if !found {
		qs.list = slices.Insert(qs.list, at, q)
	}
}

// enter takes those that are not held, and reports whether it had to queue. Even if it fails, call leave.
func (qs *waitQueues) enter(ctx context.Context) (queued bool, err error) {
	for _, q := range qs.list[qs.held:] {
		q.present.Add(1)
		if !q.turn.TryAcquire(1) {
			queued = true
			if err := q.turn.Acquire(ctx, 1); err != nil {
				q.present.Add(-1)
				return true, err
			}
		}
		qs.held++
	}
	return queued, nil
}

func (qs *waitQueues) leave() {
	for _, q := range qs.list[:qs.held] {
		q.turn.Release(1)
		q.present.Add(-1)
	}
	qs.held = 0
}
