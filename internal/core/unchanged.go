package core

import (
	"slices"

	"github.com/gpumem/gpumem/internal/mem/pool"
)

// promise is one declaration that an allocator's contents stay as they are.
type promise struct {
	allocs int64 // the allocator's count at that time, by which the warm path ends the promise without knowing of it
}

// SetUnchanged makes a new promise, or ends the present one.
func (a *Allocator) SetUnchanged(unchanged bool) error {
	if err := a.enter(); err != nil {
		return err
	}
	defer a.exit()
	if err := a.requirePages("sleep, and so gain by being unchanged"); err != nil {
		return err
	}
	if unchanged {
		a.sleep.promised.Store(&promise{a.usage().Allocs})
	} else {
		a.EndPromise()
	}
	return nil
}

// EndPromise is for whatever hands out the allocator's memory with no new buffer.
func (a *Allocator) EndPromise() { a.sleep.promised.Store(nil) }

// Unchanged reports whether a promise holds.
func (a *Allocator) Unchanged() bool { return a.promise() != nil }

func (a *Allocator) promise() *promise {
	if p := a.sleep.promised.Load(); p != nil && p.allocs == a.usage().Allocs {
		return p
	}
	return nil
}

// hasCopyOf reports whether the copy was made under a promise that still holds, and has all the live pages.
func (z *sleepState) hasCopyOf(live []pool.Extent, holding *promise) bool {
	return holding != nil && holding == z.copiedUnder && !slices.ContainsFunc(live, func(e pool.Extent) bool { return !z.covers(e) })
}

func (z *sleepState) covers(e pool.Extent) bool {
	addr := e.Addr
	for at := z.savedAt(addr); addr < e.Addr+uintptr(e.Size); at++ {
		if at < 0 || at == len(z.saved) || addr < z.saved[at].addr || addr >= z.saved[at].end() {
			return false
		}
		addr = z.saved[at].end()
	}
	return true
}
