package core

import (
	"slices"
	"sync/atomic"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/mem/pool"
	"github.com/gpumem/gpumem/internal/mem/slab"
	"github.com/gpumem/gpumem/internal/sys/invariants"
)

// cacheLine is two of the processor's, which it fetches in pairs.
const cacheLine = 128

// shard is all that a warm Alloc or Free touches: one stream's part of one allocator, under the arena's lock. Its
// entries never leave it, so any handle, however stale, leads to the lock that guards its entry.
type shard struct {
	_ [cacheLine]byte
	pool.Arena
	alloc    *Allocator
	stream   *Stream // nil in a shard that is shared, a graph's or an orphan, and once the allocator has closed
	warm     *Stream // stream, unless the shard is observed or not active
	unused   []*entry
	inUse    int
	rounding int // what the memory in use takes beyond its size
	allocs   int64
	frees    int64
	ordered  bool // a stream may reuse the arena's memory before its own work on it has finished
	closed   bool // the allocator has

	active      atomic.Bool  // it is in Allocator.active
	graphs      *graphShard  // while the memory is that of graphs
	observation *observation // nil without observers
	entries     []*entry
	graphKept   struct { // the part of inUse that only graphs keep
		bytes   int
		buffers int64
	}
	checks invariants.Pacer
	fresh  slab.Slab[entry]
	_      [cacheLine]byte
}

// shardOf is nil until s has allocated from a.
func (s *Stream) shardOf(a *Allocator) *shard {
	if list := s.shards.Load(); list != nil && uint(a.slot) < uint(len(*list)) {
		if sh := (*list)[a.slot]; sh != nil && sh.alloc == a {
			return sh
		}
	}
	return nil
}

// shardFor checks that s may allocate, and finds or makes its shard. The caller has entered a.
func (a *Allocator) shardFor(s *Stream) (*shard, error) {
	if s == nil && a.cfg.Kind != driver.GPU {
		return a.shared, a.dev.latch.Err()
	}
	if err := s.Check(); err != nil {
		return nil, err
	}
	if s.dev != a.dev {
		return nil, OtherDeviceError("stream", s.dev, a.dev)
	}
	cacher, ok := a.strategy.(streamCacher)
	if !ok {
		return a.shared, nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed.Load() {
		return nil, errStreamClosed
	}
	if sh := s.shardOf(a); sh != nil {
		return sh, nil
	}
	sh := a.adoptOrphan()
	if sh == nil {
		sh = a.newShard()
	}
	cacher.Attach(&sh.Arena, s.timeline)
	sh.Mu.Lock()
	sh.setStream(s)
	sh.Mu.Unlock()
	list := make([]*shard, max(len(*s.shards.Load()), a.slot+1))
	copy(list, *s.shards.Load())
	list[a.slot] = sh
	s.shards.Store(&list)
	return sh, nil
}

func (a *Allocator) newShard() *shard {
	sh := &shard{alloc: a, ordered: true}
	a.mu.Lock()
	a.shards = append(a.shards, sh)
	a.mu.Unlock()
	sh.updateObservation()
	return sh
}

func (a *Allocator) allShards() []*shard {
	a.mu.Lock()
	defer a.mu.Unlock()
	return slices.Clip(a.shards)
}

// detach ends the fast path, and returns the owners that are live with the bytes in use.
func (sh *shard) detach() (owners []Buffer, size int) {
	sh.Mu.Lock()
	defer sh.Mu.Unlock()
	sh.setStream(nil)
	sh.closed = true
	for _, e := range sh.entries {
		if e.live {
			owners = append(owners, e.handle())
		}
	}
	return owners, sh.inUse
}

func (sh *shard) idle() bool {
	sh.Mu.Lock()
	defer sh.Mu.Unlock()
	return len(sh.unused) == len(sh.entries)
}
