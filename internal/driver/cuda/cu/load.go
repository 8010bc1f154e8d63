package cu

import (
	"fmt"

	"github.com/gpumem/gpumem/internal/sys/ffi"
)

// MinVersion is the oldest driver that Load accepts.
const MinVersion Version = 12000

// TooOldError is a driver older than MinVersion.
type TooOldError struct {
	Version Version
}

func (e *TooOldError) Error() string {
	return fmt.Sprintf("it supports CUDA %s, and %s is needed", e.Version, MinVersion)
}

// API is an initialised driver.
type API struct {
	Version Version
	addrs   [funcCount]uintptr
}

// Load opens the driver's library, initialises it and looks up every function.
func Load(name string) (*API, error) {
	lib, err := ffi.Load(name)
	if err != nil {
		return nil, err
	}
	version, err := start(lib)
	if err != nil {
		return nil, err
	}
	api := &API{Version: version}
	for f := Func(1); f < funcCount; f++ {
		s := symbols[f]
		if s.version <= version {
			if api.addrs[f], err = lookUp(lib, s); err != nil {
				return nil, err
			}
		}
		if !s.optional && api.addrs[f] == 0 {
			return nil, Status{f, Missing}.Err()
		}
	}
	return api, nil
}

// Caller returns a Caller, which must be released.
func (a *API) Caller() Caller { return Caller{ffi.NewFrame(), a} }

// Lacks returns the first of the functions that the driver does not have.
func (a *API) Lacks(funcs ...Func) (Func, bool) {
	for _, f := range funcs {
		if a.addrs[f] == 0 {
			return f, true
		}
	}
	return 0, false
}

func start(lib ffi.Library) (Version, error) {
	frame := ffi.NewFrame()
	defer frame.Release()
	version := ffi.New[Version](frame)
	if err := callExported(lib, frame, "cuDriverGetVersion", ffi.Addr(frame, version)); err != nil {
		return 0, err
	}
	if *version < MinVersion {
		return 0, &TooOldError{*version}
	}
	return *version, callExported(lib, frame, "cuInit", 0)
}

// lookUp returns 0 for a function that the driver lacks.
func lookUp(lib ffi.Library, s symbol) (uintptr, error) {
	frame := ffi.NewFrame()
	defer frame.Release()
	addr, found := ffi.New[uintptr](frame), ffi.New[int32](frame)
	// The other choice would make stream 0 a different stream on each thread that a goroutine visits.
	err := callExported(lib, frame, "cuGetProcAddress_v2", ffi.Addr(frame, frame.CString(s.name)),
		ffi.Addr(frame, addr), uintptr(s.version), GET_PROC_ADDRESS_LEGACY_STREAM, ffi.Addr(frame, found))
	if ResultOf(err) == ERROR_NOT_FOUND {
		return 0, nil
	}
	return *addr, err
}

// callExported calls one of the functions that are needed before any can be looked up by version.
func callExported(lib ffi.Library, frame *ffi.Frame, name string, args ...uintptr) error {
	addr := lib.Symbol(name)
	if addr == 0 {
		return &Error{name, Missing}
	}
	if result := Result(frame.Call(addr, args...)); result != SUCCESS {
		return &Error{name, result}
	}
	return nil
}
