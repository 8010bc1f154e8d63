package cu

import "github.com/gpumem/gpumem/internal/sys/ffi"

// ModuleGetFunctionAt is ModuleGetFunction for a name outside the frame, which a mangled one may not fit.
func (c Caller) ModuleGetFunctionAt(function *uintptr, module, name uintptr) Status {
	return c.call(FnModuleGetFunction, ffi.Addr(c.Frame, function), module, name)
}
