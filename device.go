package gpumem

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"

	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/driver/backends"
	"github.com/gpumem/gpumem/internal/ops"
	"github.com/gpumem/gpumem/internal/sys/callargs"
)

// Device is a GPU, or the host device that stands in for one.
type Device core.Device

func (d *Device) core() *core.Device { return (*core.Device)(d) }

// Option is a setting of [Open].
type Option func(*openSettings)

type openSettings struct{ backend backends.Config }

// WithLogger sends diagnostics to logger. By default there are none.
func WithLogger(logger *slog.Logger) Option {
	return func(s *openSettings) { s.backend.Logger = logger }
}

// WithHostCapacity sets how many bytes of [GPU] memory the host device has; by default, the machine's memory. It may
// be more than that, since memory costs nothing until it is touched. A GPU ignores it.
func WithHostCapacity(bytes int) Option {
	return func(s *openSettings) { s.backend.HostCapacity = bytes }
}

// Open opens "cuda:N" or "host". Given "", it takes $GPUMEM_DEVICE, else cuda:0, else host if the machine has no
// NVIDIA driver or no GPU. A GPU that is present but broken is an error, and a named device never falls back.
//
// A GPU is used through its primary context, so addresses and streams are valid in every CUDA library of the process.
func Open(name string, opts ...Option) (*Device, error) {
	dev, err := ops.Open(name, callargs.Apply(openSettings{}, opts).backend)
	if name == "" {
		return (*Device)(dev), fail("open the default device", err)
	}
	return (*Device)(dev), fail(fmt.Sprintf("open %q", name), err)
}

// DeviceInfo describes a device.
type DeviceInfo struct {
	Name    string // what Open takes: "cuda:0" or "host"
	Backend string // "cuda" or "host"
	Model   string
	UUID    string
	// DriverVersion is the newest CUDA version that the driver supports, such as "13.0". The host device has none.
	DriverVersion string
	Memory        int // bytes

	_ [0]func()
}

func describe(info driver.Info) DeviceInfo {
	if info == (driver.Info{}) {
		return DeviceInfo{}
	}
	return DeviceInfo{
		Name: info.Name(), Backend: info.Backend, Model: info.Model, UUID: info.UUID, DriverVersion: info.Driver, Memory: info.Memory,
	}
}

// Devices lists the machine's GPUs and then the host device, without opening any. If the NVIDIA driver is present
// but broken, it returns the host device along with the error.
func Devices() ([]DeviceInfo, error) {
	found, err := backends.List()
	infos := make([]DeviceInfo, len(found))
	for i, info := range found {
		infos[i] = describe(info)
	}
	return infos, fail("list devices", err)
}

// Info describes the device.
func (d *Device) Info() DeviceInfo { return describe(d.core().Info()) }

// String is the device's name.
func (d *Device) String() string { return cmp.Or(d.Info().Name, "no device") }

// Available reports the bytes of device memory that no allocator or process holds. Idle memory in this program's pools
// does not count as free.
func (d *Device) Available() (free int, err error) {
	err = d.core().Call(func(drv driver.Device) (err error) {
		free, err = drv.Available()
		return err
	})
	return free, fail("read free memory", err)
}

// KindOf reports what an address points into. One that the device does not know is [Host].
func (d *Device) KindOf(ptr uintptr) (Kind, error) {
	var kind driver.Kind
	err := d.core().Call(func(drv driver.Device) (err error) {
		kind, err = drv.KindOf(ptr)
		return err
	})
	return Kind(kind), fail("find the kind of an address", err)
}

// Do runs fn on one OS thread with the device's context current, as other CUDA libraries need, and then restores
// the thread. It returns fn's error unchanged. fn must not close the device.
func (d *Device) Do(fn func() error) error {
	if fn == nil {
		return fail("do", errors.New("the function is nil"))
	}
	called := false
	err := d.core().Call(func(drv driver.Device) error {
		return drv.Do(func() error {
			called = true
			return fn()
		})
	})
	if called {
		return err
	}
	return fail("do", err)
}

// Close waits for queued work, then closes everything made from the device. Buffers that were still live are
// released and reported with [ErrLeak]. While a [Buffer.Hold] lasts it fails with [ErrBusy], and the device stays
// open. Closing again does nothing.
func (d *Device) Close() error { return fail("close "+d.Info().Name, d.core().Close()) }

// WrapOption is a setting of [Device.Wrap].
type WrapOption func(*wrapSettings)

type wrapSettings struct{ core core.Wrapping }

// WithKind states the memory's kind instead of asking the driver.
func WithKind(kind Kind) WrapOption {
	return func(s *wrapSettings) { s.core.Kind, s.core.KindKnown = driver.Kind(kind), true }
}

// WithReadOnly makes the buffer refuse writes.
func WithReadOnly() WrapOption { return func(s *wrapSettings) { s.core.ReadOnly = true } }

// WithRelease has release called once, on any goroutine, when the buffer's last owner has freed it and the work
// queued on it has finished. It is not called if Wrap fails.
func WithRelease(release func()) WrapOption {
	return func(s *wrapSettings) { s.core.Release = release }
}

// Wrap makes a Buffer of memory that was allocated elsewhere, and is not in the Go heap. The memory must stay valid
// until the buffer has been freed and its work has finished. The buffer cannot grow, and is left out of statistics.
func (d *Device) Wrap(ptr uintptr, size int, opts ...WrapOption) (Buffer, error) {
	b, err := d.core().Wrap(ptr, size, callargs.Apply(wrapSettings{}, opts).core)
	return bufferOf(b), fail("wrap memory", err)
}
