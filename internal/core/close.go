package core

import (
	"errors"
	"fmt"

	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/format/display"
)

// Close waits for the work on the allocator's memory, releases it, and reports buffers that were still live.
func (a *Allocator) Close() error {
	if a == nil || a.dev == nil {
		return nil
	}
	if a.role != roleUser {
		if a.gate.isShut() {
			return nil
		}
		return errors.New("a default pool closes with its device; use Trim to give its memory back")
	}
	if err := a.Shut(); err != nil {
		return err
	}
	return a.close()
}

// Shut is the first step of Close, and the only one that can be refused. It turns later calls away, and leaves the
// memory in place.
func (a *Allocator) Shut() error {
	a.mu.Lock() // Holds are counted under this lock, so none can begin between the check and the shutting.
	defer a.mu.Unlock()
	err := a.errIfHeld()
	if err == nil {
		a.shut()
	}
	return err
}

func (a *Allocator) refuseIfHeld() error {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.errIfHeld()
}

func (a *Allocator) errIfHeld() error {
	if a.holds == 0 {
		return nil
	}
	return fmt.Errorf("%w: %v has %s on its memory; release each Hold and export, and withdraw what is published, first", ErrBusy, a, display.Count(a.holds, "hold"))
}

func (a *Allocator) shut() {
	a.gate.shut()
	a.cancel()
}

func (a *Allocator) close() error {
	a.closing.Lock()
	defer a.closing.Unlock()
	if a.finished {
		return nil
	}
	a.finished = true
	a.shut()
	<-a.gate.empty
	a.revokeGraphs()
	leak := a.revokeAll()
	if err := a.release(); err != nil {
		a.dev.releases.Add(a.release)
		a.dev.logger.Warn("release put off until the device closes", "allocator", a.cfg.Name, "error", err)
	}
	a.dev.unregister(a)
	if a.cfg.Budget != nil {
		a.cfg.Budget.leave(a)
	}
	a.dev.freed.Notify()
	return leak
}

func (a *Allocator) release() error {
	if err := AwaitAll(a.strategy.marks()); err != nil {
		return err
	}
	a.strategy.close()
	a.dropCopy()
	a.sleep.freeing.Wait()
	return a.releases.Retry()
}

// revokeAll frees what the user has not, and waits until no call has a ref on any of it.
func (a *Allocator) revokeAll() (leak error) {
	wake := make(chan struct{}, 1)
	defer a.dev.freed.Watch(wake)()
	var owners, bytes int
	holders := a.holders(nil)
	for _, sh := range a.allShards() {
		live, size := sh.detach()
		for _, b := range live {
			_ = b.Free() // Its owner may have been quicker.
		}
		owners, bytes = owners+len(live), bytes+size
		for !sh.idle() {
			<-wake
		}
	}
	if owners == 0 {
		return nil
	}
	what := a.String()
	if a.role == roleInternal {
		what = "wrapped memory on " + a.dev.name
	}
	return fmt.Errorf("%w: %s of %s in %s%s", ErrLeak, display.Count(owners, "buffer"), bytesize.Format(bytes), what, holders)
}

func (d *Device) unregister(a *Allocator) {
	last := a.usage()
	d.mu.Lock()
	defer d.mu.Unlock()
	d.allocators[a.slot] = nil
	if a.role != roleInternal {
		d.closedUsage[a.cfg.Kind].addCounts(last)
	}
}

// RefuseIfHeld gives the error of a Close that a Hold would refuse.
func (d *Device) RefuseIfHeld() error {
	for _, a := range d.liveAllocators() {
		if err := a.refuseIfHeld(); err != nil {
			return err
		}
	}
	return nil
}
