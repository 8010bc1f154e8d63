package engine

import (
	"bytes"
	"errors"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
)

const (
	mib = bytesize.MiB
	// large is a size that all streams take from one heap.
	large = 8 * mib
)

// rig plays the engine: it makes streams and queues work behind gpumem's back.
type rig struct {
	testdev.Rig
	table  *Table
	dev    *Device
	pool   *Pool
	drv    driver.Device // as the engine has it, so that its calls are not counted
	drains atomic.Int32
	named  atomic.Int32 // calls that have asked about a stream
	broken atomic.Bool  // drains and adoptions fail
	// destroyed, if it is set, is called as soon as gpumem has destroyed a stream.
	destroyed func()
}

var errBroken = errors.New("the driver is broken")

// watched is a driver that tells the rig of each wait for the whole device, and of what is done to streams.
type watched struct {
	driver.Device
	rig *rig
}

func (d watched) Synchronize() error {
	if d.rig.drains.Add(1); d.rig.broken.Load() {
		return errBroken
	}
	return d.Device.Synchronize()
}

func (d watched) AdoptStream(s driver.Stream) (int, error) {
	if d.rig.named.Add(1); d.rig.broken.Load() {
		return 0, errBroken
	}
	return d.Device.AdoptStream(s)
}

func (d watched) Capturing(s driver.Stream) (bool, error) {
	d.rig.named.Add(1)
	return d.Device.Capturing(s)
}

func (d watched) DestroyStream(s driver.Stream) error {
	if destroyed := d.rig.destroyed; destroyed != nil {
		defer destroyed()
	}
	return d.Device.DestroyStream(s)
}

func newRig(t *testing.T, config gpumem.AllocatorConfig) *rig {
	return newRigOn(t, "", testdev.Options{}, config)
}

func newRigOn(t *testing.T, name string, opts testdev.Options, config gpumem.AllocatorConfig) *rig {
	r := &rig{table: new(Table)}
	opts.Wrap = func(drv driver.Device) driver.Device {
		r.drv = drv
		return watched{drv, r}
	}
	r.Rig = testdev.RigOn(t, testdev.OpenNamed(t, name, opts))
	r.dev = r.table.NewDevice((*core.Device)(r.Dev))
	r.pool = r.newPool(config)
	t.Cleanup(func() { r.OK(r.dev.Close()) })
	return r
}

func (r *rig) newPool(config gpumem.AllocatorConfig) *Pool {
	p := r.dev.NewPool((*core.Allocator)(r.NewAllocator(config)))
	r.Cleanup(func() { _ = p.Revoke() })
	return p
}

func (r *rig) allocator() *gpumem.Allocator { return (*gpumem.Allocator)(r.pool.alloc) }

// loan makes a stream that gpumem has not been told of. The test destroys it, or else its end does.
func (r *rig) loan() (handle uintptr, destroy func()) {
	s := must.Get(r.drv.NewStream(0))
	destroy = sync.OnceFunc(func() { must.Do(r.drv.DestroyStream(s)) })
	r.Cleanup(destroy)
	return uintptr(s), destroy
}

func (r *rig) adopted() uintptr {
	handle, _ := r.loan()
	r.OK(r.dev.Adopt(handle, false))
	r.Cleanup(func() { r.OK(r.dev.Forget(handle)) })
	return handle
}

func (r *rig) stall(handle uintptr) (resume func()) {
	resumed := make(chan struct{})
	r.OK(r.drv.Run(driver.Stream(handle), func() {
		select {
		case <-resumed:
		case <-time.After(20 * time.Second):
			r.Errorf("something waited for a stalled stream")
		}
	}))
	resume = sync.OnceFunc(func() { close(resumed) })
	r.Cleanup(resume)
	return resume
}

func (r *rig) sync(handles ...uintptr) {
	event := must.Get(r.drv.NewEvent(false))
	for _, handle := range handles {
		r.OK(r.drv.Record(event, driver.Stream(handle)), r.drv.Await(r.Ctx, event))
	}
	r.OK(r.drv.DestroyEvent(event))
}

func (r *rig) alloc(handle uintptr, size int) uintptr {
	r.Helper()
	addr, err := r.pool.Alloc(handle, size, 0)
	r.OK(err)
	return addr
}

func (r *rig) free(addrs ...uintptr) {
	r.Helper()
	for _, addr := range addrs {
		r.OK(r.table.Free(addr))
	}
}

func (r *rig) fill(handle, addr uintptr, size int, value byte) {
	r.Helper()
	r.OK(r.drv.Fill(driver.Stream(handle), addr, uint32(value), 1, size))
}

// holds checks memory on which no work is queued.
func (r *rig) holds(addr uintptr, size int, value byte) {
	r.Helper()
	b := must.Get(r.Dev.Wrap(addr, size))
	defer b.Free()
	r.Holds(b, bytes.Repeat([]byte{value}, size))
}

// wantReuse allocates on a stream, and checks whether that gets the memory at freed. It keeps the block.
func (r *rig) wantReuse(handle, freed uintptr, want bool) {
	r.Helper()
	if got := r.alloc(handle, large); (got < freed+large && freed < got+large) != want {
		r.Fatalf("a block at %#x follows one at %#x; reuse should be %t", got, freed, want)
	}
}

func (r *rig) wantDrains(want bool) {
	r.Helper()
	if got := r.drains.Load(); got > 0 != want {
		r.Fatalf("the whole device was waited for %d times", got)
	}
}
