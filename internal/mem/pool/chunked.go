package pool

import (
	"errors"
	"sync"
	"sync/atomic"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/mem/tlsf"
)

// Unless a chunk size is set, each chunk is as large as all its arena's earlier ones, within these bounds. A
// larger request gets a chunk of its own size.
const (
	firstChunk   = 2 * bytesize.MiB
	largestChunk = 128 * bytesize.MiB
)

// Source provides raw memory.
type Source interface {
	// Round is how much memory a request of size takes.
	Round(size int) int
	// Alloc returns memory aligned to 256 bytes, and the function that gives it back.
	Alloc(size int) (addr uintptr, release func() error, err error)
}

// chunked backs each region with one piece of memory from a Source.
type chunked struct {
	*Pool
	busy      atomic.Int32 // Source calls in progress
	releasing atomic.Int64 // bytes on their way back
	releasers sync.WaitGroup
}

// ChunkSize is the least size of a new chunk, or 0 when chunks grow geometrically.
func (p *Pool) ChunkSize() int { return int(p.chunkSize.Load()) }

// SetChunkSize affects later chunks only.
func (p *Pool) SetChunkSize(size int) { p.chunkSize.Store(int64(size)) }

func (c *chunked) grow(a *Arena, size int) (Piece, error) {
	wanted := max(c.nextChunk(a), size)
	// Read before the meters are, so that a call which ends in between has either shown here or made its room.
	busy := c.busy.Load() > 0
	r, err := c.obtain(a, wanted, size)
	if short := (*Shortage)(nil); errors.As(err, &short) {
		// Leases that come back may be enough, and then what Reserve took is kept.
		c.mu.Lock()
		lack := c.giveBack(c.streamArenas(), short.Lack-int(c.releasing.Load()), &short.Forecast)
		if r = c.lease(a, wanted, size); r != nil {
			err = nil
		} else {
			c.giveBack([]*Arena{c.shared}, lack, &short.Forecast)
		}
		c.mu.Unlock()
		short.Busy = short.Busy || busy
	}
	if err != nil {
		return Piece{}, err
	}
	defer c.finishCall()
	c.mu.Lock()
	defer c.mu.Unlock()
	a.Mu.Lock()
	defer a.Mu.Unlock()
	a.addRegion(large, r, r.size)
	a.heaps[large].Take(r.first, size)
	return Piece{a, r.first, large}, nil
}

func (c *chunked) nextChunk(a *Arena) int {
	if size := c.ChunkSize(); size > 0 {
		return Round(size)
	}
	a.Mu.Lock()
	defer a.Mu.Unlock()
	total := 0
	for _, r := range a.regions() {
		total += r.size
	}
	if c.cfg.FewChunks && total/8 > largestChunk {
		return Round(total / 8)
	}
	return min(max(total, firstChunk), largestChunk)
}

// obtain gets a region of the wanted size, or failing that at least the least. On success the caller adds it to a
// heap and calls finishCall.
func (c *chunked) obtain(a *Arena, wanted, least int) (*region, error) {
	if r := c.lease(a, wanted, least); r != nil {
		return r, nil
	}
	source := c.cfg.Source
	least, wanted = Round(source.Round(least)), Round(source.Round(wanted))
	// Near the limit, leave some of the room to other streams and sizes.
	for wanted > max(c.cfg.Account.Room(), least) {
		half := Round(source.Round(wanted / 2))
		if half >= wanted {
			break
		}
		wanted = max(half, least)
	}
	r, err := c.allocChunk(wanted)
	if wanted > least && errors.Is(err, driver.ErrOutOfMemory) {
		return c.allocChunk(least)
	}
	return r, err
}

// lease cuts a stream's region out of the memory that Reserve left in the shared arena.
func (c *chunked) lease(a *Arena, wanted, least int) *region {
	if a == c.shared {
		return nil
	}
	c.shared.Mu.Lock()
	defer c.shared.Mu.Unlock()
	for _, size := range [...]int{wanted, least} {
		if piece := c.shared.Take(size); piece.Block != nil {
			c.busy.Add(1)
			return &region{addr: piece.Block.Addr, size: size, lease: piece}
		}
	}
	return nil
}

func (c *chunked) allocChunk(size int) (*region, error) {
	c.busy.Add(1)
	if !c.cfg.Account.Charge(size) {
		c.busy.Add(-1)
		return nil, &Shortage{Lack: max(size-c.cfg.Account.Room(), tlsf.Unit)}
	}
	addr, release, err := c.cfg.Source.Alloc(size)
	if err != nil {
		c.cfg.Account.Refund(size)
		c.busy.Add(-1)
		if errors.Is(err, driver.ErrOutOfMemory) {
			err = &Shortage{Lack: size, Refusal: err}
		}
		return nil, err
	}
	c.cfg.Account.Confirm()
	return &region{addr: addr, size: size, release: release}, nil
}

func (c *chunked) finishCall() {
	c.busy.Add(-1)
	c.cfg.Freed.Notify()
}

func (c *chunked) reserve(size int) error {
	r, err := c.allocChunk(Round(c.cfg.Source.Round(size)))
	if err != nil {
		return err
	}
	defer c.finishCall()
	c.mu.Lock()
	defer c.mu.Unlock()
	c.shared.Mu.Lock()
	defer c.shared.Mu.Unlock()
	c.shared.addRegion(large, r, r.size)
	return nil
}

func (c *chunked) trim(size int) (forecast Forecast, _ error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	// The shared arena comes last, so that leases are back in it.
	size = c.giveBack(c.streamArenas(), size-int(c.releasing.Load()), &forecast)
	c.giveBack([]*Arena{c.shared}, size, &forecast)
	return forecast, nil
}

// streamArenas leaves out the shared one, which is first.
func (c *chunked) streamArenas() []*Arena { return (*c.arenas.Load())[1:] }

// giveBack releases idle regions until size bytes are on their way to the source, and returns what is still lacking.
// The caller holds Pool.mu.
func (c *chunked) giveBack(arenas []*Arena, size int, forecast *Forecast) (lack int) {
	for i := len(arenas) - 1; i >= 0 && size > 0; i-- {
		for _, r := range c.removeIdle(arenas[i], size, forecast) {
			if r.lease.Block != nil {
				r.lease.Release(nil)
				continue
			}
			size -= r.size
			forecast.Busy = true
			c.releaseInBackground(r)
		}
	}
	forecast.Busy = forecast.Busy || c.busy.Load() > 0
	return size
}

// removeIdle takes wholly free, finished regions out of a, until those from the source add up to size.
func (c *chunked) removeIdle(a *Arena, size int, forecast *Forecast) (removed []*region) {
	a.Mu.Lock()
	defer a.Mu.Unlock()
	for h, r := range a.regions() {
		switch {
		case size <= 0 || !r.idle():
		case !a.stampOf(r.first).Known():
			forecast.await(a.stampOf(r.first))
			forecast.Pending += r.size
		default:
			h.removeRegion(r)
			removed = append(removed, r)
			if r.release != nil {
				size -= r.size
			}
		}
	}
	return removed
}

// releaseInBackground spares the caller a driver call that can wait for every running kernel.
func (c *chunked) releaseInBackground(r *region) {
	c.busy.Add(1)
	c.releasing.Add(int64(r.size))
	c.releasers.Go(func() {
		defer c.finishCall()
		c.cfg.Releases.Do(r.release)
		c.releasing.Add(-int64(r.size))
		c.cfg.Account.Refund(r.size)
	})
}

func (c *chunked) close() {
	var owned []*region
	c.mu.Lock()
	for _, a := range *c.arenas.Load() {
		a.Mu.Lock()
		for _, r := range a.regions() {
			if r.release != nil {
				owned = append(owned, r)
			}
		}
		a.heaps, a.pending, a.pendingBytes = [2]*heap{}, nil, 0
		a.Mu.Unlock()
	}
	c.mu.Unlock()
	for _, r := range owned {
		c.cfg.Releases.Do(r.release)
		c.cfg.Account.Refund(r.size)
	}
	c.releasers.Wait()
}
