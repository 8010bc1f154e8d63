package libnccl

import "github.com/gpumem/gpumem/internal/sys/ffi"

// MemAlloc takes memory of the current device that is fit for windows.
func (l *Library) MemAlloc(size int) (uintptr, error) {
	f := ffi.NewFrame()
	defer f.Release()
	out := ffi.New[uintptr](f)
	if err := l.call(l.memAlloc, ffi.Addr(f, out), uintptr(size)); err != nil {
		return 0, err
	}
	l.regions.Store(*out, size)
	return *out, nil
}

// MemFree gives back what MemAlloc took.
func (l *Library) MemFree(addr uintptr) error {
	// First, since another thread may be given the address at once.
	size, _ := l.regions.LoadAndDelete(addr)
	err := l.call(l.memFree, addr)
	if err != nil && size != nil {
		l.regions.Store(addr, size)
	}
	return err
}

// Placement is where a range lies in a MemAlloc. A window's must be the same on all ranks, which NCCL does not check:
// each rank reaches the others' windows at its own offset, and lays out their regions by the size of its own.
type Placement struct{ Offset, RegionSize int }

// PlacementOf finds the MemAlloc that holds a range.
func (l *Library) PlacementOf(addr uintptr, size int) (p Placement, found bool) {
	for base, length := range l.regions.Range {
		if start := base.(uintptr); addr >= start && int(addr-start)+size <= length.(int) {
			return Placement{int(addr - start), length.(int)}, true
		}
	}
	return Placement{}, false
}

// Register gives a handle for Deregister, which is 0 if NCCL chose to do nothing.
func (l *Library) Register(c Comm, addr uintptr, size int) (uintptr, error) {
	f := ffi.NewFrame()
	defer f.Release()
	out := ffi.New[uintptr](f)
	err := l.call(l.register, uintptr(c), addr, uintptr(size), ffi.Addr(f, out))
	return *out, err
}

// Deregister undoes Register.
func (l *Library) Deregister(c Comm, handle uintptr) error {
	return l.call(l.deregister, uintptr(c), handle)
}

// RegisterWindow starts to make a symmetric window, and calls await, which must not return until the communicator
// is idle or aborted: up to then NCCL may write the result. That is 0 where NCCL has no symmetric memory.
func (l *Library) RegisterWindow(c Comm, addr uintptr, size int, await func(started error) error) (uintptr, error) {
	f := ffi.NewFrame()
	defer f.Release()
	out := ffi.New[uintptr](f)
	err := await(l.call(l.windowRegister, uintptr(c), addr, uintptr(size), ffi.Addr(f, out), windowSymmetric))
	return *out, err
}

// DeregisterWindow undoes RegisterWindow, on this rank alone.
func (l *Library) DeregisterWindow(c Comm, window uintptr) error {
	return l.call(l.windowDeregister, uintptr(c), window)
}
