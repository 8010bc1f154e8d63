// Package driver is the one interface to a device. Everything above it is written once and runs on both
// implementations, cuda and host. That code never asks which one it has. It asks what the device can do: its [Traits],
// the features that it Supports, and the [Extensions] that it implements.
//
// Any goroutine may call any method. A method that fails has changed nothing. Callers check sizes and handles
// first, and never pass a zero size.
package driver

import (
	"context"
	"time"
)

// Handles of driver objects. On a GPU they are the CUDA driver's own values, which it reuses after a destroy.
type (
	// Stream is a queue of work that runs in order.
	Stream uintptr
	// Event is a point in a stream.
	Event uintptr
	// Page is physical device memory with no address of its own.
	Page uint64
	// Pool is a stream-ordered pool that the driver manages.
	Pool uintptr
)

// IsDefault reports whether s is the null, the legacy or the per-thread stream. Those belong to whichever context is
// current, and cannot be destroyed.
func (s Stream) IsDefault() bool {
	const lastDefaultStream = 2
	return s <= lastDefaultStream
}

// Device is an open device: what every back end can do.
type Device interface {
	Memory
	Streams
	Events
	Work
	Graphs
	Signals

	Info() Info
	// Supports returns nil, or an *UnsupportedError.
	Supports(Feature) error
	// Optional gives the interfaces that not every back end has.
	Optional() Extensions
	// Latch holds the device's first fatal error. Once it is set, calls that would start or wait for work return
	// that error, and calls that release something still give back what they can.
	Latch() *Latch
	// Do runs fn on one thread with this device current, and restores what was current, even if fn panics.
	Do(fn func() error) error
	// Close ends the device's goroutines. The caller has released everything else, and calls nothing afterwards.
	Close() error
}

// Extensions is a device's optional interfaces. One that the back end does not implement is nil. Where a feature is
// named, ask Supports instead: it also knows the hardware, says why not, and allows no feature whose interface is nil.
type Extensions struct {
	VirtualMemory // FeatureVirtualMemory
	Pools         // FeatureDriverPool
	ManagedMemory // FeatureManagedMemory
	Modules       // FeatureKernels
	Sharing       // FeatureSharing
	LegacyIPC     // FeatureLegacyIPC
	Multicast     // FeatureMulticast
	Fabric        // FeatureFabric
	Peers
	HostMapping
}

// Memory allocates with one driver call each time.
type Memory interface {
	// Available reports the device memory that nobody holds.
	Available() (int, error)
	// Granularity is the unit to which Alloc rounds a request of this size, so that pools can use all they get.
	Granularity(kind Kind, size int) int
	// Alloc returns memory aligned to at least 256 bytes. None of it belongs to the Go heap.
	Alloc(kind Kind, size int) (uintptr, error)
	// Free takes the arguments and result of one Alloc. Work on the memory must have finished. It may wait for
	// unrelated work.
	Free(kind Kind, addr uintptr, size int) error
	// KindOf classifies any address; one that the device does not know is Host. GPU memory of another device is an
	// error.
	KindOf(addr uintptr) (Kind, error)
}

// ManagedMemory steers memory of the Managed kind.
type ManagedMemory interface {
	// Prefetch queues a migration of managed memory to the GPU or to the Host.
	Prefetch(s Stream, addr uintptr, size int, to Kind) error
	// Advise sets a hint on managed memory.
	Advise(addr uintptr, size int, advice Advice) error
}

// VirtualMemory separates addresses from pages. Sizes and addresses are multiples of Info.PageSize.
type VirtualMemory interface {
	Reserve(size int) (uintptr, error)
	// Unreserve takes a whole reservation with nothing mapped in it.
	Unreserve(addr uintptr, size int) error
	CreatePage(size int) (Page, error)
	// ReleasePage gives the memory back once its last mapping has gone.
	ReleasePage(Page) error
	// Map places a whole page at reserved addresses that hold no mapping. It grants no access. A page may be mapped
	// at several addresses, and work through one sees what finished work wrote through another.
	Map(addr uintptr, size int, page Page) error
	// Grant makes a run of whole, adjacent mappings readable and writable.
	Grant(addr uintptr, size int) error
	// Unmap removes a run of whole, adjacent mappings. It does not wait for work that uses them.
	Unmap(addr uintptr, size int) error
}

// Pools is the driver's own stream-ordered allocator.
type Pools interface {
	// NewPool makes a private pool that keeps its memory until it is trimmed.
	NewPool() (Pool, error)
	// DestroyPool takes a pool whose every allocation has been passed to PoolFree.
	DestroyPool(Pool) error
	// PoolAlloc returns memory that is usable in the order of s.
	PoolAlloc(p Pool, s Stream, size int) (uintptr, error)
	// PoolFree releases memory in the order of s, which need not be the stream that allocated it.
	PoolFree(p Pool, s Stream, addr uintptr) error
	PoolUsage(Pool) (PoolUsage, error)
	// TrimPool releases memory whose frees have finished, until at most keep bytes are reserved.
	TrimPool(p Pool, keep int) error
}

// Streams manages queues.
type Streams interface {
	// NewStream makes a stream that does not synchronise with the default one. A lower priority number runs first;
	// numbers outside the device's range are clamped.
	NewStream(priority int) (Stream, error)
	// DestroyStream returns at once. Queued work, functions given to Run included, still runs.
	DestroyStream(Stream) error
	// AdoptStream checks that a foreign handle is a stream of this device, and reports its priority. It refuses
	// the per-thread default stream, which means nothing to a goroutine.
	AdoptStream(Stream) (priority int, err error)
	// ForgetStream ends one AdoptStream and leaves the stream to its owner. Queued work still runs.
	ForgetStream(Stream) error
	// StreamIdle reports whether all queued work has finished.
	StreamIdle(Stream) (bool, error)
	// Capturing reports whether work queued on the stream now goes into a graph.
	Capturing(Stream) (bool, error)
	// StreamID is a number that no other stream has or will have, unlike its handle. It fails during a capture of the stream.
	StreamID(Stream) (uint64, error)
	// Synchronize waits for the work queued on every stream, destroyed ones and other libraries' too. It holds a thread,
	// and on a GPU it breaks any capture that is under way.
	Synchronize() error
}

// Events orders streams and waits for them. An event that was never recorded is done.
type Events interface {
	NewEvent(timing bool) (Event, error)
	// DestroyEvent returns at once. Streams that already wait for the event still do; no Await may be running.
	DestroyEvent(Event) error
	Record(e Event, s Stream) error
	// Wait makes later work on s wait for the event's latest Record.
	Wait(s Stream, e Event) error
	EventDone(Event) (bool, error)
	// Await blocks until the event is done, the device is lost or ctx ends, when it returns ctx.Err(). It holds no
	// thread through a long wait, and does not touch the event after it returns.
	Await(ctx context.Context, e Event) error
	// Elapsed takes two timing events that are recorded and done.
	Elapsed(start, end Event) (time.Duration, error)
}

// Work queues operations on a stream without waiting for them. Their memory is GPU, Pinned or Managed, never Host,
// which the CUDA driver would read early or wait for. At most one side of a copy is Pinned, and the sides do not
// overlap.
type Work interface {
	Copy(s Stream, dst, src uintptr, size int) error
	// CopyRows copies a rectangle. Any pitch is allowed that is not below the width.
	CopyRows(s Stream, r Rows) error
	// CopyBatch makes copies in no particular order, with the copy engines as far as the device lets us choose. It
	// does not keep the list. No destination overlaps another range. If it fails, some copies may have been queued.
	CopyBatch(s Stream, list *Copies) error
	// Fill writes count elements of width 1, 2 or 4 bytes to GPU or Managed memory aligned to that width.
	Fill(s Stream, dst uintptr, value uint32, width, count int) error
	// Launch queues a kernel and does not keep l. A GPU runs l.Function, and a device with CPUStreams l.Twin.
	Launch(s Stream, l *Launch) error
	// Run calls fn on an ordinary goroutine once earlier work on s has finished, and holds later work back until fn
	// returns. Functions on different streams run independently. If the device is lost first, fn is never called.
	Run(s Stream, fn func()) error
}

// Rows is Count runs of Width bytes, whose starts are a pitch apart.
type Rows struct {
	Dst, Src           uintptr
	DstPitch, SrcPitch int
	Width, Count       int
}

// PoolUsage is a driver pool's own account of its bytes.
type PoolUsage struct {
	Used, Reserved, PeakReserved int
}
