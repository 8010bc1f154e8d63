package core

import (
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/pool"
)

// CheckFit gives the out-of-memory error at once if buffers of size bytes in all cannot fit beside those in use. It
// takes nothing, so passing is no promise.
func (a *Allocator) CheckFit(size int) error {
	if err := a.enter(); err != nil {
		return err
	}
	defer a.exit()
	more := size - (a.meter.Used() - a.usage().InUse)
	if more <= 0 {
		return nil
	}
	if more > a.account.Room() {
		return a.outOfMemory(size, &pool.Shortage{})
	}
	if free := a.deviceFree(); free >= 0 && more > free {
		return a.outOfMemory(size, &pool.Shortage{Refusal: driver.ErrOutOfMemory})
	}
	return nil
}
