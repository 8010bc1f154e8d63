package engine

import (
	"errors"
	"fmt"

	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/format/display"
	"github.com/gpumem/gpumem/internal/mem/tlsf"
)

// ErrInvalid means that an argument could never be right.
var ErrInvalid = errors.New("invalid argument")

var errPoolClosed = fmt.Errorf("the pool is %w", core.ErrClosed)

// maxAlignment is a GPU's page.
const maxAlignment = bytesize.GPUPage

// Pool allocates blocks from one allocator.
type Pool struct {
	dev   *Device
	alloc *core.Allocator
	onGPU bool

	// Under Table.mu.
	blocks, regions int
	bytes           int // of the blocks
	loads           int // under way
	closed          bool
	stranded        stranded
}

// NewPool takes an allocator of the device.
func (d *Device) NewPool(a *core.Allocator) *Pool {
	return &Pool{dev: d, alloc: a, onGPU: a.Kind() == driver.GPU}
}

// Allocator is the one that the pool was made with.
func (p *Pool) Allocator() *core.Allocator { return p.alloc }

// Device is the one that made the pool.
func (p *Pool) Device() *Device { return p.dev }

// Alloc returns memory for use in the order of a stream, or 0 for a size of 0. An alignment of 0 is 256.
func (p *Pool) Alloc(handle uintptr, size, alignment int) (uintptr, error) {
	return p.allocFor(nil, handle, size, alignment)
}

// allocFor takes nil for ordinary memory.
func (p *Pool) allocFor(graphs *GraphPool, handle uintptr, size, alignment int) (uintptr, error) {
	b := block{Block: Block{Pool: p, Graphs: graphs, Stream: canonical(handle)}}
	alignment, err := b.setSize(size, alignment)
	switch {
	case err != nil || size == 0:
	case graphs != nil:
		err = graphs.take(&b, alignment)
	default:
		err = p.take(&b, alignment)
	}
	if err != nil {
		return 0, fmt.Errorf("alloc %s from %v: %w", bytesize.Format(size), p.alloc, err)
	}
	return b.Addr, nil
}

// setSize checks a request, and returns the alignment that it gets.
func (b *Block) setSize(size, alignment int) (int, error) {
	if uint(size) > core.MaxSize {
		return 0, fmt.Errorf("%w: %w", ErrInvalid, core.CheckSize("the size", size))
	}
	if uint(alignment) > maxAlignment || alignment&(alignment-1) != 0 {
		return 0, fmt.Errorf("%w: the alignment %d is not a power of two up to %s", ErrInvalid, alignment, bytesize.Format(maxAlignment))
	}
	alignment = max(alignment, tlsf.Unit)
	b.Requested, b.Size = size, (size+alignment-1)&-alignment
	return alignment, nil
}

func (p *Pool) take(b *block, alignment int) (err error) {
	if b.stream, b.loan, err = p.dev.stream(b.Stream); err != nil {
		return err
	}
	p.Recover()
	if b.loan != nil && p.alloc.Strategy() == core.DriverPool {
		err = fmt.Errorf("%w: the driver's pool frees on the stream, which may be gone by then; adopt the stream first", errors.ErrUnsupported)
	} else if err = p.takeAligned(b, alignment); err == nil {
		err = p.dev.table.add(b)
	}
	if err != nil {
		_ = b.owner.Free() // The first error says more.
		b.loan.release()
	}
	return err
}

// takeAligned takes no more than the block's size if it can. While a pool's sizes are all multiples of an alignment,
// so are its addresses.
func (p *Pool) takeAligned(b *block, alignment int) (err error) {
	mask := uintptr(alignment - 1)
	if b.Addr, err = p.takeBuffer(b, b.Size); err != nil || b.Addr&mask == 0 {
		return err
	}
	if err := b.owner.Free(); err != nil {
		return err
	}
	start, err := p.takeBuffer(b, b.Size+alignment-tlsf.Unit)
	b.Addr = (start + mask) &^ mask
	b.offset = int(b.Addr - start)
	return err
}

func (p *Pool) takeBuffer(b *block, size int) (addr uintptr, err error) {
	if b.owner, err = p.alloc.Alloc(b.stream, size); err != nil {
		return 0, err
	}
	return b.owner.Ptr(b.stream)
}

// BeginLoad keeps the pool open until end, for a load whose buffers become blocks only once they are filled.
func (p *Pool) BeginLoad() (end func(), err error) {
	t := p.dev.table
	t.mu.Lock()
	defer t.mu.Unlock()
	if p.closed {
		return nil, errPoolClosed
	}
	p.loads++
	return func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		p.loads--
	}, nil
}

// Own makes a block of an owner from the pool's allocator, whose work has finished. Any stream may use it, so its memory is
// reused only after a wait for the whole device. If Own fails, the owner is still the caller's.
func (p *Pool) Own(owner core.Buffer) (uintptr, error) {
	addr, err := owner.Addr()
	if err != nil || addr == 0 {
		return 0, errors.Join(err, owner.Free())
	}
	s, err := p.dev.anyStream()
	if err == nil {
		err = owner.NoteUse(s)
	}
	if err != nil {
		return 0, err
	}
	described := Block{Addr: addr, Requested: owner.Len(), Size: bytesize.RoundUp(owner.Len(), tlsf.Unit), Pool: p}
	return addr, p.dev.table.add(&block{Block: described, owner: owner, stream: s, outlived: true})
}

// Close refuses later allocations, and leaves the allocator open. It fails with ErrBusy while the pool has memory out.
func (p *Pool) Close() error {
	t := p.dev.table
	t.mu.Lock()
	defer t.mu.Unlock()
	switch {
	case p.loads > 0:
		return fmt.Errorf("%w: a model is loading into it; wait for that load, or cancel it", core.ErrBusy)
	case p.blocks > 0:
		return fmt.Errorf("%w: free its %s first", core.ErrBusy, display.Count(p.blocks, "live block"))
	case p.regions > 0:
		return fmt.Errorf("%w: graphs keep some of its memory; close their graph pools first", core.ErrBusy)
	}
	p.closed = true
	return nil
}

// Revoke is Close, but frees the live blocks, and reports them with ErrLeak.
func (p *Pool) Revoke() error {
	t := p.dev.table
	t.mu.Lock()
	p.closed = true
	t.mu.Unlock()
	live, size := t.Blocks(func(b *Block) bool { return b.Pool == p }), 0
	if len(live) == 0 {
		return nil
	}
	for _, b := range live {
		size += b.Requested
		_ = t.Free(b.Addr) // It fails if the engine or the allocator's Close was first.
	}
	return fmt.Errorf("%w: %s of %s", core.ErrLeak, display.Count(len(live), "block"), bytesize.Format(size))
}
