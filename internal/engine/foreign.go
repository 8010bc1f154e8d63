package engine

import (
	"fmt"
	"sync"

	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/mem/hostmem"
)

// maxForeign is the most bytes of one view. Each window starts at a multiple of it, and is twice as long.
const maxForeign = min(1<<40, core.MaxSize/2)

// Foreign makes buffers of an engine's own memory, which the engine keeps valid and in order. They are views of a few wrapped
// ranges of addresses that are never freed, because a free would ask about streams, perhaps during a capture.
//
// The zero value is ready, and serves one device.
type Foreign struct {
	mu      sync.Mutex
	windows map[uintptr]core.Buffer // by their first address
}

// View refuses memory that the device's kernels cannot use, as far as its two ends show that.
func (f *Foreign) View(dev *core.Device, addr uintptr, size int) (core.Buffer, error) {
	last := addr + uintptr(max(size, 1)) - 1
	if size < 0 || size > maxForeign || addr < firstAddress || last < addr || !reachable(dev, addr) || !reachable(dev, last) {
		return core.Buffer{}, fmt.Errorf("%w: the %d bytes at %#x are not memory of %s", ErrInvalid, size, addr, dev.Info().Name())
	}
	return f.slice(dev, addr, size)
}

// Empty is a buffer of no bytes.
func (f *Foreign) Empty(dev *core.Device) (core.Buffer, error) { return f.slice(dev, firstAddress, 0) }

func (f *Foreign) slice(dev *core.Device, addr uintptr, size int) (core.Buffer, error) {
	start := max(addr/maxForeign*maxForeign, firstAddress)
	f.mu.Lock()
	defer f.mu.Unlock()
	window, known := f.windows[start]
	if !known {
		var err error
		if window, err = dev.Wrap(start, 2*maxForeign, core.Wrapping{Kind: driver.GPU, KindKnown: true}); err != nil {
			return core.Buffer{}, err
		}
		if f.windows == nil {
			f.windows = map[uintptr]core.Buffer{}
		}
		f.windows[start] = window
	}
	return window.Slice(int(addr-start), size)
}

// firstAddress keeps the lowest window from starting at nil.
const firstAddress = 4096

func reachable(dev *core.Device, addr uintptr) bool {
	if !dev.Info().CUDA {
		return !hostmem.Unmapped(addr)
	}
	var kind driver.Kind
	err := dev.Call(func(drv driver.Device) (err error) {
		kind, err = drv.KindOf(addr)
		return err
	})
	return err == nil && kind != driver.Host
}
