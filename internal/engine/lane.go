package engine

import (
	"slices"
	"sync/atomic"

	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/mem/tlsf"
)

// firstRegion is the addresses that a lane starts with. They cost no memory, and 30,000 lanes of them fit a process.
const firstRegion = 4 * bytesize.GiB

// fitDepth makes a lane's fit all but the best. Graphs allocate only while they are captured, so speed matters little.
const fitDepth = 64

// lane is the memory of a graph pool that one stream has from one pool. A freed piece is reused in the lane at once,
// since the stream orders all work on it. It is under GraphPool.mu.
type lane struct {
	pool    *Pool
	heap    tlsf.Heap
	regions []*region
}

// region is a buffer that grows in place, as far as the pieces in it reach.
type region struct {
	tlsf.Range
	buffer core.Buffer
	addr   uintptr
	most   int
}

// piece is a taken part of a region.
type piece struct {
	lane          *lane
	region        *region
	block         *tlsf.Block
	usedElsewhere atomic.Bool // by a stream that is not the lane's
}

func (l *lane) regionOf(addr uintptr) *region {
	if at := slices.IndexFunc(l.regions, func(r *region) bool { return addr-r.addr < uintptr(r.most) }); at >= 0 {
		return l.regions[at]
	}
	return nil
}

func (l *lane) take(size, alignment int) (*piece, error) {
	mask := uintptr(alignment - 1)
	free := l.heap.Find(size)
	if free != nil && free.Addr&mask != 0 {
		free = l.heap.Find(size + alignment - tlsf.Unit)
	}
	if free == nil {
		r, err := l.addRegion(size)
		if err != nil {
			return nil, err
		}
		free = r.First
	}
	addr := (free.Addr + mask) &^ mask
	r := l.regionOf(addr)
	if end := int(addr-r.addr) + size; end > r.buffer.Len() {
		if err := l.resize(r, end); err != nil {
			return nil, err
		}
	}
	return l.takeAt(r, free, addr, size), nil
}

// takeAt takes a range that lies inside a free block.
func (l *lane) takeAt(r *region, free *tlsf.Block, addr uintptr, size int) *piece {
	l.pool.alloc.EndPromise()
	gap := int(addr - free.Addr)
	l.heap.Take(free, gap+size)
	taken := free
	if gap > 0 {
		taken = l.heap.Split(free, gap)
		l.heap.Release(free)
	}
	return &piece{lane: l, region: r, block: taken}
}

func (l *lane) addRegion(size int) (*region, error) {
	s, err := l.pool.dev.anyStream()
	if err != nil {
		return nil, err
	}
	r := &region{most: max(firstRegion<<len(l.regions), bytesize.RoundUp(size, bytesize.GPUPage))}
	// It starts at its size, so that a request which cannot fit leaves no region behind.
	if r.buffer, err = core.Alloc(s, core.Need{From: l.pool.alloc, Size: size, MaxSize: r.most, ForGraphs: true}); err != nil {
		return nil, err
	}
	if r.addr, err = r.buffer.Ptr(s); err != nil {
		_ = r.buffer.Free() // The first error says more.
		return nil, err
	}
	r.Range = l.heap.AddRange(r.addr, r.most, 0)
	l.heap.Release(r.First)
	l.regions = append(l.regions, r)
	l.countRegion(+1)
	return r, nil
}

func (l *lane) countRegion(sign int) {
	t := l.pool.dev.table
	t.mu.Lock()
	defer t.mu.Unlock()
	l.pool.regions += sign
}

func (l *lane) resize(r *region, size int) error {
	s, err := l.pool.dev.anyStream()
	if err != nil {
		return err
	}
	resized, err := r.buffer.Resize(s, size)
	if err == nil {
		r.buffer = resized
	}
	return err
}

// shrink gives back a region's memory beyond its last piece, for a lane that will get no more.
func (l *lane) shrink(r *region) {
	l.pool.dev.retiring.Store(true)
	switch last := r.Last(); {
	case r.Idle():
		_ = r.buffer.Free() // It fails only if the allocator has closed, and freed it.
		l.regions = slices.DeleteFunc(l.regions, func(other *region) bool { return other == r })
		l.countRegion(-1)
	case last.IsFree():
		_ = l.resize(r, int(last.Addr-r.addr)) // A sleeping pool refuses, and the region's end then gives all back.
	}
}
