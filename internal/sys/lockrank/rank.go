// Package lockrank gives each lock of the allocator a rank, as part of its type. A goroutine takes locks in the order
// of their ranks, and so cannot deadlock with another that does.
//
// In an ordinary build the types are the plain locks. With the tag gpumem_invariants, which needs Linux, taking a lock
// out of order panics. Each lock must be freed by the goroutine that took it.
package lockrank

// Rank is one of the types below.
type Rank interface{ rank() int }

// The ranks, outermost first. Those of package core's fields name no package.
type (
	// DeviceClose is Device.closing, held through Close.
	DeviceClose struct{}
	// AllocatorClose is Allocator.closing, held through Close.
	AllocatorClose struct{}
	// Release is deferred.oneCall, held across one release.
	Release struct{}
	// Observers is observers.changing.
	Observers struct{}
	// Stream is Stream.mu.
	Stream struct{}
	// GraphCall is Graph.driverCall, held across the driver's calls.
	GraphCall struct{}
	// GraphPool is GraphPool.mu.
	GraphPool struct{}
	// Graph is Graph.mu.
	Graph struct{}
	// Pool is pool.Pool.mu.
	Pool struct{}
	// StreamHandle is timeline.Timeline.use, read-held across every call that names the stream.
	StreamHandle struct{}
	// Event is Event.mu.
	Event struct{}
	// DriverPool is driverPool.accounting.
	DriverPool struct{}
	// Chunks is shareable.mu.
	Chunks struct{}
	// Deferred is deferred.mu.
	Deferred struct{}
	// Budget is Budget.mu.
	Budget struct{}
	// Allocator is Allocator.mu.
	Allocator struct{}
	// Device is Device.mu.
	Device struct{}
	// Shard is pool.Arena.Mu, the spin lock of a shard.
	Shard struct{}
	// InnerShard is the shared shard's lock, when it is taken by LockInner.
	InnerShard struct{}
	// Spans is pool.paged.spansMu.
	Spans struct{}
	// Engines is timeline.engines.mu.
	Engines struct{}
	// Fences is timeline.Timeline.mu.
	Fences struct{}
	// EventCache is timeline.Events.mu.
	EventCache struct{}
	// Signal is quota.Signal.mu.
	Signal struct{}
)

func (DeviceClose) rank() int    { return 1 }
func (AllocatorClose) rank() int { return 2 }
func (Release) rank() int        { return 3 }
func (Observers) rank() int      { return 4 }
func (Stream) rank() int         { return 5 }
func (GraphCall) rank() int      { return 6 }
func (GraphPool) rank() int      { return 7 }
func (Graph) rank() int          { return 8 }
func (Pool) rank() int           { return 9 }
func (StreamHandle) rank() int   { return 10 }
func (Event) rank() int          { return 11 }
func (DriverPool) rank() int     { return 12 }
func (Chunks) rank() int         { return 13 }
func (Deferred) rank() int       { return 14 }
func (Budget) rank() int         { return 15 }
func (Allocator) rank() int      { return 16 }
func (Device) rank() int         { return 17 }
func (Shard) rank() int          { return 18 }
func (InnerShard) rank() int     { return 19 }
func (Spans) rank() int          { return 20 }
func (Engines) rank() int        { return 21 }
func (Fences) rank() int         { return 22 }
func (EventCache) rank() int     { return 23 }
func (Signal) rank() int         { return 24 }
