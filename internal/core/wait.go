package core

import (
	"context"
	"fmt"
	"slices"
)

// Need is one buffer of a request.
type Need struct {
	From *Allocator
	Size int
	// MaxSize, if not 0, makes a buffer that grows in place up to it.
	MaxSize int
}

// AllocInTurn is AllocWarm, unless others are waiting for the allocator or its budget.
func (a *Allocator) AllocInTurn(s *Stream, size int) Buffer {
	if a == nil || !a.queue.empty() || a.cfg.Budget != nil && !a.cfg.Budget.queue.empty() {
		return Buffer{}
	}
	return a.AllocWarm(s, size)
}

// AllocWait waits its turn, and then until all the needs fit at once.
func AllocWait(ctx context.Context, s *Stream, needs []Need) ([]Buffer, error) {
	if err := ctx.Err(); err != nil || len(needs) == 0 {
		return nil, err
	}
	var claims []claim
	shards := make([]*shard, len(needs))
	for i, need := range needs {
		a := need.From
		err := a.enter()
		if err == nil {
			defer a.exit() //nolint:gocritic // Each stays open for the whole call.
			shards[i], err = a.admit(s, need)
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
		if at := slices.IndexFunc(claims, func(c claim) bool { return c.from == a }); at >= 0 {
			claims[at].size = min(claims[at].size+need.Size, 2*MaxSize)
		} else {
			claims = append(claims, claim{a, need.Size})
		}
	}

	taken := make([]memory, len(needs))
	p := pursuit{claims: claims, patient: true, try: func() (*Allocator, error) { return takeAll(s, needs, shards, taken) }}
	if err := p.run(ctx); err != nil {
		return nil, err
	}
	buffers := make([]Buffer, len(needs))
	for i, m := range taken {
		buffers[i] = shards[i].start(s, m)
	}
	return buffers, nil
}

func takeAll(s *Stream, needs []Need, shards []*shard, taken []memory) (refuser *Allocator, err error) {
	for i, need := range needs {
		// The stream may have been closed during the wait.
		if shards[i], err = need.From.admit(s, need); err == nil {
			taken[i], err = need.From.take(shards[i], s, need)
		}
		if err != nil {
			for j, m := range taken[:i] {
				needs[j].From.free(m, nil)
			}
			return need.From, err
		}
	}
	return nil, nil
}
