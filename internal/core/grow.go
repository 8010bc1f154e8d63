package core

import (
	"errors"
	"fmt"

	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/format/display"
	"github.com/gpumem/gpumem/internal/mem/pool"
)

// requirePages refuses an allocator that cannot map and unmap its memory.
func (a *Allocator) requirePages(purpose string) error {
	if _, ok := a.strategy.(pager); ok {
		return nil
	}
	return fmt.Errorf("%w: only a GPU pool made of pages can %s, and this one has %v memory in %s",
		errors.ErrUnsupported, purpose, a.cfg.Kind, display.WithReason(a.path, a.reason))
}

// pages is for an allocator that has passed requirePages.
func (a *Allocator) pages() pager { return a.strategy.(pager) }

func (a *Allocator) checkGrowable(need Need) error {
	if err := CheckSize("the maximum size", need.MaxSize); err != nil {
		return err
	}
	if need.Size > need.MaxSize {
		return fmt.Errorf("the size %d is above the maximum size %d", need.Size, need.MaxSize)
	}
	return a.requirePages("grow a buffer in place")
}

func (a *Allocator) takeSpan(need Need) (memory, error) {
	span, err := a.pages().NewSpan(need.MaxSize)
	if short, ok := errors.AsType[*pool.Shortage](err); ok {
		// No free makes more addresses.
		return memory{}, fmt.Errorf("reserve addresses for the maximum size of %s: %w", bytesize.Format(need.MaxSize), short.Refusal)
	}
	if err != nil {
		return memory{}, err
	}
	if err := span.Grow(need.Size); err != nil {
		span.Release(nil)
		_ = span.Tidy() // A later call takes back what this one cannot.
		return memory{}, err
	}
	return memory{addr: span.Addr(), size: need.Size, span: span, most: need.MaxSize, forGraphs: need.ForGraphs}, nil
}

// resizeSpanAndUnlock is Resize for a whole owner of memory that stays where it is.
func (b Buffer) resizeSpanAndUnlock(base *entry, size int) error {
	m, a := &base.detail.memory, base.shard.alloc
	switch {
	case size > m.most:
		b.unlock()
		return fmt.Errorf("that is above the buffer's maximum size of %s", bytesize.Format(m.most))
	case size > m.size && b.ReadOnly():
		b.unlock()
		return ErrReadOnly
	case size > m.size:
		more := size - m.size
		b.unlock()
		return b.grow(a, size, more)
	}
	b.entry.end = size
	// Other owners, holds, graphs and calls under way may reach beyond the new end.
	owners := base.detail.keepers
	if base.live {
		owners++
	}
	if owners > 1 || base.refs > 0 || size == m.size {
		b.unlock()
		return nil
	}
	span := m.span
	span.Shrink(size, base.appendLastUses(nil))
	base.shard.resize(m, size)
	base.reportResized()
	base.refs++
	b.unlock()

	a.afterSee()
	_ = span.Tidy() // A later call takes back what this one cannot.
	Ref{base: base}.Release()
	a.dev.freed.Notify()
	return nil
}

func (b Buffer) grow(a *Allocator, size, more int) error {
	if err := a.enter(); err != nil {
		return err
	}
	defer a.exit()
	if err := a.askObservers(more); err != nil {
		return err
	}
	err := b.tryToGrow(size)
	if _, short := errors.AsType[*pool.Shortage](err); short {
		return a.retry(more, func() error { return b.tryToGrow(size) })
	}
	return err
}

// tryToGrow holds a ref for one try only: a Sleep waits for refs, and an evictor may wait for a Sleep.
func (b Buffer) tryToGrow(size int) error {
	base, err := b.lockToResize()
	if err != nil {
		return err
	}
	m := &base.detail.memory
	span := m.span
	base.refs++ // which also keeps the span from shrinking
	b.unlock()

	err = span.Grow(size)

	base.shard.Mu.Lock()
	if err == nil {
		base.shard.resize(m, max(m.size, size))
		base.reportResized()
		if b.entry.gen == b.gen {
			b.entry.end = size
		}
	}
	base.refs--
	base.unlockAndRelease()
	b.Allocator().afterSee()
	return err
}
