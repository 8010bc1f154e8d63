package multicast

import (
	"fmt"
	"sync/atomic"

	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/kernels"
	"github.com/gpumem/gpumem/internal/ranks"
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
	id          uint32 // the same on every rank, and no other region's of the group
	kernels     *kernels.Collectives
	workers     workerSet
	mostBlocks  int // of a kernel with flags
	lease       *lease

	siblingsShareGPU bool // two ranks of this process do

	base  uintptr
	owner core.Buffer
	undo  []func() error // oldest first

	inboxes
	sequences
	calls, history uint32      // of barriers, collectives, closes and resizes, under barriers.mu
	untracked      atomic.Bool // see stopTracking

	failure  atomic.Pointer[error]
	releaser waitReleaser
	unwatch  func()
}

// layout is the offsets in a block, which starts with the user's bytes.
type layout struct {
	pad, table, padTable int
	selfTest             int // a test pattern for each rank, then a word for each
	area, tallies        int // see kernels.Barrier and sequence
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
	l.selfTest, l.area, l.tallies = next(ranks*(patternSize+wordSize)), next(kernels.AreaSize(ranks)), next(talliesSize(ranks))
	l.inbox = next(inboxSize(ranks))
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
	r.g.Attached().Delete(r)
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

// driver is valid until the release has ended.
func (r *region) driver() driver.Device { return r.dev.Driver() }

func (r *region) extensions() driver.Extensions { return r.driver().Optional() }
