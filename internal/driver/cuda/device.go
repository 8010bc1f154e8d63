// Package cuda is driver.Device on an NVIDIA GPU. It loads the driver's library at run time and works in the
// primary context, so its addresses and streams are valid in every other CUDA library of the process.
package cuda

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"runtime"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/mem/hostmem"
	"github.com/gpumem/gpumem/internal/sys/ffi"
)

const defaultPinPiece = 4 * bytesize.GiB

// Config holds the settings of Open. The zero value is the default.
type Config struct {
	// Library is loaded in place of libcuda.so.1.
	Library string
	// Logger receives diagnostics. It may be nil.
	Logger *slog.Logger
	// PinPiece is the most memory that one driver call pins, a multiple of 2 MiB; by default 4 GiB. A call stalls
	// other users of the driver for as long as it takes, and a very large one fails.
	PinPiece int
}

// Device is an open GPU. Its methods are documented in package driver.
type Device struct {
	*gpu
	context uintptr
	log     *slog.Logger
	latch   driver.Latch
	pinned  pinner
	events  waiter[driver.Event]
	runs    runner
	frees   freeEvents
	open    openPages
}

var _ driver.Device = (*Device)(nil)

// Open opens the GPU with the given CUDA ordinal. If the machine has none, or no driver, the error wraps
// driver.ErrNoGPU.
func Open(ordinal int, cfg Config) (*Device, error) {
	piece := cmp.Or(cfg.PinPiece, defaultPinPiece)
	if piece < 0 || piece%hostmem.HugePage != 0 {
		return nil, fmt.Errorf("PinPiece is %d bytes; it must be a positive multiple of 2 MiB", piece)
	}
	g, err := find(cfg.Library, ordinal)
	if err != nil {
		return nil, err
	}
	d := &Device{gpu: g, log: cmp.Or(cfg.Logger, slog.New(slog.DiscardHandler))}
	d.pinned.init(d, piece)
	d.events.init(d.queryEvent)
	d.runs.init(d)
	if err := d.retainContext(); err != nil {
		return nil, fmt.Errorf("create a context on %s: %w; see in nvidia-smi whether another process has filled "+
			"the GPU or holds it exclusively", g.info.Name(), err)
	}
	// Allocating pinned memory later could wait behind a stream that a function is holding back.
	if err := d.runs.addSlab(); err != nil {
		return nil, errors.Join(fmt.Errorf("set up %s: %w", g.info.Name(), err), d.releaseContext())
	}
	return d, nil
}

func find(library string, ordinal int) (*gpu, error) {
	api, count, err := load(library)
	if err != nil {
		return nil, err
	}
	if ordinal < 0 || ordinal >= count {
		return nil, fmt.Errorf("there is no cuda:%d: the last GPU that this process sees is cuda:%d; choose another, "+
			"or check CUDA_VISIBLE_DEVICES", ordinal, count-1)
	}
	g, err := describe(api, ordinal)
	if err == nil && !g.unified {
		return nil, fmt.Errorf("%s has no unified addressing: %w; use a newer GPU", g.info.Name(), errors.ErrUnsupported)
	}
	return g, err
}

func (d *Device) retainContext() error {
	c := d.api.Caller()
	defer c.Release()
	context := ffi.New[uintptr](c.Frame)
	err := d.check(c.DevicePrimaryCtxRetain(context, d.id))
	d.context = *context
	return err
}

func (d *Device) releaseContext() error {
	c := d.api.Caller()
	defer c.Release()
	return d.check(c.DevicePrimaryCtxRelease(d.id))
}

// Info implements driver.Device.
func (d *Device) Info() driver.Info { return d.info }

// Latch implements driver.Device.
func (d *Device) Latch() *driver.Latch { return &d.latch }

// Do implements driver.Device.
func (d *Device) Do(fn func() error) (err error) {
	if err := d.latch.Err(); err != nil {
		return err
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	c := d.api.Caller()
	defer c.Release()
	// Setting the context back is right whatever fn makes current; popping it would not be.
	found := ffi.New[uintptr](c.Frame)
	if err := d.check(c.CtxGetCurrent(found)); err != nil {
		return err
	}
	if err := d.check(c.CtxSetCurrent(d.context)); err != nil {
		return err
	}
	defer func() {
		if restored := d.check(c.CtxSetCurrent(*found)); err == nil {
			err = restored
		}
	}()
	return fn()
}

// Close implements driver.Device. It waits for the functions that Run has queued.
func (d *Device) Close() error {
	err := d.runs.close()
	d.events.close()
	err = errors.Join(err, d.pinned.close(), d.releaseContext())
	if errors.Is(err, driver.ErrDeviceLost) {
		return nil // What a lost context still holds cannot be given back, and the latch has the cause.
	}
	return err
}
