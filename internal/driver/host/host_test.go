package host

import (
	"errors"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/testutil/drivertest"
	"github.com/gpumem/gpumem/internal/testutil/must"
)

func errorOf[T any](_ T, err error) error { return err }

// open returns a device and a stream. Tests leave it to Close to free what they made.
func open(t *testing.T, cfg Config) (*Device, driver.Stream) {
	t.Helper()
	d := must.Get(Open(cfg))
	t.Cleanup(func() { _ = d.Close() })
	return d, must.Get(d.NewStream(0))
}

func stall(t *testing.T, d *Device, s driver.Stream) (release func()) {
	t.Helper()
	gate := make(chan struct{})
	must.Do(d.Run(s, func() {
		select {
		case <-gate:
		case <-t.Context().Done():
		}
	}))
	return func() { close(gate) }
}

func drain(t *testing.T, d *Device, s driver.Stream) error {
	t.Helper()
	e, err := d.NewEvent(false)
	if err != nil {
		return err
	}
	return errors.Join(d.Record(e, s), d.Await(t.Context(), e), d.DestroyEvent(e))
}

func wantError(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Errorf("got error %v, want one that says %q", err, text)
	}
}

// openWithoutVirtualMemory opens the device as it is on macOS and Windows.
func openWithoutVirtualMemory() *Device {
	d := must.Get(Open(Config{}))
	if d.file != nil {
		must.Do(d.file.close())
	}
	d.file, d.info.PageSize = nil, 0
	return d
}

func TestContract(t *testing.T) {
	t.Run("default", func(t *testing.T) {
		drivertest.Run(t, func(*testing.T) driver.Device { return must.Get(Open(Config{})) })
	})
	t.Run("portable", func(t *testing.T) {
		drivertest.Run(t, func(*testing.T) driver.Device { return openWithoutVirtualMemory() })
	})
}

func TestConfig(t *testing.T) {
	wantError(t, errorOf(Open(Config{Capacity: -1})), "negative")
	d := openWithoutVirtualMemory()
	defer d.Close()
	if err := errorOf(d.Reserve(pageSize)); !errors.Is(err, errors.ErrUnsupported) {
		t.Errorf("Reserve on a portable device: %v", err)
	}
}

func TestCapacity(t *testing.T) {
	d, s := open(t, Config{Capacity: 8 * bytesize.MiB})
	p := must.Get(d.NewPool())
	addr := must.Get(d.Alloc(driver.GPU, 5*bytesize.MiB))
	must.Get(d.PoolAlloc(p, s, 3*bytesize.MiB))
	must.Get(d.Alloc(driver.Pinned, 16*bytesize.MiB))
	for _, err := range []error{errorOf(d.Alloc(driver.GPU, 1)), errorOf(d.PoolAlloc(p, s, 1))} {
		wantError(t, err, "out of memory")
	}
	must.Do(d.Free(driver.GPU, addr, 5*bytesize.MiB))
	if got := must.Get(d.Available()); got != 5*bytesize.MiB {
		t.Errorf("%d bytes are available after freeing 5 MiB", got)
	}
}

func TestBrokenRulesAreRefused(t *testing.T) {
	d, s := open(t, Config{})
	gpu, plain, pinned := must.Get(d.Alloc(driver.GPU, 100)), must.Get(d.Alloc(driver.Host, 100)), must.Get(d.Alloc(driver.Pinned, 100))
	p, dead, e := must.Get(d.NewPool()), must.Get(d.NewStream(0)), must.Get(d.NewEvent(false))
	block := must.Get(d.PoolAlloc(p, s, 100))
	must.Do(errors.Join(d.DestroyStream(dead), d.DestroyEvent(e)))

	wantError(t, d.Copy(s, gpu, plain, 100), "ordinary host memory")
	wantError(t, d.Copy(s, pinned, pinned+50, 50), "both sides are pinned")
	wantError(t, d.Copy(s, gpu, gpu+49, 50), "overlaps")
	wantError(t, d.Copy(s, gpu+1, pinned, 100), "do not fit")
	wantError(t, d.Copy(dead, gpu, pinned, 100), "destroyed")
	wantError(t, d.CopyRows(s, driver.Rows{Dst: gpu, Src: pinned, DstPitch: 1 << 62, SrcPitch: 1, Width: 1, Count: 5}), "spans more")
	wantError(t, d.Fill(s, block, 0, 1, 101), "do not fit")
	wantError(t, d.Fill(s, gpu+2, 0, 4, 1), "not aligned")
	wantError(t, d.Fill(s, pinned, 0, 1, 1), "pinned")
	wantError(t, d.Prefetch(s, gpu, 100, driver.Host), "gpu memory")
	wantError(t, d.Advise(gpu, 100, driver.AdviseNone), "managed")
	wantError(t, d.Free(driver.GPU, gpu, 99), "allocated as 100 bytes")
	wantError(t, d.Free(driver.GPU, block, 100), "not the result of an Alloc")
	wantError(t, d.PoolFree(p, s, gpu), "not an allocation of pool")
	wantError(t, d.DestroyPool(p), "not been freed")
	wantError(t, d.Record(e, s), "destroyed")
	wantError(t, d.ForgetStream(s), "not adopted")
	wantError(t, errorOf(d.AdoptStream(dead)), "destroyed")

	// Rows that interleave do not overlap.
	must.Do(d.CopyRows(s, driver.Rows{Dst: gpu, Src: gpu + 5, DstPitch: 10, SrcPitch: 10, Width: 5, Count: 10}))
	must.Do(drain(t, d, s))
}

func TestWorkOnReleasedMemoryLosesTheDevice(t *testing.T) {
	for name, setUp := range map[string]func(*testing.T, *Device) (addr uintptr, release func()){
		"freed and allocated again": func(_ *testing.T, d *Device) (uintptr, func()) {
			addr := must.Get(d.Alloc(driver.GPU, 64))
			return addr, func() { must.Do(d.Free(driver.GPU, addr, 64)); must.Get(d.Alloc(driver.GPU, 64)) }
		},
		"freed on another stream": func(_ *testing.T, d *Device) (uintptr, func()) {
			p := must.Get(d.NewPool())
			addr := must.Get(d.PoolAlloc(p, 0, 64))
			return addr, func() { must.Do(d.PoolFree(p, 0, addr)) }
		},
		"unmapped and mapped again": func(t *testing.T, d *Device) (uintptr, func()) {
			if !hasVirtualMemory {
				t.Skip("no virtual memory")
			}
			addr, page := must.Get(d.Reserve(pageSize)), must.Get(d.CreatePage(pageSize))
			place := func() { must.Do(errors.Join(d.Map(addr, pageSize, page), d.Grant(addr, pageSize))) }
			place()
			return addr, func() { must.Do(d.Unmap(addr, pageSize)); place() }
		},
	} {
		t.Run(name, func(t *testing.T) {
			d, s := open(t, Config{})
			addr, releaseMemory := setUp(t, d)
			stuck := must.Get(d.NewStream(0))
			stall(t, d, stuck)
			resume := stall(t, d, s)
			must.Do(d.Fill(s, addr, 1, 1, 64))
			releaseMemory()
			time.AfterFunc(time.Millisecond, resume)
			wantError(t, drain(t, d, stuck), "device lost: illegal address")
		})
	}
}

func TestFreeUnderRunningWork(t *testing.T) {
	const size = 64 * bytesize.MiB
	d, s := open(t, Config{})
	addr := must.Get(d.Alloc(driver.GPU, size))
	started := make(chan struct{})
	resume := stall(t, d, s)
	must.Do(d.Run(s, func() { close(started) }))
	for range 1000 {
		must.Do(d.Fill(s, addr, 1, 1, size))
	}
	resume()
	<-started
	time.Sleep(time.Millisecond)
	must.Do(d.Free(driver.GPU, addr, size))
	wantError(t, drain(t, d, s), "illegal address")
}

func TestStreamSurvivesGoexit(t *testing.T) {
	d, s := open(t, Config{})
	resume, ran := stall(t, d, s), false
	must.Do(d.Run(s, runtime.Goexit))
	must.Do(d.Run(s, func() { ran = true }))
	resume()
	if err := drain(t, d, s); err != nil || !ran {
		t.Errorf("after Goexit: error %v, ran %t", err, ran)
	}
}

func TestStreamsAreCheapAndReuseHandles(t *testing.T) {
	d, s := open(t, Config{})
	must.Do(d.DestroyStream(s))
	if again := must.Get(d.NewStream(0)); again != s {
		t.Errorf("the new stream is %#x, want the destroyed one's %#x", again, s)
	}
	before := runtime.NumGoroutine()
	for range 5000 {
		s := must.Get(d.NewStream(0))
		must.Do(d.Run(s, func() {}))
		must.Do(drain(t, d, s))
	}
	if added := runtime.NumGoroutine() - before; added > 100 {
		t.Errorf("5,000 idle streams hold %d goroutines", added)
	}
}

func TestCloseFinishesWorkAndReportsLeaks(t *testing.T) {
	d, s := open(t, Config{})
	addr, ran := must.Get(d.Alloc(driver.GPU, 64)), false
	time.AfterFunc(5*time.Millisecond, stall(t, d, s))
	must.Do(d.Fill(s, addr, 1, 1, 64))
	must.Do(d.Run(s, func() { ran = true }))
	must.Get(d.PoolAlloc(must.Get(d.NewPool()), s, 64))
	wantError(t, d.Close(), "allocations: 2, pools: 1, streams: 1")
	if !ran {
		t.Error("Close dropped queued work")
	}
	wantError(t, errorOf(d.NewStream(0)), "closed")
}
