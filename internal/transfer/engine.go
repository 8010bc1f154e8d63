// Package transfer moves bytes between Go and a device, in stream order.
//
// The device never works on Go memory. Bytes pass through a ring of pinned slots: an upload copies a piece into a
// slot and queues a copy from it, and a download queues a copy into a slot, waits, and copies the piece out. One core
// copies far more slowly than the link carries, so large transfers split their pieces among goroutines.
//
// Copies between buffers that need pinned memory on their way borrow an [Area] instead of slots.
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
	memory  pinnedMemory
	pinned  ring
	bounces areas
	relays  areas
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
	e.memory.drv, e.memory.freeing = drv, make(chan struct{}, 1)
	e.pinned.init(&e.memory, &e.cfg)
	e.bounces.init(&e.memory, cfg.Bounces)
	e.relays.init(&e.memory, cfg.Relays)
	return e
}

// PinnedBytes is the bytes that the engine has pinned.
func (e *Engine) PinnedBytes() int { return int(e.memory.bytes.Load()) }

// Marks lists the work that may still touch the engine's memory.
func (e *Engine) Marks() []timeline.Mark {
	marks := e.pinned.marks()
	for _, set := range e.areaSets() {
		marks = append(marks, set.marks()...)
	}
	return marks
}

// Trim gives back the memory that no transfer or queued work is using.
func (e *Engine) Trim(ctx context.Context) error {
	return e.memory.trim(ctx, func() []block {
		marks := e.Marks()
		spin(func() bool { return pollAll(marks) }) // Even an idle stream takes a moment to reach a new fence.
		return e.takeMemory(false)
	})
}

// Close releases the memory. No transfer is running, and Marks have been reached.
func (e *Engine) Close(releases *backlog.Backlog) { e.memory.close(e.takeMemory(true), releases) }

// takeMemory takes what is idle out of use. Only a lost device, whose marks are never reached, needs all.
func (e *Engine) takeMemory(all bool) []block {
	blocks := e.pinned.takeMemory(all)
	for _, set := range e.areaSets() {
		blocks = append(blocks, set.takeMemory(all)...)
	}
	return blocks
}

func (e *Engine) areaSets() [4]*areaSet {
	return [...]*areaSet{&e.bounces.large, &e.bounces.small, &e.relays.large, &e.relays.small}
}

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
