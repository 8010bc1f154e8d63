// Package cu is the CUDA driver's C ABI. It is generated from the headers for the names in names.txt:
//
//	CUDA_INCLUDE=/usr/local/cuda/include go generate
//
// Names are the header's without their prefix. Each function is looked up at the version of the typedef that it
// was generated from, so a newer driver cannot substitute another signature.
package cu

//go:generate go run ./gen

import (
	"errors"
	"fmt"

	"github.com/gpumem/gpumem/internal/sys/ffi"
)

// Result is a CUresult.
type Result int32

// Missing is the result of a function that the driver lacks.
const Missing Result = -1

func (r Result) String() string {
	if name, ok := resultNames[r]; ok {
		return fmt.Sprintf("%s (%d)", name, int32(r))
	}
	return fmt.Sprintf("CUDA error %d", int32(r))
}

// Func identifies a driver function.
type Func uint16

func (f Func) String() string { return symbols[f].name }

type symbol struct {
	name     string
	version  Version
	optional bool
}

// Version is a CUDA version as the driver counts it: 12080 is 12.8.
type Version int32

func (v Version) String() string { return fmt.Sprintf("%d.%d", v/1000, v%1000/10) }

// Status is the outcome of a call. It is a value so that expected failures, such as "not ready", make no garbage.
type Status struct {
	Func   Func
	Result Result
}

// OK reports success.
func (s Status) OK() bool { return s.Result == SUCCESS }

// Err is nil on success, and otherwise an *Error.
func (s Status) Err() error {
	if s.OK() {
		return nil
	}
	return &Error{s.Func.String(), s.Result}
}

// Error is a failed call.
type Error struct {
	Func   string
	Result Result
}

func (e *Error) Error() string {
	if e.Result == Missing {
		return "the NVIDIA driver has no " + e.Func + "; install a newer one"
	}
	return e.Func + ": " + e.Result.String()
}

// Is matches errors.ErrUnsupported when the driver or the GPU cannot do what was asked.
func (e *Error) Is(target error) bool {
	return target == errors.ErrUnsupported && (e.Result == Missing || e.Result == ERROR_NOT_SUPPORTED)
}

// Caller makes calls for one goroutine. Pointer arguments must come from its Frame.
type Caller struct {
	Frame *ffi.Frame
	api   *API
}

// Release ends the use of the Caller and its Frame.
func (c Caller) Release() { c.Frame.Release() }

func (c Caller) call(f Func, args ...uintptr) Status {
	addr := c.api.addrs[f]
	if addr == 0 {
		return Status{f, Missing}
	}
	return Status{f, Result(c.Frame.Call(addr, args...))}
}

// ResultOf finds the driver's result in an error. It is SUCCESS if the error did not come from the driver.
func ResultOf(err error) Result {
	if failed, ok := errors.AsType[*Error](err); ok {
		return failed.Result
	}
	return SUCCESS
}
