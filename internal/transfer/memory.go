package transfer

import (
	"context"
	"fmt"
	"sync/atomic"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/sys/backlog"
)

// pinnedMemory takes an engine's memory from the driver, counts it and gives it back.
type pinnedMemory struct {
	drv    driver.Device
	bytes  atomic.Int64
	failed backlog.Backlog
	// freeing is a lock that waits can give up on. A free can block in the driver until all running work has finished.
	freeing chan struct{}
}

// block is one allocation of the driver's.
type block struct {
	addr uintptr
	size int
}

func (p *pinnedMemory) alloc(size int) (uintptr, error) {
	addr, err := p.drv.Alloc(driver.Pinned, size)
	if err != nil {
		return 0, fmt.Errorf("pinned staging memory: %w", err)
	}
	p.bytes.Add(int64(size))
	return addr, nil
}

// free also tries again the frees that failed before.
func (p *pinnedMemory) free(blocks []block) error {
	for _, b := range blocks {
		p.failed.Add(func() error {
			err := p.drv.Free(driver.Pinned, b.addr, b.size)
			if err == nil {
				p.bytes.Add(-int64(b.size))
			}
			return err
		})
	}
	return p.failed.Retry()
}

// trim frees what takeIdle returns. If ctx ends first, that goes on in the background.
func (p *pinnedMemory) trim(ctx context.Context, takeIdle func() []block) error {
	if p.bytes.Load() == 0 {
		return nil
	}
	select {
	case p.freeing <- struct{}{}:
	case <-ctx.Done():
		return ctx.Err()
	}
	idle, done := takeIdle(), make(chan error, 1)
	go func() {
		err := p.free(idle)
		<-p.freeing
		done <- err
	}()
	select {
	case err := <-done:
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}

// close frees the last blocks, and leaves to releases what fails.
func (p *pinnedMemory) close(blocks []block, releases *backlog.Backlog) {
	p.freeing <- struct{}{}
	defer func() { <-p.freeing }()
	if p.free(blocks) != nil {
		releases.Add(p.failed.Retry)
	}
}
