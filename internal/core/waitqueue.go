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

func (t *waitQueue) empty() bool { return t.present.Load() == 0 }

// waitQueues is a set that is entered and left together.
type waitQueues struct {
	list []*waitQueue
	held int
}

func (ts *waitQueues) add(t *waitQueue) {
	t.setUp.Do(func() { t.turn, t.rank = semaphore.NewWeighted(1), waitQueuesMade.Add(1) })
	at, found := slices.BinarySearchFunc(ts.list, t, func(a, b *waitQueue) int { return cmp.Compare(a.rank, b.rank) })
	if !found {
		ts.list = slices.Insert(ts.list, at, t)
	}
}

// enter takes those that are not held, and reports whether it had to queue. Even if it fails, call leave.
func (ts *waitQueues) enter(ctx context.Context) (queued bool, err error) {
	for _, t := range ts.list[ts.held:] {
		t.present.Add(1)
		if !t.turn.TryAcquire(1) {
			queued = true
			if err := t.turn.Acquire(ctx, 1); err != nil {
				t.present.Add(-1)
				return true, err
			}
		}
		ts.held++
	}
	return queued, nil
}

func (ts *waitQueues) leave() {
	for _, t := range ts.list[:ts.held] {
		t.turn.Release(1)
		t.present.Add(-1)
	}
	ts.held = 0
}
