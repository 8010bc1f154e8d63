// Package transfer moves bytes between Go and a device, in stream order.
//
// The device never works on Go memory. Bytes pass through a ring of pinned slots: an upload copies a piece into a
// slot and queues a copy from it, and a download queues a copy into a slot, waits, and copies the piece out. One core
// copies far more slowly than the link carries, so large transfers split their pieces among goroutines.
//
// Whatever a call returns, it is done with the caller's slice or reader.
package transfer

import (
	"context"
	"errors"
	"sync/atomic"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/mem/timeline"
	"github.com/gpumem/gpumem/internal/sys/backlog"
)

// Engine makes one device's transfers. Any goroutine may use it.
type Engine struct {
	cfg     Config
	drv     driver.Device
	checked checkedCopier // nil if the driver lacks the method
	pinned  ring
	stores  storeChooser
	filled  atomic.Int64 // slots that uploads have filled
}

// checkedCopier is a driver with one call that checks for a graph capture and copies, which is faster than two calls.
type checkedCopier interface {
	CopyUnlessCapturing(s driver.Stream, dst, src uintptr, size int) (capturing bool, err error)
}

// Target is the device's side of a transfer. The caller keeps the memory in place until the transfer has returned.
type Target struct {
	Timeline *timeline.Timeline
	Addr     uintptr
	Kind     driver.Kind
}

func (t Target) plus(offset int) Target {
	t.Addr += uintptr(offset)
	return t
}

// New makes an engine, which holds no memory until it needs some.
func New(drv driver.Device, cfg Config) *Engine {
	e := &Engine{cfg: cfg, drv: drv}
	e.stores.bypass = cfg.Workers < cfg.LinkWorkers
	e.checked, _ = drv.(checkedCopier)
	e.pinned.init(drv, &e.cfg)
	return e
}

// PinnedBytes is the bytes that the engine has pinned.
func (e *Engine) PinnedBytes() int { return int(e.pinned.bytes.Load()) }

// Marks lists the work that may still touch the engine's memory.
func (e *Engine) Marks() []timeline.Mark { return e.pinned.marks() }

// Close releases the memory. No transfer is running, and Marks have been reached.
func (e *Engine) Close(releases *backlog.Backlog) { e.pinned.close(releases) }

// queueCopy refuses a capturing stream, whose graph would go on using a slot after its reuse.
func (e *Engine) queueCopy(line *timeline.Timeline, dst, src uintptr, size int) error {
	if e.checked == nil {
		return line.QueueUncaptured(func(s driver.Stream) error { return e.drv.Copy(s, dst, src, size) })
	}
	return line.Queue(func(s driver.Stream) error {
		capturing, err := e.checked.CopyUnlessCapturing(s, dst, src, size)
		if capturing {
			return timeline.ErrCapturing
		}
		return err
	})
}

func refuseCapture(line *timeline.Timeline) error {
	return line.QueueUncaptured(func(driver.Stream) error { return nil })
}

// syncIgnoringFault waits for the work queued so far. A failure of that work is not an error here.
func syncIgnoringFault(ctx context.Context, line *timeline.Timeline) error {
	if err := line.Sync(ctx); !errors.Is(err, line.Fault()) {
		return err
	}
	return nil
}
