package cuda

import (
	"errors"
	"fmt"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/driver/cuda/cu"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/mem/hostmem"
	"github.com/gpumem/gpumem/internal/sys/ffi"
)

var errAliased = errors.New("the GPU sees registered memory at another address than the CPU")

// pinner makes pinned memory by mapping huge pages and registering them, which is several times faster than the
// driver's allocator. It turns to that allocator for good once registration has been refused.
type pinner struct {
	d       *Device
	piece   int
	machine int          // bytes of memory; 0 if unknown
	held    atomic.Int64 // bytes pinned, or about to be
	refusal atomic.Pointer[driver.UnsupportedError]

	mu      sync.Mutex
	regions map[uintptr]*region

	probeMu  sync.Mutex
	probe    *region // kept until close, because unregistering waits for all running work
	verified bool
}

// region is one allocation of pinned memory.
type region struct {
	addr       uintptr
	size       int
	fromDriver bool
	pieces     int // how many are registered, from the start
}

func (p *pinner) init(d *Device, piece int) {
	p.d, p.piece, p.machine, p.regions = d, piece, hostmem.Total(), map[uintptr]*region{}
}

func (p *pinner) alloc(size int) (uintptr, error) {
	// Touching more than the machine has would get the process killed instead of an error.
	if held := int(p.held.Add(int64(size))); p.machine > 0 && held > p.machine {
		p.held.Add(-int64(size))
		return 0, fmt.Errorf("%w: this process may use %s of host memory and has pinned %s",
			driver.ErrOutOfMemory, bytesize.Format(p.machine), bytesize.Format(held-size))
	}
	r, err := p.newRegion(size)
	if err != nil {
		p.held.Add(-int64(size))
		return 0, err
	}
	p.keep(r)
	return r.addr, nil
}

func (p *pinner) newRegion(size int) (*region, error) {
	if p.refusal.Load() == nil {
		if r, err := p.mapAndRegister(size); !p.refused(err) {
			return r, err
		}
	}
	addr, err := p.d.hostAlloc(size)
	return &region{addr: addr, size: size, fromDriver: true}, err
}

func (d *Device) hostAlloc(size int) (uintptr, error) {
	return fetch(d, func(c cu.Caller, addr *uintptr) cu.Status {
		return c.MemHostAlloc(addr, size, cu.MEMHOSTALLOC_PORTABLE|cu.MEMHOSTALLOC_DEVICEMAP)
	})
}

func (d *Device) freeHost(addr uintptr) error {
	return d.releaseWaiting(func(c cu.Caller) cu.Status { return c.MemFreeHost(addr) })
}

// refused reports whether err rules registration out on this system, and remembers that.
func (p *pinner) refused(err error) bool {
	if !errors.Is(err, errAliased) && !registrationRefused(err) {
		return false
	}
	if p.refusal.CompareAndSwap(nil, noHugePinning(err)) {
		p.d.log.Info("pinning with the driver's slower allocator", "device", p.d.info.Name(), "reason", err)
	}
	return true
}

func noHugePinning(cause error) *driver.UnsupportedError {
	return &driver.UnsupportedError{
		Feature: driver.FeatureHugePinning,
		Reason:  cause.Error(),
		Fix:     "pinned memory still works but is slower to allocate; registration needs Linux without confidential computing or a sandbox that forbids it",
	}
}

func (p *pinner) mapAndRegister(size int) (*region, error) {
	align := p.d.Granularity(driver.Pinned, size)
	if size > p.piece {
		align = p.piece // Copies find the edges of pieces from addresses alone.
	}
	addr, err := hostmem.AllocPinnable(size, align, p.d.info.NUMANode)
	if err != nil {
		return nil, err
	}
	r := &region{addr: addr, size: size}
	for offset := 0; offset < size; offset += p.piece {
		if err := p.register(r, addr+uintptr(offset), min(p.piece, size-offset)); err != nil {
			return nil, errors.Join(err, p.release(r))
		}
	}
	return r, nil
}

func (p *pinner) register(r *region, addr uintptr, size int) error {
	hostmem.Touch(addr, size)
	alias, err := fetch(p.d, func(c cu.Caller, alias *uintptr) cu.Status {
		if status := c.MemHostRegister(addr, size, cu.MEMHOSTREGISTER_PORTABLE|cu.MEMHOSTREGISTER_DEVICEMAP); !status.OK() {
			return status
		}
		r.pieces++
		return c.MemHostGetDevicePointer(alias, addr, 0)
	})
	if err == nil && alias != addr {
		return errAliased
	}
	return err
}

func (p *pinner) keep(r *region) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.regions[r.addr] = r
}

func (p *pinner) free(addr uintptr) error {
	p.mu.Lock()
	r := p.regions[addr]
	delete(p.regions, addr)
	p.mu.Unlock()
	if r == nil {
		return fmt.Errorf("free %#x: it is not the start of a pinned allocation of %s", addr, p.d.info.Name())
	}
	err := p.release(r)
	if err != nil && !errors.Is(err, driver.ErrDeviceLost) {
		p.keep(r) // Another Free carries on from here.
		return err
	}
	p.held.Add(-int64(r.size))
	return err
}

// release leaves a region mapped while a working driver has part of it registered: the next mapping at those
// addresses would otherwise be taken for the old pages.
func (p *pinner) release(r *region) error {
	if r.fromDriver {
		return p.d.freeHost(r.addr)
	}
	var lost error
	for ; r.pieces > 0; r.pieces-- {
		piece := r.addr + uintptr((r.pieces-1)*p.piece)
		err := p.d.releaseWaiting(func(c cu.Caller) cu.Status { return c.MemHostUnregister(piece) })
		if errors.Is(err, driver.ErrDeviceLost) {
			lost = err
		} else if err != nil {
			return err
		}
	}
	return errors.Join(lost, hostmem.Free(r.addr, r.size))
}

// supportsRegistration tests, the first time, that the GPU can write to a page that was registered.
func (p *pinner) supportsRegistration() error {
	p.probeMu.Lock()
	defer p.probeMu.Unlock()
	if !p.verified && p.refusal.Load() == nil {
		err := p.runProbe()
		if err != nil && !p.refused(err) {
			return noHugePinning(err)
		}
		p.verified = err == nil
	}
	if refusal := p.refusal.Load(); refusal != nil {
		return refusal
	}
	return nil
}

func (p *pinner) runProbe() (err error) {
	if p.probe == nil {
		if p.probe, err = p.mapAndRegister(os.Getpagesize()); err != nil {
			return err
		}
	}
	s, err := p.d.NewStream(0)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, p.d.DestroyStream(s)) }()
	word := &signalsAt(p.probe.addr, 1)[0].reached
	err = p.d.submit(func(c cu.Caller) cu.Status {
		return c.StreamBatchMemOp(uintptr(s), 1, ffi.Put(c.Frame, writeOp(word, 1)), 0)
	})
	const patience = 5 * time.Second
	for start := time.Now(); err == nil && word.Load() != 1; time.Sleep(minInterval) {
		if time.Since(start) > patience {
			return fmt.Errorf("the GPU did not write to a registered page within %s", patience)
		}
	}
	return err
}

func (p *pinner) close() error {
	if p.probe == nil {
		return nil
	}
	return p.release(p.probe)
}
