package core

import (
	"context"
	"fmt"
)

// Need is one buffer of a request.
type Need struct {
	From *Allocator
	Size int
	// MaxSize, if not 0, makes a buffer that grows in place up to it.
	MaxSize int
	// ForGraphs counts such a buffer as memory that graphs keep.
	ForGraphs bool
}

// AllocInTurn is AllocWarm, unless others are waiting for the allocator or its budget.
func (a *Allocator) AllocInTurn(s *Stream, size int) Buffer {
	if a == nil || !a.queue.empty() || a.cfg.Budget != nil && !a.cfg.Budget.queue.empty() {
		return Buffer{}
	}
	if b := a.AllocWarm(s, size); !b.IsZero() {
		return b
	}
	return a.allocObserved(s, Need{Size: size})
}

// AllocWait waits its turn, and then until all the needs fit at once.
func AllocWait(ctx context.Context, s *Stream, needs []Need) ([]Buffer, error) {
	if err := ctx.Err(); err != nil || len(needs) == 0 {
		return nil, err
	}
	var request demands
	shards := make([]*shard, len(needs))
	for i, need := range needs {
		a := need.From
		err := a.enter()
		if err == nil {
			defer a.exit() //nolint:gocritic // Each stays open for the whole call.
			shards[i], err = a.checkNeed(s, need)
		}
		if err == nil {
			err = a.askObservers(need.Size)
		}
		if err != nil && len(needs) > 1 {
			err = fmt.Errorf("buffer %d: %w", i, err)
		}
		if err != nil {
			return nil, err
		}
		a.awaitOutgrown(ctx, s, need.Size)
		request = request.add(a, need.Size)
	}

	taken, first := make([]memory, len(needs)), 0
	r := retrier{request: request, blocking: true, try: func() (_ *Allocator, err error) {
		// Starting with the one that was refused spares the others being taken and put back at every try.
		first, err = takeAll(s, needs, first, shards, taken)
		return needs[first].From, err
	}}
	if err := r.run(ctx); err != nil {
		return nil, err
	}
	buffers := make([]Buffer, len(needs))
	for i, m := range taken {
		buffers[i] = shards[i].start(s, m)
	}
	return buffers, nil
}

// takeAll goes round the needs from first. If it fails it keeps nothing, and says which one was refused.
func takeAll(s *Stream, needs []Need, first int, shards []*shard, taken []memory) (refused int, err error) {
	for count := range needs {
		i := (first + count) % len(needs)
		// The stream may have been closed during the wait.
		if shards[i], err = needs[i].From.checkNeed(s, needs[i]); err == nil {
			taken[i], err = needs[i].From.take(shards[i], s, needs[i])
		}
		if err != nil {
			for j := first; j != i; j = (j + 1) % len(needs) {
				needs[j].From.putBack(s, taken[j])
			}
			return i, err
		}
	}
	return first, nil
}
