package core

import (
	"fmt"
	"slices"
	"time"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/mem/timeline"
	"github.com/gpumem/gpumem/internal/sys/spin"
)

// Resize changes an owner's length and keeps its contents. Beyond the capacity it moves them in the order of s.
func (b Buffer) Resize(s *Stream, size int) (Buffer, error) {
	if err := CheckSize("the size", size); err != nil {
		return Buffer{}, err
	}
	if err := b.checkStream(s); err != nil {
		return Buffer{}, err
	}
	fits, err := b.resizeInPlace(size)
	if err == nil && !fits {
		err = b.move(s, size)
	}
	if err != nil {
		return Buffer{}, err
	}
	return b.Prefix(size), nil
}

// lockToResize is lockOwner for an owner whose memory is there.
func (b Buffer) lockToResize() (base *entry, err error) {
	if base, err = b.lockOwner(); err != nil {
		return nil, err
	}
	switch {
	case !b.IsOwner():
		err = ErrNotOwner
	case base.shard.alloc.asleep.Load():
		err = ErrAsleep
	default:
		base.expand() // a plain entry has one number for both length and capacity
		return base, nil
	}
	b.unlock()
	return nil, err
}

// resizeInPlace reports false with no error when a move would be allowed.
func (b Buffer) resizeInPlace(size int) (fits bool, err error) {
	base, err := b.lockToResize()
	if err != nil {
		return false, err
	}
	if b.Offset()+size > b.entry.end { // b.size is out of date if the buffer has been resized since.
		base.shard.alloc.EndPromise()
	}
	if base.detail.memory.span != nil && !b.partial() {
		return true, b.resizeSpanAndUnlock(base, size)
	}
	defer b.unlock()
	capacity := b.capIn(base)
	switch {
	case size <= capacity:
		b.entry.end = b.Offset() + size
		return true, nil
	case b.partial():
		return false, fmt.Errorf("%w, and a retained one cannot grow past its %d bytes", ErrNotOwner, capacity)
	case b.ReadOnly():
		return false, ErrReadOnly
	case b.entry.shard.alloc.role == roleInternal:
		return false, fmt.Errorf("%w: wrapped memory cannot grow past its %s", driver.ErrOutOfMemory, bytesize.Format(capacity))
	}
	return false, base.errIfHeld()
}

func (e *entry) errIfHeld() error {
	if e.detail.holds > 0 || e.detail.memory.temporary.inCapture() {
		return fmt.Errorf("%w: a Hold, an export or a graph keeps the memory where it is", ErrBusy)
	}
	return nil
}

func (b Buffer) move(s *Stream, size int) error {
	if err := s.BeginUncapturedCall("a Resize that moves"); err != nil {
		return err
	}
	defer s.EndCall()
	a := b.entry.shard.alloc
	if err := a.enter(); err != nil {
		return err
	}
	defer a.exit()
	b.awaitLastMove()
	_, fresh, err := a.obtain(s, Need{Size: size})
	if err != nil {
		return err
	}
	base, err := b.beginMove()
	if err != nil {
		a.putBack(s, fresh)
		return err
	}
	// While it is moving, nobody else reads or writes the base's memory or uses.
	old, users := base.memory(), append(base.appendMarks(nil), base.readyMark())
	users = slices.DeleteFunc(users, timeline.Mark.Known)
	grows := old.size < size // a Resize on another goroutine may have been first
	if grows {
		a.prepare(s, fresh)
		err = s.copyAfter(users, a.cfg.Kind, fresh, old)
	}
	copied := s.timeline.Now()

	var seen []*Allocation
	base.shard.Mu.Lock()
	base.launchOrder().noteUse(s, reachCall)
	if err == nil && grows {
		base.shard.count(&old, -1)
		base.shard.count(&fresh, +1)
		base.detail.memory, base.detail.moved = fresh, true
		base.takeOver(s, copied.Ticket)
		seen = base.reportMoved()
		base.noteMove(s)
	} else {
		old, users = fresh, nil
		base.noteUse(s)
		base.noteQueued(s)
	}
	if err == nil && b.entry.gen == b.gen {
		b.entry.end = size
	}
	base.detail.moving = false
	b.unlock()

	a.releaseSeen(seen, old, append(users, copied))
	Ref{base: base}.Release()
	a.dev.freed.Notify()
	return err
}

// beginMove waits for the calls that are still queueing work on the old address, and then keeps new ones out. It
// does not keep them out while it waits, because two calls that each acquire two buffers could then block each other.
func (b Buffer) beginMove() (*entry, error) {
	deadline := time.Now().Add(max(b.entry.shard.alloc.cfg.MaxWait, 100*time.Millisecond))
	for waits := 0; ; waits++ {
		base, err := b.lockToResize()
		if err != nil {
			return nil, err
		}
		if err = base.errIfHeld(); err == nil && base.refs == 0 {
			base.detail.moving = true
			base.refs++
			b.unlock()
			return base, nil
		}
		b.unlock()
		if err != nil {
			return nil, err
		}
		if time.Now().After(deadline) {
			return nil, fmt.Errorf("%w: another call, such as an Upload or a Download, is still using the memory", ErrBusy)
		}
		spin.BackOff(waits)
	}
}

func (s *Stream) copyAfter(marks []timeline.Mark, kind driver.Kind, dst, src memory) error {
	if err := s.timeline.Follow(marks); err != nil {
		return err
	}
	return s.copyBytes(dst.addr, src.addr, src.size, DirectionOf(kind, kind))
}
