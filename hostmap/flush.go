package hostmap

import (
	"cmp"
	"context"
	"fmt"
	"sync"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/hostmap/internal/fence"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/kernels"
	"github.com/gpumem/gpumem/internal/ops"
	"github.com/gpumem/gpumem/internal/sys/callargs"
)

// Range is some of a block's bytes. It is checked when it is used.
type Range struct {
	_            [0]func()
	block        *Block
	offset, size int
}

// Range names size bytes from offset.
func (b *Block) Range(offset, size int) Range { return Range{block: b, offset: offset, size: size} }

// All names every byte.
func (b *Block) All() Range { return b.Range(0, b.Len()) }

// Flush makes the CPU's writes to the ranges visible to all work that is queued after it returns. The ranges may be
// of any of the allocator's blocks, in any order, and may overlap. Nothing is sent unless all pass their checks. With no
// ranges nothing is made visible: [Block.All] names a whole block.
//
// Mapped memory needs only a fence. A [Mirror] sends the ranges in one batch on a stream of its own, and waits for
// that alone. So on every path Flush is over when it returns, and the CPU may write again. If it fails or ctx
// ends, the device's side of the ranges is undefined until they have been flushed again.
func (a *Allocator) Flush(ctx context.Context, ranges ...Range) error {
	return fail("flush", a.flush(ctx, ranges))
}

func (a *Allocator) flush(ctx context.Context, ranges []Range) error {
	if err := a.checkRanges(ctx, ranges); err != nil {
		return err
	}
	if a.path == Mirror {
		return a.copyMirror(ctx, ranges, core.Write)
	}
	fence.Full()
	return nil
}

// Fetch waits for the work queued on s, and then makes what finished work has written to the ranges visible to the
// CPU. It changes no other bytes. Ending ctx ends the wait for s, and leaves all bytes as they were.
func (a *Allocator) Fetch(ctx context.Context, s *gpumem.Stream, ranges ...Range) error {
	return fail("fetch", a.fetch(ctx, (*core.Stream)(s), ranges))
}

func (a *Allocator) fetch(ctx context.Context, s *core.Stream, ranges []Range) error {
	if err := a.checkRanges(ctx, ranges); err != nil {
		return err
	}
	if other := s.Device(); other != nil && other != a.dev {
		return fmt.Errorf("the stream belongs to another device (%s) than %v", other.Info().Name(), a.pool)
	}
	if err := s.Sync(ctx); err != nil {
		return err
	}
	if a.path == Mirror {
		// A copy that was left running would land on what the CPU writes next.
		return a.copyMirror(context.Background(), ranges, core.Read)
	}
	fence.Full()
	return nil
}

func (a *Allocator) checkRanges(ctx context.Context, ranges []Range) error {
	if err := cmp.Or(a.check(), callargs.CheckContext(ctx)); err != nil {
		return err
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	for i, r := range ranges {
		var err error
		if i == 0 || r.block != ranges[i-1].block {
			err = a.checkBlock(r.block)
		}
		if err == nil {
			err = r.block.checkBounds(int64(r.offset), r.size)
		}
		if err != nil {
			return fmt.Errorf("range %d: %w", i, err)
		}
	}
	return a.stream.Check()
}

func (a *Allocator) checkBlock(b *Block) error {
	if err := b.rlock(); err != nil {
		return err
	}
	defer b.mu.RUnlock()
	if b.allocator != a {
		return fmt.Errorf("%w: the block came from another, %v", ErrForeign, b.allocator.pool)
	}
	return nil
}

// copyMirror copies between a mirror's sides, and waits. access is how it uses the device's side.
//
// Copies queued on the user's stream would run at some later time, and so differ from mapped memory: they would read
// newer writes of the CPU's, overtake or undo those of another stream's Flush, and be invisible to other streams.
func (a *Allocator) copyMirror(ctx context.Context, ranges []Range, access core.Access) error {
	if err := a.queueCopies(ranges, access); err != nil {
		return err
	}
	return a.stream.Sync(ctx)
}

// batch is the working memory of one copyMirror.
type batch struct {
	refs   []core.Ref
	copies []kernels.Range
}

var batches = sync.Pool{New: func() any { return new(batch) }}

func (a *Allocator) queueCopies(ranges []Range, access core.Access) error {
	work := batches.Get().(*batch)
	defer work.recycle()
	for i, r := range ranges {
		if i == 0 || r.block != ranges[i-1].block {
			ref, err := r.block.owner.Acquire(a.stream, access)
			if err != nil {
				return fmt.Errorf("range %d: %w", i, err)
			}
			work.refs = append(work.refs, ref)
		} else if before := ranges[i-1]; before.offset+before.size == r.offset {
			work.copies[len(work.copies)-1].Size += r.size
			continue
		}
		c := kernels.Range{Dst: r.block.device + uintptr(r.offset), Src: r.block.host + uintptr(r.offset), Size: r.size}
		if access == core.Read {
			c.Dst, c.Src = c.Src, c.Dst
		}
		work.copies = append(work.copies, c)
	}
	// Copies that overlap carry the same bytes, so their order does not matter.
	way, size := core.HostToDevice, 0
	if access == core.Read {
		way = core.DeviceToHost
	}
	for _, c := range work.copies {
		size += c.Size
	}
	return a.dev.CountCopy(way, size, ops.CopyRanges(a.stream, work.copies))
}

func (b *batch) recycle() {
	for _, ref := range b.refs {
		ref.Release()
	}
	clear(b.refs)
	b.refs, b.copies = b.refs[:0], b.copies[:0]
	batches.Put(b)
}
