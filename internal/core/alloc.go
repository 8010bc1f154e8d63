package core

import (
	"errors"
	"slices"
	"sync"

	"github.com/gpumem/gpumem/internal/mem/pool"
	"github.com/gpumem/gpumem/internal/mem/timeline"
)

// markLists keeps Free from making garbage: a list that goes through an interface cannot stay on the stack.
var markLists = sync.Pool{New: func() any { return new([]timeline.Mark) }}

// AllocWarm is Alloc when an arena has the memory at hand, and otherwise returns the zero Buffer.
func (a *Allocator) AllocWarm(s *Stream, size int) Buffer {
	if a == nil || s == nil || uint(size-1) >= MaxSize {
		return Buffer{}
	}
	sh := s.shardOf(a)
	if sh == nil || a.dev.latch.Err() != nil || s.Capturing() {
		return Buffer{}
	}
	if !sh.HasOwn(size) {
		return sh.allocShared(s, size, false)
	}
	var b Buffer
	sh.Mu.Lock()
	if sh.warm == s {
		if block, class := sh.Take(pool.Round(size)); block != nil {
			b = sh.startPlain(s, block, class, size)
		}
	}
	sh.verify()
	sh.Mu.Unlock()
	return b
}

// allocShared is AllocWarm or allocObserved for a block of the shared arena. sh is the stream's shard.
func (sh *shard) allocShared(s *Stream, size int, observed bool) (b Buffer) {
	shared := sh.alloc.shared
	if !sh.LockShared(&shared.Arena) {
		return Buffer{}
	}
	if w := shared.observation; !shared.closed && (w == nil || observed && !w.slow) {
		if block, class := shared.TakeShared(pool.Round(size), s.timeline); block != nil {
			if b = shared.startPlain(s, block, class, size); w != nil {
				b.entry.reportAllocated(size, false)
			}
		}
	}
	shared.verify()
	shared.Mu.Unlock()
	return b
}

// Alloc returns size bytes for use in the order of s. It waits at most MaxWait for memory that is pending.
func (a *Allocator) Alloc(s *Stream, size int) (Buffer, error) {
	if b := a.AllocWarm(s, size); !b.IsZero() {
		return b, nil
	}
	return Alloc(s, Need{From: a, Size: size})
}

// Alloc is Allocator.Alloc for any need.
func Alloc(s *Stream, need Need) (Buffer, error) {
	a := need.From
	if b := a.allocObserved(s, need); !b.IsZero() {
		return b, nil
	}
	if err := a.enter(); err != nil {
		return Buffer{}, err
	}
	defer a.exit()
	sh, m, err := a.obtain(s, need)
	if err != nil {
		return Buffer{}, err
	}
	return sh.start(s, m), nil
}

// obtain gets memory that no entry owns yet. The caller has entered a.
func (a *Allocator) obtain(s *Stream, need Need) (*shard, memory, error) {
	sh, err := a.checkNeed(s, need)
	if err == nil {
		err = a.askObservers(need.Size)
	}
	if err != nil {
		return nil, memory{}, err
	}
	a.awaitOutgrown(a.ctx, s, need.Size)
	m, err := a.takeOrRetry(sh, s, need)
	return sh, m, err
}

func (a *Allocator) takeOrRetry(sh *shard, s *Stream, need Need) (memory, error) {
	m, err := a.take(sh, s, need)
	if _, short := errors.AsType[*pool.Shortage](err); short {
		return a.takeWithRetries(sh, s, need)
	}
	return m, err
}

// takeWithRetries is apart because its closure would make every slow allocation allocate.
func (a *Allocator) takeWithRetries(sh *shard, s *Stream, need Need) (m memory, err error) {
	err = a.retry(need.Size, func() (err error) {
		m, err = a.take(sh, s, need)
		return err
	})
	return m, err
}

// checkNeed checks a need, and finds the shard that its entry will live in.
func (a *Allocator) checkNeed(s *Stream, need Need) (*shard, error) {
	err := CheckSize("the size", need.Size)
	if err == nil && need.MaxSize != 0 {
		err = a.checkGrowable(need)
	}
	if err == nil && a.asleep.Load() {
		err = ErrAsleep
	}
	if err != nil {
		return nil, err
	}
	return a.shardFor(s)
}

// take is one try, which never waits for a stream.
func (a *Allocator) take(sh *shard, s *Stream, need Need) (memory, error) {
	switch {
	case need.MaxSize > 0:
		return a.takeSpan(need)
	case need.Size == 0:
		return memory{}, nil
	case sh != a.shared && s.Capturing():
		return a.takeTemporary(sh, s, need.Size)
	}
	return a.strategy.alloc(sh, s, need.Size)
}

// putBack frees memory that no entry has owned.
func (a *Allocator) putBack(s *Stream, m memory) {
	a.free(m, slices.DeleteFunc([]timeline.Mark{m.readyMark(s)}, timeline.Mark.Known))
}

func (a *Allocator) free(m memory, marks []timeline.Mark) {
	switch {
	case m.span != nil:
		m.span.Release(marks)
	case m.temporary != nil:
		m.temporary.free(m.piece, marks)
	case m.anchors != nil:
		m.anchors.dissolve(marks)
	case m.size > 0 || m.release != nil:
		a.strategy.free(m, marks)
	}
}

// Free gives up an owner's share. It never waits for a stream.
func (b Buffer) Free() error {
	e := b.entry
	if e == nil {
		return nil
	}
	sh := e.shard
	sh.Mu.Lock()
	if e.gen != b.gen || b.place&ownerBit == 0 || !e.plain || e.refs != 0 || e.stream != sh.stream && !sh.IsShared() {
		return b.freeAndUnlock()
	}
	e.gen++
	e.live = false
	var lastUse timeline.Mark
	fence := false
	if e.block.Stamp != 0 || e.flags != 0 {
		lastUse, fence = timeline.Mark{Timeline: e.reuser(), Ticket: e.ownTicket()}, sh.WantsFence(e.end)
	}
	sh.Put(e.block, e.class, lastUse.Timeline, lastUse.Ticket)
	sh.inUse -= e.end
	sh.rounding -= pool.Round(e.end) - e.end
	sh.frees++
	sh.unused = append(sh.unused, e)
	sh.verify()
	sh.Mu.Unlock()
	if fence {
		lastUse.FenceFree()
	}
	sh.alloc.dev.freed.Notify()
	return nil
}

func (b Buffer) freeAndUnlock() error {
	e, sh := b.entry, b.entry.shard
	if e.gen != b.gen {
		sh.Mu.Unlock()
		return b.errStale()
	}
	if !b.IsOwner() {
		sh.Mu.Unlock()
		return ErrNotOwner
	}
	e.gen++
	e.live = false
	base := e.base()
	if base != e {
		base.detail.keepers--
		sh.unused = append(sh.unused, e)
	}
	base.unlockAndRelease()
	return nil
}

// AllocIdle returns memory on which no work is queued, and that is reused only once its own work has finished.
// It is for GPU memory that the CPU writes too, where stream order is not enough.
func (a *Allocator) AllocIdle(size int) (Buffer, error) {
	if err := a.enter(); err != nil {
		return Buffer{}, err
	}
	defer a.exit()
	if err := errors.Join(CheckSize("the size", size), a.dev.latch.Err()); err != nil {
		return Buffer{}, err
	}
	if err := a.askObservers(size); err != nil {
		return Buffer{}, err
	}
	m, err := a.takeOrRetry(a.shared, nil, Need{Size: size})
	if err != nil {
		return Buffer{}, err
	}
	return a.shared.start(nil, m), nil
}
