package core

import (
	"github.com/gpumem/gpumem/internal/driver"
)

// Access is what an operation does to a buffer.
type Access uint8

// The kinds of access.
const (
	Read Access = iota
	Write
)

// Ref keeps a buffer's memory from being released or moved while work on it is being queued.
type Ref struct {
	Addr uintptr // 0 for an empty buffer
	Size int
	Kind driver.Kind

	base   *entry
	stream *Stream // whose call it counts as; may be nil
}

// Acquire checks b, notes that s uses it, and orders s after whatever made the memory usable. On a capturing stream the
// graph keeps the memory, and does both at each launch. Call Release once the work is queued: no later work may touch
// the memory. Do not call Acquire between a timeline's Enter and Exit.
func (b Buffer) Acquire(s *Stream, access Access) (Ref, error) {
	return b.acquire(s, access, reachCall)
}

// AcquireArgument is Acquire for the user's kernel. That does not say which arguments it writes, so read-only buffers
// are let through.
func (b Buffer) AcquireArgument(s *Stream) (Ref, error) { return b.acquire(s, Read, reachKernels) }

func (b Buffer) acquire(s *Stream, access Access, far reach) (Ref, error) {
	if err := b.checkStream(s); err != nil {
		return Ref{}, err
	}
	on, err := s.beginCall()
	if err != nil {
		return Ref{}, err
	}
	base, err := b.lockFor(access)
	if err == nil && !base.claim(on, access == Write || far != reachCall) {
		b.unlock()
		s.EndCall()
		if err := b.leaveGraphMemory(); err != nil {
			return Ref{}, err
		}
		return b.acquire(s, access, far)
	}
	if err != nil {
		s.EndCall()
		return Ref{}, err
	}
	base.refs++
	base.widenReach(far)
	ref := Ref{Addr: b.addrIn(base), Size: b.size, Kind: b.Kind(), base: base, stream: s}
	if on != nil {
		err = on.useAndUnlock(base)
	} else {
		ready := base.noteUse(s)
		if s.races != nil {
			s.races.Use(base.history())
		}
		b.unlock()
		if !ready.Known() && !s.inEngineCapture() {
			err = ready.Precede(s.timeline) // The block's last user may still be queued on the stream that allocated it.
		}
	}
	if err != nil {
		ref.Release()
		return Ref{}, err
	}
	return ref, nil
}

// AcquireUnordered is Acquire for a call that queues no work, and so has no stream.
func (b Buffer) AcquireUnordered() (Ref, error) {
	base, err := b.lock()
	if err != nil {
		return Ref{}, err
	}
	defer b.unlock()
	base.refs++
	return Ref{Addr: b.addrIn(base), Size: b.size, Kind: b.Kind(), base: base}, nil
}

func (b Buffer) lockFor(access Access) (base *entry, err error) {
	if base, err = b.lockAwake(); err == nil && access == Write && b.ReadOnly() {
		b.unlock()
		return nil, ErrReadOnly
	}
	return base, err
}

func (b Buffer) checkStream(s *Stream) error {
	if err := s.Check(); err != nil {
		return err
	}
	if b.entry != nil && b.entry.shard.alloc.dev != s.dev {
		return OtherDeviceError("buffer", b.entry.shard.alloc.dev, s.dev)
	}
	return nil
}

// Release ends the ref. A Free that came in the meantime takes effect now.
func (r Ref) Release() {
	r.base.shard.Mu.Lock()
	if r.stream != nil {
		r.base.endUse(r.stream)
		r.stream.EndCall()
	}
	r.base.refs--
	r.base.unlockAndRelease()
}

// endUse says that a call on s has queued its work on a base. The caller holds the lock.
func (e *entry) endUse(s *Stream) {
	if on := s.branch.Load(); on != nil {
		on.endUse(e)
		return
	}
	e.noteQueued(s)
	e.launchOrder().noteUse(s, e.reach())
}

// Bytes is the memory, for a caller that knows that the CPU may touch it.
func (r Ref) Bytes() []byte { return driver.Bytes(r.Addr, r.Size) }

// Ptr is b's address, for use on s.
func (b Buffer) Ptr(s *Stream) (uintptr, error) {
	if addr := b.plainPtr(s); addr != 0 {
		return addr, nil
	}
	ref, err := b.acquire(s, Read, reachFree)
	if err != nil {
		return 0, err
	}
	ref.Release()
	return ref.Addr, nil
}

// plainPtr is Ptr for a plain entry on its own stream, and otherwise 0. An engine asks that of every buffer.
func (b Buffer) plainPtr(s *Stream) (addr uintptr) {
	e := b.entry
	if e == nil || b.size == 0 || s.Check() != nil || s.Capturing() || s.races != nil {
		return 0
	}
	sh := e.shard
	sh.Mu.Lock()
	if e.gen == b.gen && e.plain && e.stream == s && sh.ordered && !sh.alloc.asleep.Load() && !sh.alloc.gate.isShut() {
		e.flags = usedOnStream | entryFlags(reachFree)
		addr = e.block.Addr + uintptr(b.Offset())
	}
	sh.Mu.Unlock()
	return addr
}
