package host

import (
	"errors"

	"github.com/gpumem/gpumem/internal/driver"
)

// LoadModule is unsupported.
func (d *Device) LoadModule([]byte) (driver.Module, error) {
	return 0, d.Supports(driver.FeatureKernels)
}

// UnloadModule is unsupported.
func (d *Device) UnloadModule(driver.Module) error { return d.Supports(driver.FeatureKernels) }

// FindFunction is unsupported.
func (d *Device) FindFunction(driver.Module, string) (driver.FunctionInfo, error) {
	return driver.FunctionInfo{}, d.Supports(driver.FeatureKernels)
}

// AllowShared is unsupported.
func (d *Device) AllowShared(driver.Function, int) error { return d.Supports(driver.FeatureKernels) }

// Launch queues the kernel's twin. A memory fault in it loses the device.
func (d *Device) Launch(s driver.Stream, l *driver.Launch) error {
	if l.Twin == nil {
		return errors.New("launch: the kernel has no twin for the host device")
	}
	twin, args := l.Twin, l.Args.Clone()
	return d.submit(s, op{code: opRun, kernel: true, fn: func() { twin(args) }})
}
