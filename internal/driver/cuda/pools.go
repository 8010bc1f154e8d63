package cuda

import (
	"math"
	"sync"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/driver/cuda/cu"
	"github.com/gpumem/gpumem/internal/sys/ffi"
	"github.com/gpumem/gpumem/internal/sys/prune"
)

// NewPool implements driver.Pools.
func (d *Device) NewPool() (driver.Pool, error) {
	pool, err := fetchFor(d, driver.FeatureDriverPool, func(c cu.Caller, pool *uintptr) cu.Status {
		properties := ffi.Put(c.Frame, cu.MemPoolProps{AllocType: cu.MEM_ALLOCATION_TYPE_PINNED, Location: d.location()})
		if status := c.MemPoolCreate(pool, properties); !status.OK() {
			return status
		}
		// By default a pool gives its memory back at every synchronisation.
		threshold := ffi.Put[uint64](c.Frame, math.MaxUint64)
		status := c.MemPoolSetAttribute(*pool, cu.MEMPOOL_ATTR_RELEASE_THRESHOLD, ffi.Addr(c.Frame, threshold))
		if !status.OK() {
			d.logCleanup(c.MemPoolDestroy(*pool))
		}
		return status
	})
	return driver.Pool(pool), err
}

// DestroyPool implements driver.Pools.
func (d *Device) DestroyPool(p driver.Pool) error {
	return d.release(func(c cu.Caller) cu.Status {
		d.syncFinishedFrees(c, p, true)
		return c.MemPoolDestroy(uintptr(p))
	})
}

// PoolAlloc implements driver.Pools.
func (d *Device) PoolAlloc(p driver.Pool, s driver.Stream, size int) (uintptr, error) {
	if err := d.couldFit(driver.GPU, size); err != nil {
		return 0, err
	}
	return fetch(d, func(c cu.Caller, addr *uintptr) cu.Status {
		return c.MemAllocFromPoolAsync(addr, size, uintptr(p), uintptr(s))
	})
}

// PoolFree implements driver.Pools.
func (d *Device) PoolFree(p driver.Pool, s driver.Stream, addr uintptr) error {
	return d.release(func(c cu.Caller) cu.Status {
		status := c.MemFreeAsync(addr, uintptr(s))
		if status.OK() {
			d.logCleanup(d.recordFree(c, freeKey{p, s}))
		}
		return status
	})
}

// PoolUsage implements driver.Pools.
func (d *Device) PoolUsage(p driver.Pool) (driver.PoolUsage, error) {
	sizes, err := fetch(d, func(c cu.Caller, sizes *[3]uint64) (status cu.Status) {
		for i, name := range [...]int32{
			cu.MEMPOOL_ATTR_USED_MEM_CURRENT, cu.MEMPOOL_ATTR_RESERVED_MEM_CURRENT, cu.MEMPOOL_ATTR_RESERVED_MEM_HIGH,
		} {
			if status = c.MemPoolGetAttribute(uintptr(p), name, ffi.Addr(c.Frame, &sizes[i])); !status.OK() {
				break
			}
		}
		return status
	})
	return driver.PoolUsage{Used: int(sizes[0]), Reserved: int(sizes[1]), PeakReserved: int(sizes[2])}, err
}

// TrimPool implements driver.Pools.
func (d *Device) TrimPool(p driver.Pool, keep int) error {
	return d.release(func(c cu.Caller) cu.Status {
		d.syncFinishedFrees(c, p, false)
		return c.MemPoolTrimTo(uintptr(p), keep)
	})
}

// freeEvents has an event after the latest free of each pool on each stream. The driver trims only memory whose free
// it has seen finish, and it looks only in a synchronising call, never in the queries that our waits are made of.
type freeEvents struct {
	mu     sync.Mutex
	latest map[freeKey]uintptr
	passes prune.Schedule
}

// keptFreeEvents is how many events are left for their streams' next frees. Beyond that, most are of closed streams.
const keptFreeEvents = 256

type freeKey struct {
	pool   driver.Pool
	stream driver.Stream
}

func (d *Device) recordFree(c cu.Caller, key freeKey) cu.Status {
	f := &d.frees
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.latest[key] == 0 {
		if len(f.latest) >= keptFreeEvents && f.passes.Due(len(f.latest)) {
			f.latest = prune.Map(&f.passes, f.latest, func(_ freeKey, event uintptr) bool { return d.retireFree(c, event, false) })
		}
		event := ffi.New[uintptr](c.Frame)
		if status := c.EventCreate(event, cu.EVENT_DISABLE_TIMING); !status.OK() {
			return status
		}
		if f.latest == nil {
			f.latest = map[freeKey]uintptr{}
		}
		f.latest[key] = *event
	}
	return c.EventRecord(f.latest[key], uintptr(key.stream))
}

// syncFinishedFrees synchronises on p's finished frees, so that the driver can trim their memory, and destroys their
// events. If all is set, it destroys the events of unfinished frees too.
func (d *Device) syncFinishedFrees(c cu.Caller, p driver.Pool, all bool) {
	d.frees.mu.Lock()
	defer d.frees.mu.Unlock()
	d.frees.latest = prune.Map(&d.frees.passes, d.frees.latest, func(key freeKey, event uintptr) bool {
		return key.pool == p && d.retireFree(c, event, all)
	})
}

// retireFree is syncFinishedFrees for one event, and reports whether it has destroyed it.
func (d *Device) retireFree(c cu.Caller, event uintptr, evenUnfinished bool) bool {
	done, status := finished(c.EventQuery(event))
	if done {
		status = c.EventSynchronize(event)
	}
	d.logCleanup(status)
	if !done && !evenUnfinished {
		return false
	}
	d.logCleanup(c.EventDestroy(event))
	return true
}
