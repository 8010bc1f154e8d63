package pool

import (
	"errors"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/mem/timeline"
	"github.com/gpumem/gpumem/internal/mem/tlsf"
)

// Unless a chunk size is set, each chunk is as large as all the earlier ones, within these bounds. A larger request
// gets a chunk of its own size.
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

// chunked backs each region with one piece of memory from a Source. All its regions are of the large class.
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

func (c *chunked) grow(r *request) (Piece, error) {
	c.dropOutgrown(r.size)
	// Read before the meters are, so that a call which ends in between has either shown here or made its room.
	busy := c.busy.Load() > 0
	chunk, err := c.obtain(max(c.nextChunk(), r.size), r.size)
	// Chunks go only once the arenas' blocks are back, which may be enough, and then what Reserve took is kept.
	if short, ok := errors.AsType[*Shortage](err); ok && c.scarce.Load() > 0 {
		short.Merge(c.giveBack(short.Lack))
		short.Busy = short.Busy || busy
	}
	if err != nil {
		return Piece{}, err
	}
	defer c.finishCall()
	c.mu.Lock()
	defer c.mu.Unlock()
	r.lock()
	defer r.unlock()
	b := c.shared.addRegion(large, chunk, chunk.size)
	h := c.shared.heaps[large]
	h.Take(h.Release(b), r.size)
	return c.handOut(r, large, b, true)
}

// dropOutgrown gives back idle chunks that are too small for a request, up to twice its size, before a larger one is
// added. Chunks of the size that the user has set stay. It waits for that only briefly, since a release can wait for
// every running kernel.
func (c *chunked) dropOutgrown(size int) {
	usual := 0
	if c.ChunkSize() > 0 {
		usual = Round(c.cfg.Source.Round(c.ChunkSize()))
	}
	tooSmall := func(chunk *region) bool { return chunk.size < size && chunk.size != usual && !chunk.reserved }
	c.pollFreeChunks(tooSmall)
	outgrown := c.removeIdle(2*size, tooSmall)
	if len(outgrown) == 0 {
		return
	}
	const bytesPerMicrosecond = 1000 // several times slower than unpinning is
	patience := time.NewTimer(10*time.Millisecond + time.Duration(size/bytesPerMicrosecond)*time.Microsecond)
	defer patience.Stop()
	select {
	case <-c.releaseInBackground(outgrown):
	case <-patience.C:
	}
}

// Outrun is for a stream that is about to ask a chunked pool for size bytes. If the pool would add a chunk, while as many
// bytes wait for that stream's work in chunks that are all too small, it returns the first mark of that work.
func (p *Pool) Outrun(stream *timeline.Timeline, size int) timeline.Mark {
	size = Round(size)
	shared := p.shared
	shared.Mu.Lock()
	defer shared.Mu.Unlock()
	h := shared.heaps[large]
	if h == nil || h.Find(size) != nil || p.cfg.Account.Prospect() < size {
		return timeline.Mark{}
	}
	first, waiting, fits := uint64(math.MaxUint64), 0, false
	note := func(addr uintptr, bytes int, ticket uint64) {
		if ticket > stream.Done() {
			first, waiting = min(first, ticket), waiting+bytes
		}
		fits = fits || shared.regionOf(addr).size >= size
	}
	if q := shared.pending.byStream[stream]; q != nil {
		for _, item := range q.items[:min(len(q.items), searchSteps)] {
			note(item.piece.Block.Addr, item.piece.Block.Size, item.ticket)
		}
	}
	for _, r := range h.regions {
		if !r.Idle() || r.First.Stamp == 0 {
			continue
		}
		if z := shared.hazards.first(r.First.Stamp); z.mark.Timeline == stream {
			note(z.from, int(z.to-z.from), z.mark.Ticket)
		}
	}
	if fits || waiting < size {
		return timeline.Mark{}
	}
	return timeline.Mark{Timeline: stream, Ticket: first}
}

// pollFreeChunks asks the driver about the work on the chunks that are all free, and that choose picks.
func (c *chunked) pollFreeChunks(choose func(*region) bool) {
	var marks []timeline.Mark
	c.shared.Mu.Lock()
	for _, r := range c.shared.regions() {
		if !r.Idle() || !choose(r) {
			continue
		}
		for z := range c.shared.hazards.each(r.First.Stamp) {
			if z.stops(nil) && len(marks) < maxInquiries {
				marks = append(marks, z.mark)
			}
		}
	}
	c.shared.Mu.Unlock()
	for _, m := range marks {
		m.Poll()
	}
}

func (c *chunked) nextChunk() int {
	if size := c.ChunkSize(); size > 0 {
		return Round(size)
	}
	total := max(c.cfg.Account.Used()-int(c.releasing.Load()), 0)
	if c.cfg.FewChunks && total/8 > largestChunk {
		return Round(total / 8)
	}
	return min(max(Round(total), firstChunk), largestChunk)
}

// obtain gets a region of the wanted size, or failing that at least the least. On success the caller adds it to a
// heap and calls finishCall.
func (c *chunked) obtain(wanted, least int) (*region, error) {
	source := c.cfg.Source
	least, wanted = Round(source.Round(least)), Round(source.Round(wanted))
	// Near the limit, leave some of the room to other sizes.
	for wanted > max(c.cfg.Account.Prospect(), least) {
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
	r.reserved = true
	c.shared.Put(c.shared.addRegion(large, r, r.size), large, nil, 0)
	return nil
}

func (c *chunked) trim(size int) (Forecast, error) { return c.giveBack(size), nil }

// giveBack releases idle chunks until size bytes are on their way to the source.
func (c *chunked) giveBack(size int) Forecast {
	idle := c.removeIdle(size-int(c.releasing.Load()), func(*region) bool { return true })
	c.releaseInBackground(idle)
	return Forecast{Busy: len(idle) > 0 || c.busy.Load() > 0}
}

// removeIdle takes chunks that are free and finished, and that choose picks, out of the heap until they add up to size.
// The caller passes them to releaseInBackground.
func (c *chunked) removeIdle(size int, choose func(*region) bool) (removed []*region) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.shared.Mu.Lock()
	defer c.shared.Mu.Unlock()
	for h, r := range c.shared.regions() {
		if size > 0 && c.shared.idle(r) && choose(r) {
			c.remove(h, r)
			removed, size = append(removed, r), size-r.size
		}
	}
	return removed
}

// remove counts a chunk as on its way back in the same step as it leaves the heap, so that no request misses both.
func (c *chunked) remove(h *heap, r *region) {
	c.shared.removeRegion(h, r)
	c.busy.Add(1)
	c.releasing.Add(int64(r.size))
}

// releaseInBackground spares the caller driver calls that can wait for every running kernel.
func (c *chunked) releaseInBackground(chunks []*region) (done <-chan struct{}) {
	if len(chunks) == 0 {
		return nil
	}
	released := make(chan struct{})
	c.releasers.Go(func() {
		defer close(released)
		for _, r := range chunks {
			c.cfg.Account.Release(r.size, r.release, c.cfg.Releases)
			c.releasing.Add(-int64(r.size))
			c.finishCall()
		}
	})
	return released
}

func (c *chunked) close() {
	var owned []*region
	c.mu.Lock()
	for _, r := range c.shared.regions() {
		owned = append(owned, r)
	}
	c.mu.Unlock()
	for _, r := range owned {
		c.cfg.Account.Release(r.size, r.release, c.cfg.Releases)
	}
	c.releasers.Wait()
}
