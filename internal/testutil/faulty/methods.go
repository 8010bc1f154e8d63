package faulty

import (
	"context"
	"time"

	"github.com/gpumem/gpumem/internal/driver"
)

//revive:disable:exported driver.Device documents these methods.

func (d *Device) Latch() *driver.Latch { return d.inner.Latch() }

func (d *Device) Granularity(kind driver.Kind, size int) int { return d.inner.Granularity(kind, size) }

func (d *Device) Info() driver.Info {
	info := d.inner.Info()
	if d.Supports(driver.FeatureVirtualMemory) != nil {
		info.PageSize = 0
	}
	return info
}

func (d *Device) Supports(f driver.Feature) error {
	d.mu.Lock()
	hidden := d.hidden[f]
	d.mu.Unlock()
	if hidden {
		return &driver.UnsupportedError{Feature: f, Reason: "a test has hidden it", Fix: "do not call Hide"}
	}
	return d.inner.Supports(f)
}

func (d *Device) Close() error {
	d.mu.Lock()
	if d.closed {
		defer d.mu.Unlock()
		return d.violate("Close", "after Close")
	}
	d.closed = true
	d.mu.Unlock()
	return d.inner.Close()
}

func (d *Device) Do(fn func() error) error {
	return d.call("Do", func() error { return d.inner.Do(fn) })
}

func (d *Device) Available() (int, error) {
	return query(d, "Available", d.inner.Available)
}

func (d *Device) Alloc(kind driver.Kind, size int) (uintptr, error) {
	var needs []need
	if kind == driver.Managed {
		needs = append(needs, managedMemory)
	}
	name := func(addr uintptr) object { return allocation(kind, addr, size) }
	return create(d, "Alloc", func() (uintptr, error) { return d.inner.Alloc(kind, size) }, name, needs...)
}

func (d *Device) Free(kind driver.Kind, addr uintptr, size int) error {
	return d.release("Free", allocation(kind, addr, size), func() error { return d.inner.Free(kind, addr, size) })
}

func (d *Device) KindOf(addr uintptr) (driver.Kind, error) {
	return query(d, "KindOf", func() (driver.Kind, error) { return d.inner.KindOf(addr) })
}

func (d *Device) Prefetch(s driver.Stream, addr uintptr, size int, to driver.Kind) error {
	return d.call("Prefetch", func() error { return d.optional.Prefetch(s, addr, size, to) }, managedMemory, stream(s))
}

func (d *Device) Advise(addr uintptr, size int, advice driver.Advice) error {
	return d.call("Advise", func() error { return d.optional.Advise(addr, size, advice) }, managedMemory)
}

func (d *Device) Reserve(size int) (uintptr, error) {
	name := func(addr uintptr) object { return reservation(addr, size) }
	return create(d, "Reserve", func() (uintptr, error) { return d.optional.Reserve(size) }, name, virtualMemory)
}

func (d *Device) Unreserve(addr uintptr, size int) error {
	return d.release("Unreserve", reservation(addr, size), func() error { return d.optional.Unreserve(addr, size) }, vacant{addr, size})
}

func (d *Device) CreatePage(size int) (driver.Page, error) {
	return create(d, "CreatePage", func() (driver.Page, error) { return d.optional.CreatePage(size) }, page, virtualMemory)
}

func (d *Device) ReleasePage(p driver.Page) error {
	return d.release("ReleasePage", page(p), func() error { return d.optional.ReleasePage(p) })
}

func (d *Device) Map(addr uintptr, size int, p driver.Page) error {
	err := d.call("Map", func() error { return d.optional.Map(addr, size, p) }, page(p))
	if err == nil {
		d.addMapping(addr, size)
	}
	return err
}

func (d *Device) Grant(addr uintptr, size int) error {
	return d.call("Grant", func() error { return d.optional.Grant(addr, size) }, mapped{addr, size})
}

func (d *Device) Unmap(addr uintptr, size int) error {
	if err := d.enter("Unmap", mapped{addr, size}); err != nil {
		return err
	}
	taken := d.takeMappings(addr, size)
	err := d.optional.Unmap(addr, size)
	if err != nil {
		for addr, size := range taken {
			d.addMapping(addr, size)
		}
	}
	return err
}

func (d *Device) NewPool() (driver.Pool, error) {
	return create(d, "NewPool", d.optional.NewPool, pool, driverPool)
}

func (d *Device) DestroyPool(p driver.Pool) error {
	return d.release("DestroyPool", pool(p), func() error { return d.optional.DestroyPool(p) })
}

func (d *Device) PoolAlloc(p driver.Pool, s driver.Stream, size int) (uintptr, error) {
	return create(d, "PoolAlloc", func() (uintptr, error) { return d.optional.PoolAlloc(p, s, size) }, block, pool(p), stream(s))
}

func (d *Device) PoolFree(p driver.Pool, s driver.Stream, addr uintptr) error {
	return d.release("PoolFree", block(addr), func() error { return d.optional.PoolFree(p, s, addr) }, pool(p), stream(s))
}

func (d *Device) PoolUsage(p driver.Pool) (driver.PoolUsage, error) {
	return query(d, "PoolUsage", func() (driver.PoolUsage, error) { return d.optional.PoolUsage(p) }, pool(p))
}

func (d *Device) TrimPool(p driver.Pool, keep int) error {
	return d.call("TrimPool", func() error { return d.optional.TrimPool(p, keep) }, pool(p))
}

func (d *Device) NewStream(priority int) (driver.Stream, error) {
	return create(d, "NewStream", func() (driver.Stream, error) { return d.inner.NewStream(priority) }, owned)
}

func (d *Device) DestroyStream(s driver.Stream) error {
	return d.release("DestroyStream", owned(s), func() error {
		d.forgetCapturing(s)
		return d.inner.DestroyStream(s)
	})
}

func (d *Device) AdoptStream(s driver.Stream) (int, error) {
	name := func(int) object { return adopted(s) }
	return create(d, "AdoptStream", func() (int, error) { return d.inner.AdoptStream(s) }, name)
}

func (d *Device) ForgetStream(s driver.Stream) error {
	return d.release("ForgetStream", adopted(s), func() error { return d.inner.ForgetStream(s) })
}

func (d *Device) StreamIdle(s driver.Stream) (bool, error) {
	return query(d, "StreamIdle", func() (bool, error) { return d.inner.StreamIdle(s) }, uncaptured(s))
}

func (d *Device) Capturing(s driver.Stream) (bool, error) {
	capturing, err := query(d, "Capturing", func() (bool, error) { return d.inner.Capturing(s) }, stream(s))
	d.mu.Lock()
	defer d.mu.Unlock()
	return err == nil && (capturing || d.capturing[s]), err
}

func (d *Device) StreamID(s driver.Stream) (uint64, error) {
	return query(d, "StreamID", func() (uint64, error) { return d.inner.StreamID(s) }, stream(s))
}

func (d *Device) Synchronize() error {
	_, err := query(d, "Synchronize", func() (struct{}, error) { return struct{}{}, d.inner.Synchronize() }, noCapture{})
	return err
}

func (d *Device) NewEvent(timing bool) (driver.Event, error) {
	return create(d, "NewEvent", func() (driver.Event, error) { return d.inner.NewEvent(timing) }, event)
}

func (d *Device) DestroyEvent(e driver.Event) error {
	return d.release("DestroyEvent", event(e), func() error {
		d.forgetCaptured(e)
		return d.inner.DestroyEvent(e)
	})
}

func (d *Device) Record(e driver.Event, s driver.Stream) error {
	err := d.call("Record", func() error { return d.inner.Record(e, s) }, event(e), recordable(s))
	if err == nil {
		d.noteRecord(e, s)
	}
	return err
}

func (d *Device) Wait(s driver.Stream, e driver.Event) error {
	err := d.call("Wait", func() error { return d.inner.Wait(s, e) }, stream(s), awaited(e))
	if err == nil {
		d.noteWait(s, e)
	}
	return err
}

func (d *Device) EventDone(e driver.Event) (bool, error) {
	return query(d, "EventDone", func() (bool, error) { return d.inner.EventDone(e) }, event(e))
}

func (d *Device) Await(ctx context.Context, e driver.Event) error {
	return d.call("Await", func() error { return d.inner.Await(ctx, e) }, event(e))
}

func (d *Device) Elapsed(start, end driver.Event) (time.Duration, error) {
	return query(d, "Elapsed", func() (time.Duration, error) { return d.inner.Elapsed(start, end) }, event(start), event(end))
}

func (d *Device) Copy(s driver.Stream, dst, src uintptr, size int) error {
	return d.call("Copy", func() error { return d.inner.Copy(s, dst, src, size) }, stream(s))
}

func (d *Device) CopyRows(s driver.Stream, r driver.Rows) error {
	return d.call("CopyRows", func() error { return d.inner.CopyRows(s, r) }, stream(s))
}

func (d *Device) CopyBatch(s driver.Stream, list *driver.Copies) error {
	return d.call("CopyBatch", func() error { return d.inner.CopyBatch(s, list) }, stream(s))
}

func (d *Device) Fill(s driver.Stream, dst uintptr, value uint32, width, count int) error {
	return d.call("Fill", func() error { return d.inner.Fill(s, dst, value, width, count) }, stream(s))
}

func (d *Device) Run(s driver.Stream, fn func()) error {
	return d.call("Run", func() error { return d.inner.Run(s, fn) }, stream(s))
}
