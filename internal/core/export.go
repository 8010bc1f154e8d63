package core

import (
	"context"
	"fmt"

	"github.com/gpumem/gpumem/internal/driver"
)

// Export is a hold on a buffer of a shareable allocator, and where another process finds it.
type Export struct {
	Chunk     *Chunk     // nil for an empty buffer
	Allocator *Allocator // likewise
	Offset    int
	// Release ends the hold.
	Release func()

	retire func(Claim) (lift func()) // nil for an empty buffer
}

// Export holds b, and waits for the work that has been queued on its memory.
func (b Buffer) Export(ctx context.Context) (*Export, error) {
	if _, err := b.Addr(); err != nil {
		return nil, err
	}
	from, ok := b.Allocator().strategy.(exporter)
	if !ok && b.size > 0 {
		return nil, b.Allocator().errNotShareable()
	}
	addr, release, err := b.holdAndWait(ctx)
	if err != nil {
		return nil, err
	}
	e := &Export{Release: release}
	if b.size > 0 {
		from.export(e, addr, addr-uintptr(b.Offset()))
	}
	return e, nil
}

// Retire keeps the whole allocation from being handed out again until lift is called, once, because a process that may
// still touch it can no longer say when it has stopped. Call it before Release, and only if there is a Chunk.
func (e *Export) Retire(claim Claim) (lift func()) { return e.retire(claim) }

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
	if h, offset, err = b.Allocator().dev.drv.Optional().ExportIPC(addr); err != nil {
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
	return b.Allocator().dev.drv.Supports(driver.FeatureLegacyIPC)
}
