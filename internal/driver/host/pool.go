package host

import (
	"fmt"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/format/bytesize"
)

const blockAlignment = 256

// pool is a stream-ordered cache: best fit over segments of plain memory.
type pool struct {
	usage     driver.PoolUsage
	segments  map[*region]struct{}
	free      freeSpans
	destroyed bool // its segments go as their last frees run
}

// NewPool makes an empty pool.
func (d *Device) NewPool() (driver.Pool, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if err := d.usable(); err != nil {
		return 0, err
	}
	handle := driver.Pool(d.newHandle())
	d.pools[handle] = &pool{segments: map[*region]struct{}{}, free: freeSpans{}}
	return handle, nil
}

// DestroyPool ends the handle. Memory whose free is still queued goes when that has run.
func (d *Device) DestroyPool(handle driver.Pool) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	p, err := lookup(d.pools, "pool", handle)
	if err != nil {
		return err
	}
	if p.usage.Used > 0 {
		return fmt.Errorf("destroy pool %#x: %s of it has not been freed", handle, bytesize.Format(p.usage.Used))
	}
	if err := d.trim(p, 0); err != nil {
		return err
	}
	p.destroyed = true
	delete(d.pools, handle)
	return nil
}

// PoolAlloc reuses memory that was freed on this stream, or whose free has run, before it takes more.
func (d *Device) PoolAlloc(ph driver.Pool, sh driver.Stream, size int) (uintptr, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if err := d.checkRequest(size); err != nil {
		return 0, err
	}
	p, err := lookup(d.pools, "pool", ph)
	if err != nil {
		return 0, err
	}
	s, err := d.liveStream(sh)
	if err != nil {
		return 0, err
	}
	rounded := bytesize.RoundUp(size, blockAlignment)
	found, err := d.findSpan(p, s, rounded)
	if err != nil {
		return 0, err
	}
	p.free.take(found, rounded)
	p.usage.Used += size
	d.regions.Set(found.addr, &region{extent: extent{found.addr, size}, kind: driver.GPU, parent: found.segment, span: found})
	return found.addr, nil
}

func (d *Device) findSpan(p *pool, s *stream, size int) (*span, error) {
	if found := p.free.bestFit(s, size); found != nil {
		return found, nil
	}
	p.free.reclaim()
	if found := p.free.bestFit(s, size); found != nil {
		return found, nil
	}
	return d.grow(p, size)
}

// grow adds a segment. The idle segments are all too small, so it frees about as many bytes of them, as CUDA would move
// their pages. Otherwise a run of ever larger requests would reserve their sum.
func (d *Device) grow(p *pool, size int) (*span, error) {
	idle, room := p.free.wholeSegments(), d.available()
	for _, s := range idle {
		room += s.size
	}
	if size = footprint(size); size > room {
		return nil, d.fits(driver.GPU, size)
	}
	size = min(bytesize.RoundUp(size, pageSize), room-room%footprint(1))
	keep := p.usage.Reserved - size
	for _, s := range idle {
		if p.usage.Reserved-s.size < keep && size <= d.available() {
			break
		}
		if err := d.releaseIdle(p, s); err != nil {
			return nil, err
		}
	}
	segment, err := d.allocRegion(driver.GPU, size)
	if err != nil {
		return nil, err
	}
	p.segments[segment] = struct{}{}
	p.usage.Reserved += size
	p.usage.PeakReserved = max(p.usage.PeakReserved, p.usage.Reserved)
	whole := &span{extent: segment.extent, segment: segment}
	p.free.add(whole)
	return whole, nil
}

// PoolFree queues a free. No work on the block may be queued afterwards, on any stream.
func (d *Device) PoolFree(ph driver.Pool, sh driver.Stream, addr uintptr) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	p, err := lookup(d.pools, "pool", ph)
	if err != nil {
		return err
	}
	s, err := d.stream(sh)
	if err != nil {
		return err
	}
	block, ok := d.regions.Get(addr)
	if ok {
		_, ok = p.segments[block.parent]
	}
	if !ok {
		return fmt.Errorf("free %#x: not an allocation of pool %#x, or already freed", addr, ph)
	}
	d.regions.Delete(addr)
	p.usage.Used -= block.size
	d.enqueue(s, op{code: opPoolFree, pool: p, block: block})
	freed := block.span
	freed.inUse, freed.freedOn, freed.freedAt = false, nil, 0
	if !s.idle() {
		freed.freedOn, freed.freedAt = s, s.position()
	}
	p.free.add(freed)
	return nil
}

func (d *Device) completeFree(p *pool, block *region) {
	d.invalidate(block)
	if !p.destroyed {
		return
	}
	if err := d.trim(p, 0); err != nil {
		d.trip(err)
	}
}

// PoolUsage counts a block as used until it is passed to PoolFree.
func (d *Device) PoolUsage(handle driver.Pool) (driver.PoolUsage, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	p, err := lookup(d.pools, "pool", handle)
	if err != nil {
		return driver.PoolUsage{}, err
	}
	return p.usage, nil
}

// TrimPool releases idle segments until at most keep bytes are reserved.
func (d *Device) TrimPool(handle driver.Pool, keep int) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	p, err := lookup(d.pools, "pool", handle)
	if err != nil {
		return err
	}
	return d.trim(p, keep)
}

func (d *Device) trim(p *pool, keep int) error {
	p.free.reclaim()
	for _, s := range p.free.wholeSegments() {
		if p.usage.Reserved <= keep {
			break
		}
		if err := d.releaseIdle(p, s); err != nil {
			return err
		}
	}
	return nil
}

func (d *Device) releaseIdle(p *pool, whole *span) error {
	if err := d.freeRegion(whole.segment); err != nil {
		return err
	}
	p.free.remove(whole)
	delete(p.segments, whole.segment)
	p.usage.Reserved -= whole.size
	return nil
}
