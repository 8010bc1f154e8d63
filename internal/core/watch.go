package core

import (
	"math"
	"math/rand/v2"
	"slices"

	"github.com/gpumem/gpumem/internal/diag/callsite"
	"github.com/gpumem/gpumem/internal/mem/pool"
)

// watch is a shard's side of its observers, under the shard's lock.
//
// A shard with no watch pays nothing for them. AllocWarm compares the stream with shard.warm, which a watch clears,
// and a block that an observer has seen is not plain, which keeps it off Free's fast path.
type watch struct {
	_        [cacheLine]byte
	samplers []sampler
	refusing bool // so every request must take the slow path
	// A block that takes the shard above its highest use so far is always seen. Such blocks are few, and they are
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

// weigh returns 0 for a block that is not to be seen.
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
	if sh.watch != nil {
		sh.warm = nil
	}
}

// updateWatch brings the shard in line with the device's observers.
func (sh *shard) updateWatch() {
	sh.Mu.Lock()
	defer sh.Mu.Unlock()
	before, list := sh.watch, sh.alloc.observers()
	sh.watch = nil
	if len(list) > 0 {
		sh.watch = &watch{highest: sh.inUse}
		sh.watch.samplers = sh.watch.room[:0]
	}
	for _, o := range list {
		s := sampler{Observer: o}
		s.drawGap()
		sh.watch.samplers = append(sh.watch.samplers, s)
		sh.watch.refusing = sh.watch.refusing || o.Refuse != nil
		if !before.has(o) {
			sh.showLive(o)
		}
	}
	sh.setStream(sh.stream)
}

func (w *watch) has(o *Observer) bool {
	return w != nil && slices.ContainsFunc(w.samplers, func(s sampler) bool { return s.Observer == o })
}

func (sh *shard) showLive(o *Observer) {
	for _, r := range sh.records {
		if r.kept() && r.base() == r {
			o.see(Change{Op: Found, Block: r.newBlock(o, 1)})
		}
	}
}

func (r *record) newBlock(o *Observer, weight float64) *Block {
	d := r.expand()
	b := &Block{Allocator: r.shard.alloc, Stream: r.stream, Addr: d.memory.addr, Size: d.memory.size, Weight: weight, observer: o}
	d.seen = append(d.seen, b)
	return b
}

// allocWatched is AllocWarm for a shard that has a watch. Calling it from there would cost the others 2%.
func (a *Allocator) allocWatched(s *Stream, need Need) (b Buffer) {
	size := need.Size
	if a == nil || s == nil || uint(size-1) >= MaxSize || need.MaxSize != 0 || len(a.observers()) == 0 {
		return Buffer{}
	}
	sh := s.shardOf(a)
	if sh == nil || a.dev.latch.Err() != nil {
		return Buffer{}
	}
	sh.Mu.Lock()
	if sh.stream == s && sh.watch != nil && !sh.watch.refusing {
		if piece := sh.Take(pool.Round(size)); piece.Block != nil {
			b = sh.startPlain(s, piece, size, piece.Block.Stamp)
			b.rec.showAllocated(size, false)
		}
	}
	sh.Mu.Unlock()
	return b
}

// showAllocated offers a base's memory to the observers. The caller holds the lock, and has counted it as in use.
func (r *record) showAllocated(size int, resize bool) {
	sh := r.shard
	w := sh.watch
	if !Hooks || w == nil {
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
		b := r.newBlock(s.Observer, weight)
		if s.Stacks {
			if stack == nil {
				stack = callsite.Capture()
			}
			b.Stack = stack
		}
		s.see(Change{Op: Allocated, Block: b, Resize: resize})
	}
}

// takeSeen ends the observers' view of a base's memory. The caller holds the lock.
func (r *record) takeSeen() (seen []*Block) {
	if Hooks && !r.plain {
		seen, r.detail.seen = r.detail.seen, nil
	}
	return seen
}

// showFreed returns the blocks whose observers are still attached. The caller holds the lock.
func (sh *shard) showFreed(seen []*Block, resize bool) []*Block {
	if !Hooks {
		return nil
	}
	seen = slices.DeleteFunc(seen, func(b *Block) bool { return !sh.watch.has(b.observer) })
	for _, b := range seen {
		b.observer.see(Change{Op: Freed, Block: b, Resize: resize})
	}
	return seen
}

// showMoved follows the change of a base's memory, and returns the blocks of the old. The caller holds the lock.
func (r *record) showMoved() []*Block {
	old := r.takeSeen()
	r.showAllocated(r.detail.memory.size, true)
	return r.shard.showFreed(old, true)
}

// showResized follows a change of size in place. The caller holds the lock.
func (r *record) showResized() {
	r.shard.showFreed(r.takeSeen(), true)
	r.showAllocated(r.detail.memory.size, true)
}

func (w *watch) showFailure(a *Allocator, size int) {
	for _, s := range w.samplers {
		b := &Block{Allocator: a, Size: size, Weight: 1, observer: s.Observer}
		if s.Stacks {
			b.Stack = callsite.Capture()
		}
		s.see(Change{Op: Failed, Block: b})
	}
}
