package core

import (
	"cmp"
	"slices"

	"github.com/gpumem/gpumem/internal/diag/streamrace"
	"github.com/gpumem/gpumem/internal/mem/pool"
	"github.com/gpumem/gpumem/internal/mem/timeline"
	"github.com/gpumem/gpumem/internal/mem/tlsf"
)

// entry is one owner of memory. All of it but shard is guarded by the shard's lock.
//
// Most entries stay plain: a block of their own shard, with one owner, used on one stream. Those fit one cache line.
// Anything more moves into the detail, which stays with the entry so that it is made only once.
//
// The warm path is bound by cache misses. With 10,000 live buffers, the handles, entries and blocks fill a core's L2
// cache, and a free follows four dependent pointers through them. Caching freed blocks by size does not help with that,
// and reserves up to 5% more.
//
// The entry that was allocated is the base. Those from Retain point at it, and keep it out of the unused list.
type entry struct {
	shard  *shard
	gen    uint64      // raised by Free, which makes every handle stale
	block  *tlsf.Block // while plain; its stamp is the ticket of stream after the last call that named it
	stream *Stream     // that allocated or last moved the memory; may be nil
	ready  uint64      // the ticket of that stream from which others may use the memory
	end    int         // no handle of this owner reaches further into the memory
	detail *detail
	refs   int32 // calls that have checked a handle and not yet queued their work
	class  pool.Class
	flags  entryFlags
	plain  bool
	live   bool // not yet freed by its owner
}

type entryFlags uint8

const (
	reachBits    entryFlags = 3
	usedOnStream entryFlags = 4
)

type detail struct {
	// Of a base.
	memory    memory
	lastCall  uint64     // the ticket of entry.stream after the last call that named the memory
	uses      streamUses // the same for other streams
	keepers   int        // retained owners and holds
	holds     int
	graphs    int  // of the holds
	graphKept bool // it is counted in the shard's graphKept
	moved     bool // by a Resize, whose copy the ready ticket covers
	moving    bool
	fault     error         // why the contents cannot be trusted; every stream that uses them is marked with it
	seen      []*Allocation // one for each observer that has seen the memory
	history   *streamrace.Memory
	slot      *capturedSlot // of a slot that is reserved for graphs

	// Of a retained owner.
	base   *entry
	window int // where the view that was retained ends; -1 if it was a whole buffer
}

// newEntry needs the shard's lock. The caller sets every field that its kind of entry reads.
func (sh *shard) newEntry() *entry {
	last := len(sh.unused) - 1
	if last < 0 {
		return sh.addEntry()
	}
	e := sh.unused[last]
	sh.unused = sh.unused[:last]
	return e
}

func (sh *shard) addEntry() *entry {
	e := sh.fresh.New()
	e.shard = sh
	sh.entries = append(sh.entries, e)
	// Room for all of them now, so that Free allocates nothing, and in lines that no other shard shares.
	sh.unused = slices.Grow(sh.unused, max(len(sh.entries), cacheLine/8))
	return e
}

// startPlain makes a plain entry own a piece of the shard's arena. The caller holds the lock.
func (sh *shard) startPlain(s *Stream, block *tlsf.Block, class pool.Class, size int) Buffer {
	e := sh.newEntry()
	e.block, e.class, e.stream, e.ready, e.end = block, class, s, block.Stamp, size
	e.flags, e.plain, e.live = 0, true, true
	sh.inUse += size
	sh.rounding += pool.Round(size) - size
	sh.allocs++
	return Buffer{entry: e, gen: e.gen, place: ownerBit, size: size}
}

// start makes an entry own any memory, and shows it to the observers.
func (sh *shard) start(s *Stream, m memory) Buffer {
	switch {
	case m.temporary != nil:
		sh = m.temporary.shard
	case m.piece.Arena != &sh.Arena:
		sh = sh.alloc.shared
	}
	sh.Mu.Lock()
	b := sh.startLocked(s, m)
	sh.verify()
	if sh.observation == nil {
		sh.Mu.Unlock()
		return b
	}
	e := b.entry
	e.reportAllocated(m.size, false)
	e.refs++
	sh.Mu.Unlock()

	sh.alloc.afterSee()
	queued := sh.alloc.prepare(s, m)

	sh.Mu.Lock()
	if queued {
		e.noteUse(s)
		e.noteQueued(s)
		e.ready = s.timeline.Ticket()
	}
	e.refs--
	e.unlockAndRelease()
	return b
}

func (sh *shard) startLocked(s *Stream, m memory) Buffer {
	if m.piece.Arena == &sh.Arena && m.temporary == nil {
		return sh.startPlain(s, m.piece.Block, m.piece.Class, m.size)
	}
	e := sh.newEntry()
	e.stream, e.ready, e.end, e.flags, e.live = s, m.ready, m.size, 0, true
	if e.resetDetail().memory = m; m.temporary != nil {
		m.temporary.entry = e
	}
	sh.count(&m, +1)
	sh.allocs++
	return e.handle()
}

func (e *entry) handle() Buffer { return Buffer{entry: e, gen: e.gen, place: ownerBit, size: e.end} }

func (e *entry) resetDetail() *detail {
	if e.detail == nil {
		e.detail = new(detail)
	}
	*e.detail = detail{uses: e.detail.uses.emptied(), window: -1}
	e.plain = false
	return e.detail
}

// expand ends an entry's plain state.
func (e *entry) expand() *detail {
	if e.plain {
		m := e.memory()
		d := e.resetDetail()
		d.memory, d.lastCall = m, m.piece.Block.Stamp
	}
	return e.detail
}

func (e *entry) base() *entry {
	if !e.plain && e.detail.base != nil {
		return e.detail.base
	}
	return e
}

// The methods below are for a base.

func (e *entry) memory() memory {
	if e.plain {
		piece := pool.Piece{Arena: &e.shard.Arena, Block: e.block, Stream: e.reuser(), Class: e.class}
		return memory{addr: e.block.Addr, size: e.end, piece: piece}
	}
	return e.detail.memory
}

// reuser is the stream that may have a plain entry's block back before its work has finished, or nil.
func (e *entry) reuser() *timeline.Timeline {
	if e.stream == nil || !e.shard.ordered {
		return nil
	}
	return e.stream.timeline
}

func (e *entry) addr() uintptr {
	if e.plain {
		return e.block.Addr
	}
	return e.detail.memory.addr
}

func (e *entry) readyMark() timeline.Mark {
	if e.ready == 0 {
		return timeline.Mark{}
	}
	return timeline.Mark{Timeline: e.stream.timeline, Ticket: e.ready}
}

// fail marks every stream that has used the memory, and those that will. The first cause stays.
func (e *entry) fail(cause error) {
	d := e.expand()
	d.fault = cmp.Or(d.fault, cause)
	for _, mark := range e.appendMarks(nil) {
		mark.Timeline.Fail(d.fault)
	}
}

// kept reports whether an owner, a hold or a graph keeps the memory.
func (e *entry) kept() bool { return e.live || !e.plain && e.detail.keepers > 0 }

// unlockAndRelease unlocks the shard, and releases the memory if nothing keeps it any more.
func (e *entry) unlockAndRelease() {
	sh := e.shard
	if !e.plain {
		e.countGraphKept()
	}
	if e.refs > 0 || e.kept() {
		sh.verify()
		sh.Mu.Unlock()
		return
	}
	m, scratch := e.memory(), markLists.Get().(*[]timeline.Mark) //nolint:errcheck,forcetypeassert // All are of this type.
	*scratch = e.appendLastUses((*scratch)[:0])
	sh.count(&m, -1)
	if m.anchors == nil {
		sh.frees++
	}
	seen := sh.reportFreed(e.takeSeen(), false)
	e.expand()
	e.refs = 1 // until the marks are with the strategy, where Sleep can see them
	sh.Mu.Unlock()

	sh.alloc.releaseSeen(seen, m, *scratch)
	markLists.Put(scratch)

	// Only now is the entry unused, which is what Close waits for.
	sh.Mu.Lock()
	e.resetDetail()
	e.block, e.stream, e.refs = nil, nil, 0
	sh.unused = append(sh.unused, e)
	sh.verify()
	sh.Mu.Unlock()
	sh.alloc.dev.freed.Notify()
}
