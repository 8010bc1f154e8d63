// Package pool is the stream-ordered pool.
//
// Its words:
//
//   - An arena is the free space of one stream. What is freed there can be handed to that stream again at once,
//     because the stream runs in order. The shared arena belongs to no stream.
//   - A heap is one of an arena's sets of free ranges. Small and large blocks have one each, so that a small block
//     that lives long does not split the space of large ones.
//   - A region is a run of addresses in a heap. In a paged pool it is a reservation into which pages are mapped on
//     demand. In a chunked pool it is one piece of memory from a Source.
//   - A slot is the place for one page in a region. A wide page fills several.
//   - A span is a region of one buffer, in no heap, that is mapped as far as the buffer has grown.
//   - A piece is a block that has been handed out.
//   - A block's stamp is the ticket of its arena's stream at which its last user was done with it.
//
// To allocate:
//
//  1. Arena.Take finds the best fit, and takes it if memory is behind it. That is all that a warm pool does.
//  2. Otherwise Pool.Alloc takes back the frees whose other streams have finished, and tries again.
//  3. It grows: a paged pool maps pages behind the best fit, and a chunked one adds a chunk.
//  4. At a limit or on a full device, idle pages move there from any arena, or idle chunks are given back.
//  5. Failing that, it borrows a finished free block from any heap.
//  6. It returns a Shortage, which says what to wait for. The pool itself never waits for a stream.
//
// To free:
//
//  1. A piece that only its own stream used goes straight back, stamped, through Arena.Put.
//  2. One that other streams used waits in its arena's pending queues until their marks are reached.
//
// Locks nest as Pool.mu, then Arena.Mu. No driver call is made under an Arena.Mu, and no fence or Source call under
// either.
package pool

import (
	"errors"
	"slices"
	"sync/atomic"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/mem/quota"
	"github.com/gpumem/gpumem/internal/mem/timeline"
	"github.com/gpumem/gpumem/internal/mem/tlsf"
	"github.com/gpumem/gpumem/internal/sys/backlog"
	"github.com/gpumem/gpumem/internal/sys/lockrank"
)

// Config describes a pool. It is paged if PageSize is set, and otherwise takes chunks from Source.
type Config struct {
	Device  driver.Device
	Account quota.Account
	// Freed is notified when memory comes back other than through a free.
	Freed *quota.Signal
	// Releases keeps the releases that failed.
	Releases *backlog.Backlog

	PageSize int
	// Addresses counts the address space that all the device's pools have reserved.
	Addresses *atomic.Int64

	Source Source
	// FewChunks lets chunks go on growing, by an eighth of the pool, where each costs a descriptor.
	FewChunks bool
}

// Pool owns memory and spreads it over arenas.
type Pool struct {
	cfg     Config
	backing backing
	shared  *Arena
	arenas  atomic.Pointer[[]*Arena] // replaced under mu, never changed in place

	mu lockrank.Mutex[lockrank.Pool] // the page tables, the spare pages and each heap's list of regions

	chunkSize atomic.Int64
	pageMoves atomic.Int64
}

// backing is what differs between paged and chunked pools.
type backing interface {
	// grow puts memory behind a new piece in a. Its error is a *Shortage when memory is all that it lacks.
	grow(a *Arena, size int) (Piece, error)
	// reserve takes memory ahead of need.
	reserve(size int) error
	// trim gives back up to size idle bytes, and says what more would come free.
	trim(size int) (Forecast, error)
	close()
}

// New makes an empty pool around its shared arena.
func New(cfg Config, shared *Arena) *Pool {
	p := &Pool{cfg: cfg, shared: shared}
	p.arenas.Store(&[]*Arena{})
	if cfg.PageSize > 0 {
		p.backing = &paged{Pool: p, vm: cfg.Device.Optional().VirtualMemory}
	} else {
		p.backing = &chunked{Pool: p}
	}
	p.Attach(shared, nil)
	return p
}

// Attach makes the zero Arena a into the arena of a stream.
func (p *Pool) Attach(a *Arena, stream *timeline.Timeline) {
	a.stream = stream
	if p.cfg.PageSize > 0 {
		a.smallMax = smallMax
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	arenas := append(slices.Clip(*p.arenas.Load()), a)
	p.arenas.Store(&arenas)
}

// Rebind hands an arena whose stream has finished for good to another stream, with its memory and its pieces.
func (p *Pool) Rebind(a *Arena, stream *timeline.Timeline) {
	p.mu.Lock()
	defer p.mu.Unlock()
	a.Mu.Lock()
	defer a.Mu.Unlock()
	a.stream = stream
	for _, r := range a.regions() {
		for b := range r.first.Onward() {
			b.Stamp = 0
		}
		for i := range r.slots {
			r.slots[i].ticket = 0
		}
	}
}

// Alloc is the slow path of Arena.Take. The piece is another arena's only if nothing is queued on it any more.
func (p *Pool) Alloc(a *Arena, size int) (Piece, error) {
	size = Round(size)
	a.poll()
	piece, err := p.takeOrGrow(a, size)
	short, ok := errors.AsType[*Shortage](err)
	if !ok {
		return piece, err
	}
	// What looked busy may have finished with nobody asking.
	p.poll(short.Marks)
	// Another goroutine may collect a pending piece just after the next attempt has passed it by.
	var earlier Forecast
	p.addPending(&earlier)
	piece, err = p.takeOrGrow(a, size)
	if short, ok = errors.AsType[*Shortage](err); !ok {
		return piece, err
	}
	short.Merge(Forecast{Marks: earlier.Marks})
	if piece, ok := p.borrow(a, size, &short.Forecast); ok {
		return piece, nil
	}
	p.addPending(&short.Forecast)
	return Piece{}, short
}

func (p *Pool) takeOrGrow(a *Arena, size int) (Piece, error) {
	a.Mu.Lock()
	piece := a.Take(size)
	a.Mu.Unlock()
	if piece.Block != nil {
		return piece, nil
	}
	return p.backing.grow(a, size)
}

// poll asks the driver about marks and every pending free, and reports whether any has been reached.
func (p *Pool) poll(marks []timeline.Mark) (progress bool) {
	for _, m := range marks {
		progress = m.Poll() || progress
	}
	for _, a := range *p.arenas.Load() {
		progress = a.poll() || progress
	}
	if pages := p.pages(); pages != nil {
		progress = pages.pollSpans() || progress
	}
	return progress
}

// borrow is the last resort: any backed free block that home's stream may use now.
func (p *Pool) borrow(home *Arena, size int, forecast *Forecast) (Piece, bool) {
	for _, a := range *p.arenas.Load() {
		a.Mu.Lock()
		piece, busy := a.takeAnyBacked(size, a == home)
		a.Mu.Unlock()
		if piece.Block == nil && !busy.Known() && busy.Poll() {
			a.Mu.Lock()
			piece, busy = a.takeAnyBacked(size, false)
			a.Mu.Unlock()
		}
		if piece.Block != nil {
			return piece, true
		}
		if busy.Ticket != 0 {
			forecast.await(busy)
			forecast.Pending = max(forecast.Pending, size)
		}
	}
	return Piece{}, false
}

func (p *Pool) addPending(forecast *Forecast) {
	if pages := p.pages(); pages != nil && !pages.isFrozen() {
		forecast.Merge(pages.spanForecast())
	}
	for _, a := range *p.arenas.Load() {
		a.Mu.Lock()
		forecast.Pending += a.pendingBytes
		for i := range a.pending {
			if q := &a.pending[i]; !q.empty() {
				forecast.await(q.oldest())
			}
		}
		a.Mu.Unlock()
	}
}

// Reserve takes size bytes at once, for any stream to use.
func (p *Pool) Reserve(size int) error { return p.backing.reserve(size) }

// Trim gives back up to size bytes that are idle now, and says what to wait for to get more.
func (p *Pool) Trim(size int) (Forecast, error) {
	p.poll(nil)
	before := p.cfg.Account.Used()
	forecast, err := p.backing.trim(size)
	if err == nil && len(forecast.Marks) > 0 && p.poll(forecast.Marks) {
		forecast, err = p.backing.trim(size - max(before-p.cfg.Account.Used(), 0))
	}
	p.addPending(&forecast)
	return forecast, err
}

// Marks covers all the work that may still touch freed memory.
func (p *Pool) Marks() []timeline.Mark {
	var marks []timeline.Mark
	if pages := p.pages(); pages != nil {
		marks = append(append(marks, p.Copying()), pages.spanForecast().Marks...)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, a := range *p.arenas.Load() {
		a.Mu.Lock()
		var stamp uint64
		for _, r := range a.regions() {
			for b := range r.first.Onward() {
				stamp = max(stamp, b.Stamp)
			}
		}
		marks = a.appendPendingMarks(append(marks, timeline.Mark{Timeline: a.stream, Ticket: stamp}))
		a.Mu.Unlock()
	}
	return slices.DeleteFunc(marks, timeline.Mark.Known)
}

// Close gives everything back. Nothing else is using the pool, and its Marks have been reached.
func (p *Pool) Close() { p.backing.close() }

// PageMoves counts the pages that were unmapped in one place to be used in another.
func (p *Pool) PageMoves() int64 { return p.pageMoves.Load() }

// Round is the space that a request takes.
func Round(size int) int { return (size + tlsf.Unit - 1) &^ (tlsf.Unit - 1) }
