package gpumem

import (
	"fmt"
	"time"

	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/driver"
)

// Strategy is how an allocator gets and keeps memory. More may be added.
type Strategy uint8

// The strategies.
const (
	// Pool keeps freed memory for reuse. A warm Alloc or Free of GPU memory makes no driver call, unless other streams'
	// unfinished work is involved.
	Pool Strategy = Strategy(core.Pool)
	// DriverPool is a private pool of the driver's (cuMemAllocAsync), for GPU memory only. The driver reserves in
	// steps of its own, and one that passes the limit is undone.
	DriverPool Strategy = Strategy(core.DriverPool)
	// Direct makes a driver call for each buffer. Its Free can wait, inside the driver, for unrelated work.
	Direct Strategy = Strategy(core.Direct)
)

// String is "pool", "driver" or "direct".
func (s Strategy) String() string { return core.Strategy(s).String() }

// MarshalText gives the name, as String does.
func (s Strategy) MarshalText() ([]byte, error) { return marshalEnum("strategy", s, Direct) }

// UnmarshalText takes a name that String gives, in any case.
func (s *Strategy) UnmarshalText(text []byte) error {
	return unmarshalEnum("strategy", s, Direct, text)
}

// AllocatorConfig describes an allocator. The zero value is a GPU pool with no limit.
type AllocatorConfig struct {
	// Name appears in errors and statistics.
	Name string
	// Kind is [GPU] by default, and Strategy is [Pool].
	Kind     Kind
	Strategy Strategy
	// Limit is the most bytes to reserve; 0 is no limit. A GPU pool reserves whole pages (see PageSize), which
	// its streams share, so a limit below one page lets nothing in.
	Limit int
	// Budget is a further limit that several allocators share.
	Budget *Budget
	// Reserve is the bytes to reserve at once, for any stream to use. Trim can give them back.
	Reserve int
	// PageSize is the unit in which a GPU pool reserves and moves memory: a multiple of the default, which is 2 MiB on
	// present devices. Larger pages map faster and waste more.
	PageSize int
	// ChunkSize is the least that a pool made of chunks reserves at a time. By default chunks double from 2 MiB to
	// 128 MiB. Either way, a larger request gets a chunk of its own size, and idle chunks that it has outgrown go back,
	// unless they are of this size or from Reserve. Setting it makes a GPU pool use chunks instead of pages.
	ChunkSize int
	// MaxWait is how long Alloc waits for freed memory that queued work may still touch. 0 is two seconds, and a
	// negative one never waits.
	MaxWait time.Duration
	// Resource is where the memory comes from; nil is the driver.
	Resource Resource
	// Shareable makes a GPU pool whose buffers package share can publish. It is made of a few large chunks, zeroed
	// before their first use, and a process that is given one buffer can read its whole chunk. Memory is reused only
	// once its work has finished. It needs [FeatureSharing].
	Shareable bool

	_ [0]func()
}

// Resource is a user's own source of raw memory, for a [Pool] or [Direct] allocator.
//
// It is called from any goroutine, with the device current and no lock of the pool's held. An Alloc error that
// wraps [ErrOutOfMemory] makes the pool give back idle regions and try again. Free is called only when all work on
// the region has finished; if it fails, it is called again by a later Trim or Close.
//
// The interface will not gain methods. [Request] and [Region] may gain fields.
type Resource interface {
	Alloc(Request) (Region, error)
	Free(Region) error
}

// Request is what an allocator asks of its [Resource].
type Request struct {
	Device *Device
	Kind   Kind
	Size   int // a multiple of 256

	_ [0]func()
}

// Region is memory from a [Resource]. Free gets it back unchanged.
type Region struct {
	Ptr  uintptr // a multiple of 256
	Size int     // at least the request's; any more goes unused
	// Tag is for the Resource's own use.
	Tag any

	_ [0]func()
}

func (c *AllocatorConfig) core(dev *Device) core.Config {
	cfg := core.Config{
		Name: c.Name, Kind: driver.Kind(c.Kind), Strategy: core.Strategy(c.Strategy), Limit: c.Limit, Reserve: c.Reserve,
		Budget:    c.Budget.core(),
		ChunkSize: c.ChunkSize, PageSize: c.PageSize, MaxWait: c.MaxWait, Shareable: c.Shareable,
	}
	if resource, kind := c.Resource, c.Kind; resource != nil {
		cfg.Resource = func(size int) (uintptr, func() error, error) {
			return drawRegion(resource, Request{Device: dev, Kind: kind, Size: size})
		}
	}
	return cfg
}

func drawRegion(resource Resource, request Request) (addr uintptr, release func() error, err error) {
	region, err := resource.Alloc(request)
	if err != nil {
		return 0, nil, err
	}
	release = func() error { return resource.Free(region) }
	if region.Size < request.Size {
		_ = release() // The short region is the error to report.
		return 0, nil, fmt.Errorf("it returned %d bytes when asked for %d", region.Size, request.Size)
	}
	return region.Ptr, release, nil
}
