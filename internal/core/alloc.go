package core

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/pool"
	"github.com/gpumem/gpumem/internal/timeline"
)

// markLists keeps Free from making garbage: a list that goes through an interface cannot stay on the stack.
var markLists = sync.Pool{New: func() any { return new([]timeline.Mark) }}

// AllocWarm is Alloc when the stream's arena has the memory at hand, and otherwise returns the zero Buffer.
func (a *Allocator) AllocWarm(s *Stream, size int) Buffer {
	if a == nil || s == nil || uint(size-1) >= MaxSize {
		return Buffer{}
	}
	sh := s.shardOf(a)
	if sh == nil || a.dev.latch.Err() != nil {
		return Buffer{}
	}
	var b Buffer
	sh.Mu.Lock()
	if sh.stream == s {
		if piece := sh.Take(pool.Round(size)); piece.Block != nil {
			b = sh.startPlain(s, piece, size, piece.Block.Stamp)
		}
	}
	sh.Mu.Unlock()
	return b
}

// Alloc returns size bytes for use in the order of s. It waits at most MaxWait for memory that is pending.
func (a *Allocator) Alloc(s *Stream, size int) (Buffer, error) {
	if b := a.AllocWarm(s, size); !b.IsZero() {
		return b, nil
	}
	if err := a.enter(); err != nil {
		return Buffer{}, err
	}
	defer a.exit()
	sh, m, err := a.obtain(s, size)
	if err != nil {
		return Buffer{}, err
	}
	return sh.start(s, m), nil
}

// obtain gets memory that no record owns yet. The caller has entered a.
func (a *Allocator) obtain(s *Stream, size int) (*shard, memory, error) {
	if err := CheckSize("the size", size); err != nil {
		return nil, memory{}, err
	}
	sh, err := a.shardFor(s)
	if err != nil || size == 0 {
		return sh, memory{}, err
	}
	m, err := a.strategy.alloc(sh, s, size)
	if err != nil && errors.Is(err, driver.ErrOutOfMemory) {
		m, err = a.retry(sh, s, size)
	}
	if err != nil {
		a.mu.Lock()
		a.failures++
		a.mu.Unlock()
	}
	return sh, m, err
}

// retry waits for pending memory while that may help. The wait is bounded because the work in the way may itself be
// waiting for the caller.
func (a *Allocator) retry(sh *shard, s *Stream, size int) (memory, error) {
	ctx, cancel := context.WithTimeout(a.life, a.cfg.MaxWait)
	defer cancel()
	wake := make(chan struct{}, 1)
	defer a.dev.freed.Watch(wake)()
	for round, refusals := 0, 0; ; round++ {
		m, err := a.strategy.alloc(sh, s, size)
		var short *pool.Shortage
		if !errors.As(err, &short) {
			return m, err
		}
		if ctx.Err() != nil {
			return memory{}, a.outOfMemory(size, short)
		}
		if !short.Hopeful() || !a.couldFit(size, short) {
			if refusals++; isFinal(refusals, wake) {
				return memory{}, a.outOfMemory(size, short)
			}
			continue
		}
		refusals = 0
		pace(round)
		err = timeline.AwaitAny(ctx, short.Marks, wake)
		if a.life.Err() != nil {
			return memory{}, a.errClosed()
		}
		if err != nil && ctx.Err() == nil {
			return memory{}, err
		}
	}
}

// isFinal reports whether to believe the last of several refusals in a row. An attempt does not see all of an
// allocator at one moment, so it can miss memory that changes hands meanwhile.
func isFinal(refusals int, wake <-chan struct{}) bool {
	select {
	case <-wake:
		return refusals >= 16 // On a busy device something is always being freed.
	default:
		return refusals >= 2
	}
}

// pace keeps a waiter that every free on the device wakes from taking a whole processor.
func pace(round int) {
	if round > 64 {
		time.Sleep(200 * time.Microsecond)
	}
}

// couldFit reports whether size bytes would fit if all that is freed were usable.
func (a *Allocator) couldFit(size int, short *pool.Shortage) bool {
	most := a.account.Limit()
	if short.Refusal != nil {
		reserved := a.meter.Used() // first, so that a release in between counts twice rather than not at all
		if free := a.deviceFree(); free >= 0 {
			most = min(most, reserved+free)
		}
	}
	return a.usage().InUse+size <= most
}

// deviceFree is -1 where the device's free memory is unknown or beside the point.
func (a *Allocator) deviceFree() int {
	if a.cfg.Kind != driver.GPU || a.cfg.Resource != nil {
		return -1
	}
	free, err := a.dev.drv.Available()
	if err != nil {
		return -1
	}
	return free
}

func (a *Allocator) outOfMemory(size int, short *pool.Shortage) error {
	if err := a.dev.latch.Err(); err != nil {
		return err
	}
	usage := a.usage()
	return &OutOfMemory{
		Requested: size, InUse: usage.InUse, Reserved: usage.Reserved, Limit: a.meter.Limit(), Pending: short.Pending,
		DeviceFree: a.deviceFree(), Buffers: usage.Allocs - usage.Frees, Refusal: short.Refusal, PageSize: a.cfg.PageSize,
	}
}

func (a *Allocator) free(m memory, marks []timeline.Mark) {
	if m.size > 0 || m.release != nil {
		a.strategy.free(m, marks)
	}
}

// Free gives up an owner's share. It never waits for a stream.
func (b Buffer) Free() error {
	r := b.rec
	if r == nil {
		return nil
	}
	sh := r.shard
	sh.Mu.Lock()
	if r.gen != b.gen || b.place&ownerBit == 0 || !r.plain || r.pins != 0 || r.used && r.stream != sh.stream {
		return b.freeAndUnlock()
	}
	r.gen++
	r.live = false
	sh.Put(r.block, r.class, r.used)
	sh.inUse -= r.end
	sh.frees++
	sh.unused = append(sh.unused, r)
	sh.Mu.Unlock()
	sh.alloc.dev.freed.Notify()
	return nil
}

func (b Buffer) freeAndUnlock() error {
	r, sh := b.rec, b.rec.shard
	if r.gen != b.gen {
		sh.Mu.Unlock()
		return b.errStale()
	}
	if !b.IsOwner() {
		sh.Mu.Unlock()
		return ErrNotOwner
	}
	r.gen++
	r.live = false
	base := r.base()
	if base != r {
		base.detail.keepers--
		sh.unused = append(sh.unused, r)
	}
	base.unlockAndReap()
	return nil
}
