package driver

import "errors"

// HostMapping is what letting the CPU into GPU memory needs, besides Signals.RegisterWords.
type HostMapping interface {
	// MemoryNode is the NUMA node that the GPU's own memory forms. If there is none, the error wraps
	// errors.ErrUnsupported.
	MemoryNode() (int, error)
	// SyncMemOps makes synchronous copies to the allocation of GPU memory at addr finish before they return, as a
	// reader that goes round the driver needs.
	SyncMemOps(addr uintptr) error
}

// Unsupported is a reason that is errors.ErrUnsupported without adding that error's text.
type Unsupported string

func (u Unsupported) Error() string { return string(u) }

func (Unsupported) Unwrap() error { return errors.ErrUnsupported }
