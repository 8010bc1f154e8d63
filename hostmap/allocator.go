package hostmap

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/tidwall/btree"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/format/bytesize"
)

// Allocator hands out blocks. It is a pool over large chunks, so small blocks share pages and freed space is reused.
type Allocator struct {
	dev    *core.Device
	path   Path
	reason string
	source source
	pool   *core.Allocator
	stream *core.Stream // for the mirror's copies; users never see it, so none of their work holds it up

	closing sync.Mutex  // held through close
	closed  atomic.Bool // written under mu

	mu               sync.RWMutex
	unregister       func() // removes the callback that closes this with the device
	chunks           btree.Map[uintptr, *chunk]
	byDevice, byHost btree.Map[uintptr, *Block] // live blocks that are not empty
}

var errClosed = fmt.Errorf("the allocator is %w", gpumem.ErrClosed)

func (a *Allocator) check() error {
	switch {
	case a == nil || a.pool == nil:
		return errNoAllocator
	case a.closed.Load():
		return errClosed
	}
	return nil
}

// Path is the one in use.
func (a *Allocator) Path() Path {
	if a == nil {
		return 0
	}
	return a.path
}

// Reason says why each better path is not in use. It is empty if there is none, or the path was forced.
func (a *Allocator) Reason() string {
	if a == nil {
		return ""
	}
	return a.reason
}

// Alloc takes size bytes, aligned to 256 on both sides. No work is queued on them, so the CPU may write at once. Until
// they have been written, the two sides may hold anything, and need not agree. A size of 0 gives a block with no memory.
//
// When the only memory left is that of freed blocks with work still queued, Alloc waits for up to two seconds.
func (a *Allocator) Alloc(size int) (*Block, error) {
	b, err := a.alloc(size)
	if err != nil {
		return nil, fail("alloc "+bytesize.Format(size), err)
	}
	return b, nil
}

func (a *Allocator) alloc(size int) (*Block, error) {
	if err := a.check(); err != nil {
		return nil, err
	}
	owner, err := a.pool.AllocIdle(size)
	if err != nil {
		return nil, fmt.Errorf("%v: %w", a.pool, err)
	}
	b := &Block{allocator: a, owner: owner, size: size}
	if err := a.index(b); err != nil {
		_ = owner.Free() // It fails only if Close has freed it already.
		return nil, err
	}
	return b, nil
}

// newChunk is the pool's resource.
func (a *Allocator) newChunk(size int) (addr uintptr, release func() error, err error) {
	c := new(chunk)
	if err := a.source.fill(c, size); err != nil {
		return 0, nil, errors.Join(err, c.release())
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	a.chunks.Set(c.device, c)
	unlist := sync.OnceFunc(func() { // A release can be retried, and by then a new chunk may have the address.
		a.mu.Lock()
		defer a.mu.Unlock()
		a.chunks.Delete(c.device)
	})
	return c.device, func() error { unlist(); return c.release() }, nil
}

func (a *Allocator) public() *gpumem.Allocator {
	if a == nil {
		return nil
	}
	return (*gpumem.Allocator)(a.pool)
}

// Stats reads the counters of the device's side, without waiting for any stream. Its Path and Reason are the
// allocator's.
func (a *Allocator) Stats() gpumem.AllocatorStats {
	stats := a.public().Stats()
	stats.Path, stats.Reason = a.Path().String(), a.Reason()
	return stats
}

// Trim gives idle chunks back until at most keep bytes are reserved, as [gpumem.Allocator.Trim] does.
func (a *Allocator) Trim(ctx context.Context, keep int) (released int, err error) {
	if err := a.check(); err != nil {
		return 0, fail("trim", err)
	}
	return a.public().Trim(ctx, keep)
}

// Close waits for the work on the allocator's memory and releases it. Blocks that were still live are released too,
// and reported with [gpumem.ErrLeak]. While a [gpumem.Buffer.Hold] lasts it fails with [gpumem.ErrBusy] and changes
// nothing. Closing again does nothing.
func (a *Allocator) Close() error {
	if a == nil || a.pool == nil {
		return nil
	}
	return fail("close", a.close())
}

func (a *Allocator) close() error {
	a.closing.Lock()
	defer a.closing.Unlock()
	if a.closed.Load() {
		return nil
	}
	if err := a.pool.Shut(); err != nil {
		return err
	}
	a.mu.Lock()
	a.closed.Store(true)
	live, forget := a.byDevice.Values(), a.unregister
	a.byDevice.Clear()
	a.byHost.Clear()
	a.mu.Unlock()
	if forget != nil {
		defer forget() // Last, so that a device that closes meanwhile waits for this.
	}
	for _, b := range live {
		b.revoke()
	}
	return errors.Join(a.pool.Close(), a.source.close(), a.stream.Close())
}

func (a *Allocator) closeWithDevice() {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.unregister = a.dev.OnClose(a.Close)
}
