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
// The warm path is bound by cache misses. With 10,000 live buffers, the handles, entries and blocks fill a core's L2 cache, and a free follows four dependent
// pointers through them. Caching freed blocks by size does not help with that, and reserves up to 5% more.
//
// The entry that was allocated is the base. Those from Retain point at it, and keep it out of the unused list.
type entry struct {
	shard  *shard
	gen    uint64      // raised by Free, which makes every handle stale
	block  *tlsf.Block // while plain
	stream *Stream     // that allocated or last moved the memory; may be nil
	ready  uint64      // the ticket of that stream from which others may use the memory
	end    int         // no handle of this owner reaches further into the memory
	detail *detail
	refs   int32 // calls that have checked a handle and not yet queued their work
	class  pool.Class
	used   bool // on stream
	plain  bool
	live   bool // not yet freed by its owner
}

type detail struct {
	// Of a base.
	memory  memory
	uses    []*timeline.Timeline // streams other than entry.stream
	keepers int                  // retained owners and holds
	holds   int
	moving  bool
	fault   error         // why the contents cannot be trusted; every stream that uses them is marked with it
	seen    []*Allocation // one for each observer that has seen the memory
	history *streamrace.Memory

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
func (sh *shard) startPlain(s *Stream, piece pool.Piece, size int, ready uint64) Buffer {
	e := sh.newEntry()
	e.block, e.class, e.stream, e.ready, e.end = piece.Block, piece.Class, s, ready, size
	e.used, e.plain, e.live = false, true, true
	sh.inUse += size
	sh.allocs++
	return Buffer{entry: e, gen: e.gen, place: ownerBit, size: size}
}

// start makes an entry own any memory, and shows it to the observers.
func (sh *shard) start(s *Stream, m memory) Buffer {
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
		e.used, e.ready = true, s.timeline.Ticket()
	}
	e.refs--
	e.unlockAndRelease()
	return b
}

func (sh *shard) startLocked(s *Stream, m memory) Buffer {
	if m.piece.Arena == &sh.Arena {
		return sh.startPlain(s, m.piece, m.size, m.ready)
	}
	e := sh.newEntry()
	e.stream, e.ready, e.end, e.used, e.live = s, m.ready, m.size, false, true
	e.resetDetail().memory = m
	sh.inUse += m.size
	sh.allocs++
	return e.handle()
}

func (e *entry) handle() Buffer { return Buffer{entry: e, gen: e.gen, place: ownerBit, size: e.end} }

func (e *entry) resetDetail() *detail {
	if e.detail == nil {
		e.detail = new(detail)
	}
	*e.detail = detail{uses: e.detail.uses[:0], window: -1}
	e.plain = false
	return e.detail
}

// expand ends an entry's plain state.
func (e *entry) expand() *detail {
	if e.plain {
		m := e.memory()
		e.resetDetail().memory = m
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
		return memory{addr: e.block.Addr, size: e.end, piece: pool.Piece{Arena: &e.shard.Arena, Block: e.block, Class: e.class}}
	}
	return e.detail.memory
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

// noteUse remembers that s touches the memory, and returns what s must wait for first.
func (e *entry) noteUse(s *Stream) timeline.Mark {
	if !e.plain && e.detail.fault != nil {
		s.timeline.Fail(e.detail.fault)
	}
	if s == e.stream {
		e.used = true
		return timeline.Mark{}
	}
	d := e.expand()
	if !slices.Contains(d.uses, s.timeline) {
		// A buffer that outlives many streams must not collect them all.
		if len(d.uses) == cap(d.uses) {
			d.uses = slices.DeleteFunc(d.uses, (*timeline.Timeline).Ended)
		}
		d.uses = append(d.uses, s.timeline)
	}
	return e.readyMark()
}

// appendMarks adds the present moment of every stream that has used the memory.
func (e *entry) appendMarks(marks []timeline.Mark) []timeline.Mark {
	if e.used {
		marks = append(marks, e.stream.timeline.Now())
	}
	if !e.plain {
		for _, line := range e.detail.uses {
			marks = append(marks, line.Now())
		}
	}
	return marks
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
	if e.refs > 0 || e.kept() {
		sh.verify()
		sh.Mu.Unlock()
		return
	}
	m, scratch := e.memory(), markLists.Get().(*[]timeline.Mark) //nolint:errcheck,forcetypeassert // All are of this type.
	*scratch = e.appendMarks((*scratch)[:0])
	sh.inUse -= m.size
	sh.frees++
	seen := sh.reportFreed(e.takeSeen(), false)
	e.refs = 1 // until the marks are with the strategy, where Sleep can see them
	sh.Mu.Unlock()

	sh.alloc.releaseSeen(seen, m, *scratch)
	markLists.Put(scratch)

	// Only now is the entry unused, which is what Close waits for.
	sh.Mu.Lock()
	e.expand().memory, e.refs = memory{}, 0
	sh.unused = append(sh.unused, e)
	sh.verify()
	sh.Mu.Unlock()
	sh.alloc.dev.freed.Notify()
}
