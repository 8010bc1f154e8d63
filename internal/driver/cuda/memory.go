package cuda

import (
	"fmt"
	"math"
	"os"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/driver/cuda/cu"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/mem/hostmem"
	"github.com/gpumem/gpumem/internal/sys/ffi"
)

// The driver packs requests of up to half a block into shared blocks, and gives whole blocks to larger ones.
const (
	driverBlock = 2 * bytesize.MiB
	driverUnit  = 512
)

// Available implements driver.Memory.
func (d *Device) Available() (int, error) {
	return fetch(d, func(c cu.Caller, free *int) cu.Status { return c.MemGetInfo(free, ffi.New[int](c.Frame)) })
}

// Granularity implements driver.Memory.
func (d *Device) Granularity(kind driver.Kind, size int) int {
	switch {
	case kind == driver.Pinned && size >= hostmem.HugePage:
		return hostmem.HugePage
	case kind == driver.Pinned, kind == driver.Host:
		return os.Getpagesize()
	case size > driverBlock/2:
		return driverBlock
	}
	return driverUnit
}

// Alloc implements driver.Memory.
func (d *Device) Alloc(kind driver.Kind, size int) (uintptr, error) {
	if err := d.latch.Err(); err != nil {
		return 0, err
	}
	if err := d.couldFit(kind, size); err != nil {
		return 0, err
	}
	size = bytesize.RoundUp(size, d.Granularity(kind, size))
	switch kind {
	case driver.GPU:
		return fetch(d, func(c cu.Caller, addr *uintptr) cu.Status { return c.MemAlloc(addr, size) })
	case driver.Managed:
		return fetchFor(d, driver.FeatureManagedMemory, func(c cu.Caller, addr *uintptr) cu.Status {
			return c.MemAllocManaged(addr, size, cu.MEM_ATTACH_GLOBAL)
		})
	case driver.Pinned:
		return d.pinned.alloc(size)
	case driver.Host:
		return hostmem.Alloc(size)
	}
	return 0, fmt.Errorf("allocate memory of unknown kind %s", kind)
}

// couldFit refuses a size that no freeing would make room for. The driver may call such a size invalid or, for
// managed memory, accept it, and rounding it could overflow.
func (d *Device) couldFit(kind driver.Kind, size int) error {
	most := math.MaxInt / 2
	switch {
	case kind == driver.GPU:
		most = d.info.Memory
	case kind == driver.Managed && d.pinned.machine > 0:
		most = d.info.Memory + d.pinned.machine
	}
	if size > most {
		return fmt.Errorf("%w: there is not %s of %s memory in all", driver.ErrOutOfMemory, bytesize.Format(size), kind)
	}
	return nil
}

// Free implements driver.Memory.
func (d *Device) Free(kind driver.Kind, addr uintptr, size int) error {
	switch kind {
	case driver.GPU, driver.Managed:
		return d.releaseWaiting(func(c cu.Caller) cu.Status { return c.MemFree(addr) })
	case driver.Pinned:
		return d.pinned.free(addr)
	case driver.Host:
		return hostmem.Free(addr, size)
	}
	return fmt.Errorf("free memory of unknown kind %s", kind)
}

// pointer is what the driver knows of an address.
type pointer struct {
	memoryType, managed, ordinal int32
	onDevice, onHost             uintptr
}

// KindOf implements driver.Memory.
func (d *Device) KindOf(addr uintptr) (driver.Kind, error) {
	// Unlike its singular form, this call succeeds on an address that the driver does not know.
	p, err := fetch(d, func(c cu.Caller, p *pointer) cu.Status {
		f := c.Frame
		names := ffi.Put(f, [...]int32{
			cu.POINTER_ATTRIBUTE_MEMORY_TYPE, cu.POINTER_ATTRIBUTE_IS_MANAGED, cu.POINTER_ATTRIBUTE_DEVICE_ORDINAL,
			cu.POINTER_ATTRIBUTE_DEVICE_POINTER, cu.POINTER_ATTRIBUTE_HOST_POINTER,
		})
		slots := ffi.Put(f, [...]uintptr{
			ffi.Addr(f, &p.memoryType), ffi.Addr(f, &p.managed), ffi.Addr(f, &p.ordinal),
			ffi.Addr(f, &p.onDevice), ffi.Addr(f, &p.onHost),
		})
		return c.PointerGetAttributes(uint32(len(names)), &names[0], &slots[0], addr)
	})
	switch {
	case err != nil:
		return 0, err
	case p.managed != 0:
		return driver.Managed, nil
	case p.memoryType == cu.MEMORYTYPE_HOST:
		return p.kindOfLocked(addr), nil
	case p.memoryType != cu.MEMORYTYPE_DEVICE:
		return driver.Host, nil
	case int(p.ordinal) != d.info.Ordinal:
		return 0, fmt.Errorf("address %#x is memory of cuda:%d, not of %s; use it through that device", addr, p.ordinal, d.info.Name())
	}
	return driver.GPU, nil
}

// kindOfLocked classifies page-locked memory. Kernels and the CPU both use a Pinned address, but on some systems
// registered memory has one address for each.
func (p pointer) kindOfLocked(addr uintptr) driver.Kind {
	switch {
	case p.onDevice != addr:
		return driver.Host
	case p.onHost != addr:
		return driver.GPU
	}
	return driver.Pinned
}

// Prefetch implements driver.Memory.
func (d *Device) Prefetch(s driver.Stream, addr uintptr, size int, to driver.Kind) error {
	if to != driver.GPU && to != driver.Host {
		return fmt.Errorf("prefetch to %s memory: the target must be gpu or host", to)
	}
	return d.manageFor(driver.FeatureManagedMemory, func(c cu.Caller) cu.Status {
		return c.MemPrefetchAsync(addr, size, d.processor(to), uintptr(s))
	})
}

// hint is one call of cuMemAdvise.
type hint struct {
	advice int32
	about  driver.Kind
}

var hints = [driver.AdviceCount][]hint{
	driver.AdviseNone: {
		{cu.MEM_ADVISE_UNSET_READ_MOSTLY, driver.GPU},
		{cu.MEM_ADVISE_UNSET_PREFERRED_LOCATION, driver.GPU},
		{cu.MEM_ADVISE_UNSET_ACCESSED_BY, driver.GPU},
		{cu.MEM_ADVISE_UNSET_ACCESSED_BY, driver.Host},
	},
	driver.AdviseReadMostly:     {{cu.MEM_ADVISE_SET_READ_MOSTLY, driver.GPU}},
	driver.AdvisePreferGPU:      {{cu.MEM_ADVISE_SET_PREFERRED_LOCATION, driver.GPU}},
	driver.AdvisePreferHost:     {{cu.MEM_ADVISE_SET_PREFERRED_LOCATION, driver.Host}},
	driver.AdviseAccessedByGPU:  {{cu.MEM_ADVISE_SET_ACCESSED_BY, driver.GPU}},
	driver.AdviseAccessedByHost: {{cu.MEM_ADVISE_SET_ACCESSED_BY, driver.Host}},
}

// Advise implements driver.Memory.
func (d *Device) Advise(addr uintptr, size int, advice driver.Advice) error {
	if advice >= driver.AdviceCount {
		return fmt.Errorf("unknown advice %d", advice)
	}
	return d.manageFor(driver.FeatureManagedMemory, func(c cu.Caller) (status cu.Status) {
		for _, h := range hints[advice] {
			if status = c.MemAdvise(addr, size, h.advice, d.processor(h.about)); !status.OK() {
				break
			}
		}
		return status
	})
}

func (d *Device) processor(kind driver.Kind) int32 {
	if kind == driver.Host {
		return cu.DEVICE_CPU
	}
	return d.id
}
