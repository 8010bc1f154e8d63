package core

import (
	"fmt"
	"sync"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/mem/timeline"
	"github.com/gpumem/gpumem/internal/sys/spin"
)

// Buffer is a checked handle to bytes. It is four words, so that it travels in registers.
type Buffer struct {
	entry *entry
	gen   uint64
	place uint64 // the offset in the memory, under the flag bits
	size  int
}

const (
	ownerBit = 1 << (63 - iota)
	readOnlyBit
	flagBits = ownerBit | readOnlyBit
)

// IsZero reports whether b was never allocated.
func (b Buffer) IsZero() bool { return b.entry == nil }

// IsOwner is false for a view.
func (b Buffer) IsOwner() bool { return b.place&ownerBit != 0 }

// ReadOnly reports whether writes through b are refused.
func (b Buffer) ReadOnly() bool { return b.place&readOnlyBit != 0 }

// Len is the length that b was made with.
func (b Buffer) Len() int { return b.size }

// Offset is where b starts in its memory.
func (b Buffer) Offset() int { return int(b.place &^ flagBits) }

// Kind is GPU for the zero Buffer.
func (b Buffer) Kind() driver.Kind {
	if b.entry == nil {
		return driver.GPU
	}
	return b.entry.shard.alloc.cfg.Kind
}

// Allocator is where b came from; for wrapped memory, one that is internal.
func (b Buffer) Allocator() *Allocator {
	if b.entry == nil {
		return nil
	}
	return b.entry.shard.alloc
}

// AsReadOnly is the same owner or view, refusing writes.
func (b Buffer) AsReadOnly() Buffer {
	b.place |= readOnlyBit
	return b
}

// Prefix is the same owner or view, cut to size bytes, which the caller has checked.
func (b Buffer) Prefix(size int) Buffer {
	b.size = size
	return b
}

func (b Buffer) errStale() error {
	if a := b.entry.shard.alloc; a.gate.isShut() {
		return a.errClosed()
	}
	return ErrFreed
}

// lockOwner checks that b's owner is live. On success the shard is locked.
func (b Buffer) lockOwner() (base *entry, err error) {
	e := b.entry
	if e == nil {
		return nil, errNoBuffer
	}
	for waits := 0; ; waits++ {
		e.shard.Mu.Lock()
		if e.gen != b.gen || e.shard.alloc.gate.isShut() {
			e.shard.Mu.Unlock()
			return nil, b.errStale()
		}
		if base = e.base(); base.plain || !base.detail.moving {
			return base, nil
		}
		e.shard.Mu.Unlock()
		spin.BackOff(waits)
	}
}

// lock is lockOwner, and checks b's bounds too.
func (b Buffer) lock() (base *entry, err error) {
	if base, err = b.lockOwner(); err != nil {
		return nil, err
	}
	if end, limit := b.Offset()+b.size, b.entry.end; end > limit {
		b.unlock()
		return nil, fmt.Errorf("the handle reaches byte %d of a buffer that has been resized to %d; use the result of Resize", end, limit)
	}
	return base, nil
}

// lockAwake is lock, for a caller that is going to touch the memory.
func (b Buffer) lockAwake() (base *entry, err error) {
	if base, err = b.lock(); err == nil && base.shard.alloc.asleep.Load() {
		b.unlock()
		return nil, ErrAsleep
	}
	return base, err
}

func (b Buffer) unlock() { b.entry.shard.Mu.Unlock() }

// Addr checks b and returns its present address, noting no use.
func (b Buffer) Addr() (uintptr, error) {
	base, err := b.lock()
	if err != nil {
		return 0, err
	}
	defer b.unlock()
	return b.addrIn(base), nil
}

func (b Buffer) addrIn(base *entry) uintptr {
	if b.size == 0 {
		return 0
	}
	return base.addr() + uintptr(b.Offset())
}

// Cap is the length up to which Resize keeps the address. It is 0 for a stale handle.
func (b Buffer) Cap() int {
	base, err := b.lockOwner()
	if err != nil {
		return 0
	}
	defer b.unlock()
	return b.capIn(base)
}

func (b Buffer) capIn(base *entry) int {
	switch {
	case !b.IsOwner():
		return b.size
	case b.partial():
		return b.entry.detail.window - b.Offset()
	}
	m := base.memory()
	return max(m.size, m.most)
}

// partial reports whether b's owner came from retaining a view. The caller holds the lock.
func (b Buffer) partial() bool { return !b.entry.plain && b.entry.detail.window >= 0 }

// Stream is the stream that allocated or last moved the memory, or nil.
func (b Buffer) Stream() *Stream {
	base, err := b.lockOwner()
	if err != nil {
		return nil
	}
	defer b.unlock()
	return base.stream
}

// Slice is a view.
func (b Buffer) Slice(offset, size int) (Buffer, error) {
	if _, err := b.Addr(); err != nil {
		return Buffer{}, err
	}
	switch {
	case offset < 0:
		return Buffer{}, fmt.Errorf("the offset %d is negative", offset)
	case size < 0:
		return Buffer{}, fmt.Errorf("the size %d is negative", size)
	case offset > b.size || size > b.size-offset:
		return Buffer{}, fmt.Errorf("%d bytes at offset %d are past the end of a buffer of %d", size, offset, b.size)
	}
	b.place, b.size = b.place&^ownerBit+uint64(offset), size
	return b, nil
}

// Bytes does not wait for queued work.
func (b Buffer) Bytes() ([]byte, error) {
	base, err := b.lock()
	if err != nil {
		return nil, err
	}
	defer b.unlock()
	if b.Kind() == driver.GPU {
		return nil, ErrNotHostVisible
	}
	base.widenReach(reachRuns)
	return driver.Bytes(b.addrIn(base), b.size), nil
}

// Retain makes another owner of b's bytes.
func (b Buffer) Retain() (Buffer, error) {
	base, err := b.lock()
	if err != nil {
		return Buffer{}, err
	}
	defer b.unlock()
	base.expand().keepers++
	e := base.shard.newEntry()
	e.end, e.live = b.Offset()+b.size, true
	e.resetDetail().base = base
	if !b.IsOwner() || b.partial() {
		e.detail.window = e.end
	}
	return Buffer{entry: e, gen: e.gen, place: b.place | ownerBit, size: b.size}, nil
}

// Hold keeps the memory where it is until release is called.
func (b Buffer) Hold() (release func(), err error) {
	if b.entry == nil {
		return nil, errNoBuffer
	}
	if b.outlivedCaptureUnused() {
		if err := b.leaveGraphMemory(); err != nil {
			return nil, err
		}
	}
	a := b.entry.shard.alloc
	a.addHolds(1) // before the check, so that a Close either sees the hold or fails the check
	base, err := b.lockAwake()
	if err != nil {
		a.addHolds(-1)
		return nil, err
	}
	d := base.expand()
	d.keepers++
	d.holds++
	base.widenReach(reachFree)
	b.unlock()
	return sync.OnceFunc(func() {
		base.shard.Mu.Lock()
		d.keepers--
		d.holds--
		base.unlockAndRelease()
		a.addHolds(-1)
	}), nil
}

func (a *Allocator) addHolds(n int) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.holds += n
}

// Handle is a Buffer that cannot be compared, from which the root package defines its own.
type Handle struct {
	_ [0]func()
	b Buffer
}

// Handle wraps b.
func (b Buffer) Handle() Handle { return Handle{b: b} }

// Pointer unwraps h without a copy.
func (h *Handle) Pointer() *Buffer { return &h.b }

// Buffer unwraps h.
func (h Handle) Buffer() Buffer { return h.b }

// Kept reports whether a Hold or a retained owner would keep b's memory alive past b's Free.
func (b Buffer) Kept() bool {
	base, err := b.lockOwner()
	if err != nil {
		return false
	}
	defer b.unlock()
	return !base.plain && base.detail.keepers > 0
}

// Marks is the present moment of every stream that has used b's memory. It makes no driver call.
func (b Buffer) Marks() []timeline.Mark {
	base, err := b.lockOwner()
	if err != nil {
		return nil
	}
	defer b.unlock()
	return base.appendMarks(nil)
}

// Fail marks every stream that has used b's memory, or that uses it later.
func (b Buffer) Fail(cause error) {
	if base, err := b.lockOwner(); err == nil {
		defer b.unlock()
		base.fail(cause)
	}
}
