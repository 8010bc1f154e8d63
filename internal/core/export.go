package core

import (
	"context"
	"fmt"

	"github.com/gpumem/gpumem/internal/driver"
)

// Export is a hold on a buffer of a shareable allocator, and where another process finds it.
type Export struct {
	Chunk  *Chunk // nil for an empty buffer
	Offset int
	// Release ends the hold.
	Release func()

	from  *shareable
	piece *sharedPiece
}

// Export holds b, and waits for the work that has been queued on its memory.
func (b Buffer) Export(ctx context.Context) (*Export, error) {
	if _, err := b.Addr(); err != nil {
		return nil, err
	}
	from, err := b.Allocator().asShareable()
	if err != nil && b.size > 0 {
		return nil, err
	}
	addr, release, err := b.holdAndWait(ctx)
	if err != nil {
		return nil, err
	}
	e := &Export{Release: release, from: from}
	if b.size > 0 {
		from.mu.Lock()
		defer from.mu.Unlock()
		e.piece = from.pieces[addr-uintptr(b.Offset())]
		e.Chunk, e.Offset = e.piece.chunk, int(addr-e.piece.chunk.addr)
	}
	return e, nil
}

// Retire keeps the whole allocation from ever being handed out again, because a process that may still touch it can
// no longer say when it has stopped. Call it before Release.
func (e *Export) Retire() {
	if e.piece == nil {
		return
	}
	e.Chunk.hasRetired.Store(true)
	e.from.mu.Lock()
	defer e.from.mu.Unlock()
	e.piece.retired = true
}

// holdAndWait is Hold, followed by a wait for every stream that has used the memory.
func (b Buffer) holdAndWait(ctx context.Context) (addr uintptr, release func(), err error) {
	if release, err = b.Hold(); err != nil {
		return 0, nil, err
	}
	base, err := b.lock()
	if err != nil {
		release()
		return 0, nil, err
	}
	addr, marks := b.addrIn(base), base.appendMarks(nil)
	b.unlock()
	for _, m := range marks {
		if err := m.Await(ctx); err != nil {
			release()
			return 0, nil, fmt.Errorf("wait for the work on it: %w", err)
		}
	}
	b.noteAwaited()
	return addr, release, nil
}

// ExportIPC is Export by CUDA's legacy IPC.
func (b Buffer) ExportIPC(ctx context.Context) (h driver.IPCHandle, offset int, release func(), err error) {
	if err := b.checkIPC(); err != nil {
		return h, 0, nil, err
	}
	addr, release, err := b.holdAndWait(ctx)
	if err != nil {
		return h, 0, nil, err
	}
	if h, offset, err = b.Allocator().dev.drv.ExportIPC(addr); err != nil {
		release()
		return h, 0, nil, err
	}
	return h, offset, release, nil
}

func (b Buffer) checkIPC() error {
	if _, err := b.Addr(); err != nil {
		return err
	}
	switch a := b.Allocator(); {
	case a.cfg.Strategy != Direct || a.cfg.Kind != driver.GPU || a.cfg.Resource != nil || a.role != roleUser:
		return fmt.Errorf("it is from %v, and a handle names one whole driver allocation; allocate it from an allocator made with "+
			"AllocatorConfig{Strategy: Direct}", a)
	case b.size == 0:
		return fmt.Errorf("it is empty, so %v has no memory behind it", a)
	case b.ReadOnly():
		return fmt.Errorf("%w, and whoever opens a handle can write", ErrReadOnly)
	}
	return nil
}

// OpenIPC wraps size bytes at offset in another process's allocation.
func (d *Device) OpenIPC(h driver.IPCHandle, offset, size int) (Buffer, error) {
	if err := d.Enter(); err != nil {
		return Buffer{}, err
	}
	defer d.Exit()
	base, length, err := d.drv.OpenIPC(h)
	if err != nil {
		return Buffer{}, fmt.Errorf("%w; a handle must come from another process, which still holds the memory", err)
	}
	closeHandle := func() { d.releases.Do(func() error { return d.drv.CloseIPC(base) }) }
	if offset < 0 || size < 0 || offset > length || size > length-offset {
		closeHandle()
		return Buffer{}, fmt.Errorf("%d bytes at offset %d are outside its allocation of %d", size, offset, length)
	}
	b, err := d.Wrap(base+uintptr(offset), size, Wrapping{Kind: driver.GPU, KindKnown: true, Release: closeHandle})
	if err != nil {
		closeHandle()
	}
	return b, err
}
