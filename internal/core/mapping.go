package core

import (
	"os"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/sys/shm"
)

// undoList is releases that depend on one another, oldest first.
type undoList []func() error

func (u *undoList) add(step func() error) { *u = append(*u, step) }

// run works from the newest and stops at a failure, from which it can be run again.
func (u *undoList) run() error {
	for last := len(*u) - 1; last >= 0; last-- {
		if err := (*u)[last](); err != nil {
			return err
		}
		*u = (*u)[:last]
	}
	return nil
}

// mapPage gives a page addresses of its own. Whether or not it fails, undo has what it did.
func (d *Device) mapPage(page driver.Page, size int, grant func(uintptr, int) error, undo *undoList) (uintptr, error) {
	addr, err := d.drv.Reserve(size)
	if err != nil {
		return 0, err
	}
	undo.add(func() error { return d.drv.Unreserve(addr, size) })
	if err := d.drv.Map(addr, size, page); err != nil {
		return 0, err
	}
	undo.add(func() error { return d.drv.Unmap(addr, size) })
	return addr, grant(addr, size)
}

// MapShared maps another process's page, and keeps no descriptor. Call it between Enter and Exit, and unmap once,
// when the work on the memory has finished and no later than the release of a wrapped buffer.
func (d *Device) MapShared(f *os.File, size int, writable bool) (addr uintptr, unmap func(), err error) {
	page, err := d.drv.ImportPage(f, size)
	if err != nil {
		return 0, nil, err
	}
	defer d.releases.Do(func() error { return d.drv.ReleasePage(page) })
	grant, undo := d.drv.GrantRead, new(undoList)
	if writable {
		grant = d.drv.Grant
	}
	unmap = func() { d.releases.Do(undo.run) }
	if addr, err = d.mapPage(page, size, grant, undo); err != nil {
		unmap()
		return 0, nil, err
	}
	return addr, unmap, nil
}

// MapWords maps memory from shm.Create for the CPU and for streams. Call it between Enter and Exit, and unmap once,
// when the operations on the words have finished and no later than in OnClose. unmap may wait for unrelated work.
func (d *Device) MapWords(f *os.File, size int) (w driver.Words, unmap func(), err error) {
	addr, err := shm.Map(f, size)
	if err != nil {
		return w, nil, err
	}
	undo := &undoList{func() error { return shm.Unmap(addr, size) }}
	unmap = func() { d.releases.Do(undo.run) }
	words, err := d.drv.RegisterWords(addr, size)
	if err != nil {
		unmap()
		return w, nil, err
	}
	undo.add(func() error { return d.drv.UnregisterWords(words) })
	return words, unmap, nil
}
