package multicast

import (
	"context"
	"fmt"
	"slices"

	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/ranks"
	"github.com/gpumem/gpumem/internal/sys/shm"
)

// queuedCounts is how many barriers, signals and waits a rank has queued. Ranks compare them before Close or Resize.
type queuedCounts struct {
	Busy, Untracked   bool
	Barriers, History uint32
	Sent, Awaited     []uint32
}

// quiesce returns once all the ranks' work has finished. The caller keeps new work out.
func (r *region) quiesce(ctx context.Context, call string) ([]queuedCounts, error) {
	if err := r.driver().Latch().Err(); err != nil {
		return nil, r.fail(err) // The others may be waiting for signals that will never run.
	}
	r.announceEnd()
	all, err := ranks.Gather(ctx, r.g, call, r.queuedCounts(), r.err())
	if err != nil {
		return nil, err
	}
	for rank, t := range all {
		if t.Busy {
			return nil, fmt.Errorf("%w: rank %d has a Hold, Retain, export or graph on a view; end that first", core.ErrBusy, rank)
		}
	}
	err = checkQueuedCounts(all)
	if err == nil {
		err = r.drain(ctx)
	}
	if r.catchUp(); err == nil && r.err() == nil {
		err = r.recount(ctx)
	}
	if err != nil {
		return nil, r.fail(err)
	}
	return ranks.Gather(ctx, r.g, call+": work finished", r.queuedCounts(), r.err())
}

func (r *region) queuedCounts() queuedCounts {
	r.barriers.mu.Lock() // A graph may be launching.
	defer r.barriers.mu.Unlock()
	own := queuedCounts{Busy: r.owner.Kept(), Untracked: r.untracked.Load(), Barriers: r.barriers.count.Load(), History: r.history}
	for rank := range r.ranks {
		own.Sent = append(own.Sent, r.sent[rank].count.Load())
		own.Awaited = append(own.Awaited, r.awaited[rank].count.Load())
	}
	return own
}

// checkQueuedCounts reports a barrier or a wait that could never pass, because another rank did not queue its side.
func checkQueuedCounts(all []queuedCounts) error {
	if slices.ContainsFunc(all, func(t queuedCounts) bool { return t.Untracked }) {
		return nil
	}
	for rank, t := range all {
		if t.Barriers != all[0].Barriers || t.History != all[0].History {
			return fmt.Errorf("%w: ranks 0 and %d have queued different barriers or collectives", ranks.ErrMismatch, rank)
		}
		for from, awaited := range t.Awaited {
			if !shm.Reached(all[from].Sent[rank], awaited) {
				return fmt.Errorf("%w: rank %d waits for a signal that rank %d never queued", ranks.ErrMismatch, rank, from)
			}
		}
	}
	return nil
}

func (r *region) drain(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, r.g.Timeout())
	defer cancel()
	for _, mark := range r.owner.Marks() {
		if err := mark.AwaitPastCapture(ctx); err != nil {
			return fmt.Errorf("wait for the work on the memory: %w", err)
		}
	}
	return nil
}
