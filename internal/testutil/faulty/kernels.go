package faulty

import "github.com/gpumem/gpumem/internal/driver"

//revive:disable:exported driver.Device documents these methods.

const kernels = feature(driver.FeatureKernels)

func module(m driver.Module) object { return object{what: "module", id: uint64(m)} }

func (d *Device) LoadModule(image []byte) (driver.Module, error) {
	return create(d, "LoadModule", func() (driver.Module, error) { return d.optional.LoadModule(image) }, module, kernels)
}

func (d *Device) UnloadModule(m driver.Module) error {
	return d.release("UnloadModule", module(m), func() error { return d.optional.UnloadModule(m) })
}

func (d *Device) FindFunction(m driver.Module, name string) (driver.FunctionInfo, error) {
	return query(d, "FindFunction", func() (driver.FunctionInfo, error) { return d.optional.FindFunction(m, name) }, module(m))
}

func (d *Device) AllowShared(f driver.Function, size int) error {
	return d.call("AllowShared", func() error { return d.optional.AllowShared(f, size) }, kernels)
}

func (d *Device) Launch(s driver.Stream, l *driver.Launch) error {
	return d.call("Launch", func() error { return d.inner.Launch(s, l) }, stream(s))
}
