package ops

import (
	"fmt"
	"os"

	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/sys/backlog"
	"github.com/gpumem/gpumem/internal/sys/shm"
)

// OpenIPC wraps size bytes at offset in another process's allocation.
func OpenIPC(d *core.Device, h driver.IPCHandle, offset, size int) (core.Buffer, error) {
	if err := d.Enter(); err != nil {
		return core.Buffer{}, err
	}
	defer d.Exit()
	if err := d.Driver().Supports(driver.FeatureLegacyIPC); err != nil {
		return core.Buffer{}, err
	}
	base, length, err := d.Driver().Optional().OpenIPC(h)
	if err != nil {
		return core.Buffer{}, fmt.Errorf("%w; a handle must come from another process, which still holds the memory", err)
	}
	closeHandle := func() { d.Releases().Do(func() error { return d.Driver().Optional().CloseIPC(base) }) }
	if offset < 0 || size < 0 || offset > length || size > length-offset {
		closeHandle()
		return core.Buffer{}, fmt.Errorf("%d bytes at offset %d are outside its allocation of %d", size, offset, length)
	}
	b, err := d.Wrap(base+uintptr(offset), size, core.Wrapping{Kind: driver.GPU, KindKnown: true, Release: closeHandle})
	if err != nil {
		closeHandle()
	}
	return b, err
}

// MapShared maps another process's page, and keeps no descriptor. Call it between Enter and Exit, and unmap once,
// when the work on the memory has finished and no later than the release of a wrapped buffer.
func MapShared(d *core.Device, f *os.File, size int, writable bool) (addr uintptr, unmap func(), err error) {
	page, err := d.Driver().Optional().ImportPage(f, size)
	if err != nil {
		return 0, nil, err
	}
	defer d.Releases().Do(func() error { return d.Driver().Optional().ReleasePage(page) })
	grant, undo := d.Driver().Optional().GrantRead, new(backlog.Steps)
	if writable {
		grant = d.Driver().Optional().Grant
	}
	unmap = func() { d.Releases().Do(undo.Run) }
	if addr, err = d.MapPage(page, size, grant, undo); err != nil {
		unmap()
		return 0, nil, err
	}
	return addr, unmap, nil
}

// MapWords maps memory from shm.Create for the CPU and for streams. Call it between Enter and Exit, and unmap once,
// when the operations on the words have finished and no later than in OnClose. unmap may wait for unrelated work.
func MapWords(d *core.Device, f *os.File, size int) (w driver.Words, unmap func(), err error) {
	addr, err := shm.Map(f, size)
	if err != nil {
		return w, nil, err
	}
	undo := &backlog.Steps{func() error { return shm.Unmap(addr, size) }}
	unmap = func() { d.Releases().Do(undo.Run) }
	words, err := d.Driver().RegisterWords(addr, size)
	if err != nil {
		unmap()
		return w, nil, err
	}
	undo.Add(func() error { return d.Driver().UnregisterWords(words) })
	return words, unmap, nil
}
