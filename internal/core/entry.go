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
// Most records stay plain: a block of their own shard, with one owner, used on one stream. Those fit one cache line.
// Anything more moves into the detail, which stays with the record so that it is made only once.
//
// The record that was allocated is the base. Those from Retain point at it, and keep it out of the unused list.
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
	uses    []*timeline.Timeline // streams other than record.stream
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

// newEntry needs the shard's lock. The caller sets every field that its kind of record reads.
func (sh *shard) newEntry() *entry {
	last := len(sh.unused) - 1
	if last < 0 {
		return sh.addEntry()
	}
	r := sh.unused[last]
	sh.unused = sh.unused[:last]
	return r
}

func (sh *shard) addEntry() *entry {
	r := sh.fresh.New()
	r.shard = sh
	sh.entries = append(sh.entries, r)
	// Room for all of them now, so that Free allocates nothing, and in lines that no other shard shares.
	sh.unused = slices.Grow(sh.unused, max(len(sh.entries), cacheLine/8))
	return r
}

// startPlain makes a plain record own a piece of the shard's arena. The caller holds the lock.
func (sh *shard) startPlain(s *Stream, piece pool.Piece, size int, ready uint64) Buffer {
	r := sh.newEntry()
	r.block, r.class, r.stream, r.ready, r.end = piece.Block, piece.Class, s, ready, size
	r.used, r.plain, r.live = false, true, true
	sh.inUse += size
	sh.allocs++
	return Buffer{entry: r, gen: r.gen, place: ownerBit, size: size}
}

// start makes an entry own any memory, and shows it to the observers.
func (sh *shard) start(s *Stream, m memory) Buffer {
	sh.Mu.Lock()
	b := sh.startLocked(s, m)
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
	r := sh.newEntry()
	r.stream, r.ready, r.end, r.used, r.live = s, m.ready, m.size, false, true
	r.resetDetail().memory = m
	sh.inUse += m.size
	sh.allocs++
	return r.handle()
}

func (r *entry) handle() Buffer { return Buffer{entry: r, gen: r.gen, place: ownerBit, size: r.end} }

func (r *entry) resetDetail() *detail {
	if r.detail == nil {
		r.detail = new(detail)
	}
	*r.detail = detail{uses: r.detail.uses[:0], window: -1}
	r.plain = false
	return r.detail
}

// expand ends a record's plain state.
func (r *entry) expand() *detail {
	if r.plain {
		m := r.memory()
		r.resetDetail().memory = m
	}
	return r.detail
}

func (r *entry) base() *entry {
	if !r.plain && r.detail.base != nil {
		return r.detail.base
	}
	return r
}

// The methods below are for a base.

func (r *entry) memory() memory {
	if r.plain {
		return memory{addr: r.block.Addr, size: r.end, piece: pool.Piece{Arena: &r.shard.Arena, Block: r.block, Class: r.class}}
	}
	return r.detail.memory
}

func (r *entry) addr() uintptr {
	if r.plain {
		return r.block.Addr
	}
	return r.detail.memory.addr
}

func (r *entry) readyMark() timeline.Mark {
	if r.ready == 0 {
		return timeline.Mark{}
	}
	return timeline.Mark{Timeline: r.stream.timeline, Ticket: r.ready}
}

// noteUse remembers that s touches the memory, and returns what s must wait for first.
func (r *entry) noteUse(s *Stream) timeline.Mark {
	if !r.plain && r.detail.fault != nil {
		s.timeline.Fail(r.detail.fault)
	}
	if s == r.stream {
		r.used = true
		return timeline.Mark{}
	}
	d := r.expand()
	if !slices.Contains(d.uses, s.timeline) {
		// A buffer that outlives many streams must not collect them all.
		if len(d.uses) == cap(d.uses) {
			d.uses = slices.DeleteFunc(d.uses, (*timeline.Timeline).Ended)
		}
		d.uses = append(d.uses, s.timeline)
	}
	return r.readyMark()
}

// appendMarks adds the present moment of every stream that has used the memory.
func (r *entry) appendMarks(marks []timeline.Mark) []timeline.Mark {
	if r.used {
		marks = append(marks, r.stream.timeline.Now())
	}
	if !r.plain {
		for _, line := range r.detail.uses {
			marks = append(marks, line.Now())
		}
	}
	return marks
}

// fail marks every stream that has used the memory, and those that will. The first cause stays.
func (r *entry) fail(cause error) {
	d := r.expand()
	d.fault = cmp.Or(d.fault, cause)
	for _, mark := range r.appendMarks(nil) {
		mark.Timeline.Fail(d.fault)
	}
}

// kept reports whether an owner, a hold or a graph keeps the memory.
func (r *entry) kept() bool { return r.live || !r.plain && r.detail.keepers > 0 }

// unlockAndRelease unlocks the shard, and releases the memory if nothing keeps it any more.
func (r *entry) unlockAndRelease() {
	sh := r.shard
	if r.refs > 0 || r.kept() {
		sh.Mu.Unlock()
		return
	}
	m, scratch := r.memory(), markLists.Get().(*[]timeline.Mark) //nolint:errcheck,forcetypeassert // All are of this type.
	*scratch = r.appendMarks((*scratch)[:0])
	sh.inUse -= m.size
	sh.frees++
	seen := sh.reportFreed(r.takeSeen(), false)
	r.refs = 1 // until the marks are with the strategy, where Sleep can see them
	sh.Mu.Unlock()

	sh.alloc.releaseSeen(seen, m, *scratch)
	markLists.Put(scratch)

	// Only now is the record unused, which is what Close waits for.
	sh.Mu.Lock()
	r.expand().memory, r.refs = memory{}, 0
	sh.unused = append(sh.unused, r)
	sh.Mu.Unlock()
	sh.alloc.dev.freed.Notify()
}
