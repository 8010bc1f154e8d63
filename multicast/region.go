package multicast

import (
	"context"
	"fmt"
	"sync/atomic"

	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/kernels"
	"github.com/gpumem/gpumem/internal/ranks"
	"github.com/gpumem/gpumem/internal/sys/shm"
)

const (
	addressSize = 8
	alignment   = 256
	padSize     = 2048
)

// region is a Memory at one size: a range of addresses with every rank's block, a stride apart, and then the
// multicast mapping. One wrapped buffer owns the range. So its entry knows every stream that has used any view, and
// the range is released only after their work.
type region struct {
	request
	layout
	g           *ranks.Group
	dev         *core.Device
	rank, ranks int
	info        Info
	kernels     kernels.Collectives
	workers     workerSet

	base  uintptr
	owner core.Buffer
	undo  []func() error // oldest first

	signals
	failure  atomic.Pointer[error]
	releaser waitReleaser
	unwatch  func()
}

// layout is the offsets in a block, which starts with the user's bytes.
type layout struct {
	pad, table, padTable int
	selfTest             int // a test pattern for each rank, then a word for each
	inbox                int // used only across nodes
	end                  int
	stride               int
}

func newLayout(size, ranks, unit int) (l layout) {
	l.end = size
	next := func(size int) int {
		start := bytesize.RoundUp(l.end, alignment)
		l.end = start + size
		return start
	}
	l.pad, l.table, l.padTable = next(padSize), next(ranks*addressSize), next(ranks*addressSize)
	l.selfTest, l.inbox = next(ranks*(patternSize+wordSize)), next(inboxSize(ranks))
	l.stride = bytesize.RoundUp(l.end, unit)
	return l
}

func (r *region) block(rank int) uintptr { return r.base + uintptr(rank*r.stride) }

func (r *region) checkRank(rank int) error {
	if rank < 0 || rank >= r.ranks {
		return fmt.Errorf("there is no rank %d in a group of %d; ranks count from 0", rank, r.ranks)
	}
	return nil
}

func (r *region) partOf(rank, offset, size int) (core.Buffer, error) {
	if err := r.checkRank(rank); err != nil {
		return core.Buffer{}, err
	}
	return r.owner.Slice(rank*r.stride+offset, size)
}

func (r *region) onRelease(step func() error) { r.undo = append(r.undo, step) }

// free makes the views stale. The release follows their work, and any hold.
func (r *region) free() {
	if r.unwatch != nil {
		r.unwatch()
	}
	if r.owner.IsZero() {
		r.release()
		return
	}
	_ = r.owner.Free() // A device that has closed has done it already.
}

func (r *region) release() { r.dev.Undo(r.undo) }

// queuedCounts is how many barriers, signals and waits a rank has queued. Ranks compare them before Close or Resize.
type queuedCounts struct {
	Busy              bool
	Barriers, History uint32
	Sent, Awaited     []uint32
}

// quiesce returns once all the ranks' work has finished. The caller keeps new work out.
func (r *region) quiesce(ctx context.Context, call string) ([]queuedCounts, error) {
	if err := r.driver().Latch().Err(); err != nil {
		return nil, r.fail(err) // The others may be waiting for signals that will never run.
	}
	r.announceEnd()
	own := queuedCounts{Busy: r.owner.Kept(), Barriers: r.barriers.count.Load(), History: r.history}
	for rank := range r.ranks {
		own.Sent = append(own.Sent, r.sent[rank].count.Load())
		own.Awaited = append(own.Awaited, r.awaited[rank].count.Load())
	}
	all, err := ranks.Gather(ctx, r.g, call, own, r.err())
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
	if err != nil {
		return nil, r.fail(err)
	}
	return all, r.g.Agree(ctx, call+": work finished", r.err())
}

// checkQueuedCounts reports a barrier or a wait that could never pass, because another rank did not queue its side.
func checkQueuedCounts(all []queuedCounts) error {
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

// driver is valid until the release has ended.
func (r *region) driver() driver.Device { return r.dev.Driver() }

func (r *region) extensions() driver.Extensions { return r.driver().Optional() }
