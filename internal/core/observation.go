package core

import (
	"math"
	"math/rand/v2"
	"slices"

	"github.com/gpumem/gpumem/internal/diag/callsite"
	"github.com/gpumem/gpumem/internal/mem/pool"
)

// observation is a shard's side of its observers, under the shard's lock.
//
// A shard with no observation pays nothing for them. AllocWarm compares the stream with shard.warm, which an observation clears,
// and an allocation that an observer has seen is not plain, which keeps it off Free's fast path.
type observation struct {
	_        [cacheLine]byte
	samplers []sampler
	slow     bool // so every request must take the slow path
	// An allocation that takes the shard above its highest use so far is always seen. Such allocations are few, and they are
	// what lasts. The choice depends only on the past, so estimates stay unbiased.
	highest int
	room    [2]sampler // for samplers, in lines that no other shard shares
	_       [cacheLine]byte
}

type sampler struct {
	*Observer
	gap int // bytes until the next sample
}

func (s *sampler) drawGap() {
	s.gap = int(min(rand.ExpFloat64()*float64(s.SampleRate), MaxSize)) //nolint:gosec // Statistics, not secrets.
}

// weigh returns 0 for an allocation that is not to be seen.
func (s *sampler) weigh(size int, certain bool) float64 {
	if certain || s.SampleRate == 0 {
		return 1
	}
	if s.gap -= size; s.gap >= 0 {
		return 0
	}
	s.drawGap()
	return -1 / math.Expm1(-float64(size)/float64(s.SampleRate))
}

func (o *Observer) see(c Change) {
	if o.See != nil {
		o.See(c)
	}
}

// setStream needs the lock.
func (sh *shard) setStream(s *Stream) {
	sh.stream, sh.warm = s, s
	if sh.observation != nil || !sh.active.Load() {
		sh.warm = nil
	}
}

// updateObservation brings the shard in line with the device's observers.
func (sh *shard) updateObservation() {
	sh.Mu.Lock()
	defer sh.Mu.Unlock()
	before, list := sh.observation, sh.alloc.observers()
	sh.observation = nil
	if len(list) > 0 {
		sh.observation = &observation{highest: sh.inUse}
		sh.observation.samplers = sh.observation.room[:0]
	}
	for _, o := range list {
		s := sampler{Observer: o}
		s.drawGap()
		sh.observation.samplers = append(sh.observation.samplers, s)
		sh.observation.slow = sh.observation.slow || o.Refuse != nil || o.Prepare != nil
		if !before.has(o) {
			sh.reportLive(o)
		}
	}
	if before != nil && len(list) < len(before.samplers) {
		sh.forgetDetached()
	}
	sh.setStream(sh.stream)
}

// forgetDetached keeps a lasting buffer from holding on to every observer that has ever seen it.
func (sh *shard) forgetDetached() {
	for _, e := range sh.entries {
		if !e.plain && e.detail != nil {
			e.detail.seen = slices.DeleteFunc(e.detail.seen, sh.isDetached)
		}
	}
}

func (sh *shard) isDetached(b *Allocation) bool { return !sh.observation.has(b.observer) }

func (w *observation) has(o *Observer) bool {
	return w != nil && slices.ContainsFunc(w.samplers, func(s sampler) bool { return s.Observer == o })
}

func (sh *shard) reportLive(o *Observer) {
	for _, e := range sh.entries {
		if e.kept() && e.base() == e && !e.isAnchor() {
			o.see(Change{Op: Found, Allocation: e.newAllocation(o, 1)})
		}
	}
}

func (e *entry) newAllocation(o *Observer, weight float64) *Allocation {
	d := e.expand()
	b := &Allocation{Allocator: e.shard.alloc, Stream: e.stream, Addr: d.memory.addr, Size: d.memory.size, Weight: weight, observer: o}
	d.seen = append(d.seen, b)
	return b
}

// allocObserved is AllocWarm for a shard that has an observation. It is separate because calling it from there
// slows unobserved allocations by 2%.
func (a *Allocator) allocObserved(s *Stream, need Need) (b Buffer) {
	size := need.Size
	if a == nil || s == nil || uint(size-1) >= MaxSize || need.MaxSize != 0 {
		return Buffer{}
	}
	sh := s.shardOf(a)
	if sh == nil || len(a.observers()) == 0 || a.dev.latch.Err() != nil || s.Capturing() {
		return Buffer{}
	}
	if !sh.HasOwn(size) {
		b = sh.allocShared(s, size, true)
		a.afterSee()
		return b
	}
	sh.Mu.Lock()
	if sh.stream == s && sh.observation != nil && !sh.observation.slow && sh.active.Load() {
		if block, class := sh.Take(pool.Round(size)); block != nil {
			b = sh.startPlain(s, block, class, size)
			b.entry.reportAllocated(size, false)
		}
	}
	sh.Mu.Unlock()
	a.afterSee()
	return b
}

// reportAllocated offers a base's memory to the observers. The caller holds the lock, and has counted it as in use.
func (e *entry) reportAllocated(size int, resize bool) {
	sh := e.shard
	w := sh.observation
	if w == nil {
		return
	}
	certain := sh.inUse > w.highest
	if certain {
		w.highest = sh.inUse
	}
	var stack []uintptr
	for i := range w.samplers {
		s := &w.samplers[i]
		weight := s.weigh(size, certain)
		if weight == 0 {
			continue
		}
		b := e.newAllocation(s.Observer, weight)
		if s.Stacks {
			if stack == nil {
				stack = callsite.Capture()
			}
			b.Stack = stack
		}
		s.see(Change{Op: Allocated, Allocation: b, Resize: resize})
	}
}

// takeSeen ends the observers' view of a base's memory. The caller holds the lock.
func (e *entry) takeSeen() (seen []*Allocation) {
	if !e.plain {
		seen, e.detail.seen = e.detail.seen, nil
	}
	return seen
}

// reportFreed returns the allocations whose observers are still attached. The caller holds the lock.
func (sh *shard) reportFreed(seen []*Allocation, resize bool) []*Allocation {
	seen = slices.DeleteFunc(seen, sh.isDetached)
	for _, b := range seen {
		b.observer.see(Change{Op: Freed, Allocation: b, Resize: resize})
	}
	return seen
}

// reportMoved follows the change of a base's memory, and returns the allocations of the old. The caller holds the lock.
func (e *entry) reportMoved() []*Allocation {
	old := e.takeSeen()
	e.reportAllocated(e.detail.memory.size, true)
	return e.shard.reportFreed(old, true)
}

// reportResized follows a change of size in place. The caller holds the lock.
func (e *entry) reportResized() {
	e.shard.reportFreed(e.takeSeen(), true)
	e.reportAllocated(e.detail.memory.size, true)
}

func (w *observation) reportFailure(a *Allocator, size int) {
	for _, s := range w.samplers {
		b := &Allocation{Allocator: a, Size: size, Weight: 1, observer: s.Observer}
		if s.Stacks {
			b.Stack = callsite.Capture()
		}
		s.see(Change{Op: Failed, Allocation: b})
	}
}
