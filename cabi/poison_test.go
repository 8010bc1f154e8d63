package cabi_test

import (
	"bytes"
	"errors"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/cabi"
	"github.com/gpumem/gpumem/gpumemtest"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/testutil/must"
)

func TestPoisonSparesTheWorkOfADestroyedStream(t *testing.T) {
	const size = 4096
	dev := gpumemtest.Open(t)
	drv := (*core.Device)(dev).Driver()
	engine := must.Get(cabi.New(dev.Allocator(gpumem.GPU)))
	defer engine.Close()
	seen := must.Get(dev.Allocator(gpumem.Pinned).Alloc(nil, size))
	defer seen.Free()

	old, resume := must.Get(drv.NewStream(0)), make(chan struct{})
	ptr := must.Get(engine.Alloc(uintptr(old), size, 0))
	must.Pass(t, errors.Join(drv.Fill(old, ptr, 7, 1, size), drv.Synchronize(), drv.Run(old, func() { <-resume })))
	must.Pass(t, errors.Join(drv.Copy(old, must.Get(core.Handle(seen).Buffer().Addr()), ptr, size), drv.DestroyStream(old)))

	reborn, idle := must.Get(drv.NewStream(0)), make(chan struct{}) // It gets the old handle.
	must.Pass(t, errors.Join(engine.Free(ptr), drv.Run(reborn, func() { close(idle) })))
	<-idle
	close(resume)
	must.Pass(t, errors.Join(drv.Synchronize(), drv.DestroyStream(reborn)))
	if got := must.Get(seen.Bytes()); !bytes.Equal(got, bytes.Repeat([]byte{7}, size)) {
		t.Errorf("the stream read %v", got[:8])
	}
}

func TestTheRaceCheckerAllowsForAnEnginesWork(t *testing.T) {
	dev := gpumemtest.Open(t)
	drv := (*core.Device)(dev).Driver()
	engine := must.Get(cabi.New(dev.Allocator(gpumem.GPU)))
	defer engine.Close()
	s, theirs := must.Get(dev.NewStream()), must.Get(drv.NewStream(0))
	for value := range byte(3) {
		ptr := must.Get(engine.Alloc(uintptr(theirs), 100, 0))
		must.Pass(t, errors.Join(drv.Fill(theirs, ptr, uint32(value), 1, 100), drv.Synchronize()))
		got := make([]byte, 100)
		must.Get(must.Get(engine.Buffer(ptr)).ReaderAt(t.Context(), s).ReadAt(got, 0))
		must.Pass(t, engine.Free(ptr))
		if got[99] != value {
			t.Errorf("read %d, not %d", got[99], value)
		}
	}
	must.Pass(t, drv.DestroyStream(theirs))
}
