package kernels

import (
	"context"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/driver/cuda"
	"github.com/gpumem/gpumem/internal/driver/cuda/cu"
	"github.com/gpumem/gpumem/internal/driver/host"
	"github.com/gpumem/gpumem/internal/sys/backlog"
	"github.com/gpumem/gpumem/internal/sys/ffi"
	"github.com/gpumem/gpumem/internal/sys/shm"
	"github.com/gpumem/gpumem/internal/testutil/must"
)

// All tests share the devices, since compiling a generation's PTX takes a second. gpuDevice may be nil.
var hostDevice, gpuDevice *device

func TestMain(m *testing.M) {
	hostDevice = openHost()
	defer hostDevice.close()
	if strings.HasPrefix(os.Getenv("GPUMEM_DEVICE"), "cuda") {
		gpuDevice = newDevice(must.Get(cuda.Open(0, cuda.Config{})), 2*time.Second)
		defer gpuDevice.close()
		gpuDevice.api = must.Get(cu.Load("libcuda.so.1"))
	}
	m.Run()
}

const (
	mostStreams = 8 // as many as CUDA has hardware queues
	stagingSize = 2 << 20
)

type device struct {
	driver.Device
	api            *cu.API // nil on the host device
	loader         *Loader
	streams        [mostStreams]driver.Stream
	event          driver.Event
	staging, alarm uintptr       // pinned
	patience       time.Duration // before a wait raises the alarm
}

func openHost() *device { return newDevice(must.Get(host.Open(host.Config{})), 20*time.Second) }

func newDevice(dev driver.Device, patience time.Duration) *device {
	d := &device{Device: dev, loader: NewLoader(dev, dev.Info()), event: must.Get(dev.NewEvent(false)), patience: patience}
	for i := range d.streams {
		d.streams[i] = must.Get(dev.NewStream(0))
	}
	d.staging, d.alarm = must.Get(dev.Alloc(driver.Pinned, stagingSize)), must.Get(dev.Alloc(driver.Pinned, wordSize))
	return d
}

func (d *device) close() {
	if d.Latch().Err() != nil { // The test that lost it has said so.
		_ = d.Close()
		return
	}
	var releases backlog.Backlog
	d.loader.Close(&releases)
	must.Do(releases.Retry())
	for _, s := range d.streams {
		must.Do(d.DestroyStream(s))
	}
	must.Do(d.DestroyEvent(d.event))
	must.Do(d.Free(driver.Pinned, d.staging, stagingSize))
	must.Do(d.Free(driver.Pinned, d.alarm, wordSize))
	must.Do(d.Close())
}

func (d *device) generations() []*Collectives {
	if info := d.Info(); info.ComputeMajor >= 9 && info.Driver != "12.0" && info.Driver != "12.1" {
		return []*Collectives{Portable(), Hopper()}
	}
	return []*Collectives{Portable()}
}

// fixture is one run on a device. Its calls have finished when they return, except for queue.
type fixture struct {
	*device
	t              *testing.T
	generation     *Collectives
	usedGeneration bool
	releases       []func() error
}

func (d *device) run(t *testing.T, generation *Collectives, run func(*fixture) results) (_ results, usedGeneration bool) {
	if d.Latch().Err() != nil {
		t.Skip("an earlier test lost the device")
	}
	f := &fixture{device: d, t: t, generation: generation}
	shm.CounterAt(d.alarm).Store(0)
	defer func() {
		f.raiseAlarm() // A test that failed may have left kernels spinning, and a free would wait for them.
		for _, release := range slices.Backward(f.releases) {
			if err := release(); err != nil && !t.Failed() {
				t.Error(err)
			}
		}
	}()
	got := run(f)
	return got, f.usedGeneration
}

func (f *fixture) String() string { return f.Info().Name() + " with " + f.generation.name() }

func (f *fixture) pass(err error) {
	if err != nil {
		f.t.Helper()
		f.t.Fatalf("%v: %v", f, err)
	}
}

// collectives loads them all first, since a load may wait for a kernel that spins.
func (f *fixture) collectives() *Collectives {
	f.usedGeneration = true
	for _, k := range f.generation.All() {
		_, err := f.loader.Load(k)
		f.pass(err)
	}
	return f.generation
}

func (f *fixture) queue(stream int, c Call) {
	var l driver.Launch
	f.pass(f.loader.Prepare(&l, c.Kernel, c.Shape, c.Args()...))
	f.pass(f.Launch(f.streams[stream], &l))
}

func (f *fixture) call(c Call) {
	f.queue(0, c)
	f.pass(f.wait(0, time.Minute))
}

func (f *fixture) wait(stream int, limit time.Duration) error {
	f.pass(f.Record(f.event, f.streams[stream]))
	ctx, cancel := context.WithTimeout(f.t.Context(), limit)
	defer cancel()
	return f.Await(ctx, f.event)
}

func (f *fixture) raiseAlarm() { shm.CounterAt(f.alarm).Store(1) }

// finish waits for the first streams, and reports false if their kernels had to be ended by the alarm.
func (f *fixture) finish(streams int) bool {
	deadline := time.AfterFunc(f.patience, f.raiseAlarm)
	defer deadline.Stop()
	for stream := range streams {
		f.pass(f.wait(stream, f.patience+5*time.Second))
	}
	if deadline.Stop() {
		return true
	}
	f.t.Errorf("%v: kernels still spun after %v", f, f.patience)
	f.patience = 50 * time.Millisecond // One fault can stall hundreds of cases.
	return false
}

func (f *fixture) expectWaiting(streams int) {
	f.t.Helper()
	time.Sleep(2 * time.Millisecond)
	for stream := range streams {
		idle, err := f.StreamIdle(f.streams[stream])
		if f.pass(err); idle {
			f.t.Errorf("%v: the kernel on stream %d did not wait", f, stream)
		}
	}
}

// exact returns unwritten GPU memory that a sanitizer knows to the byte. It calls CUDA itself, since Alloc rounds up.
func (f *fixture) exact(size int) (addr uintptr) {
	if f.api == nil {
		return f.alloc(driver.GPU, size)
	}
	call := func(fn func(cu.Caller) cu.Status) error {
		c := f.api.Caller()
		defer c.Release()
		return f.Do(func() error { return fn(c).Err() })
	}
	f.pass(call(func(c cu.Caller) cu.Status {
		out := ffi.New[uintptr](c.Frame)
		status := c.MemAlloc(out, size)
		addr = *out
		return status
	}))
	f.releases = append(f.releases, func() error { return call(func(c cu.Caller) cu.Status { return c.MemFree(addr) }) })
	return addr
}

func (f *fixture) alloc(kind driver.Kind, size int) uintptr {
	addr, err := f.Alloc(kind, size)
	f.pass(err)
	f.releases = append(f.releases, func() error { return f.Free(kind, addr, size) })
	return addr
}

// place returns new memory that holds data.
func (f *fixture) place(kind driver.Kind, data []byte) uintptr {
	if kind == driver.GPU {
		return f.put(f.exact(len(data)), data)
	}
	addr := f.alloc(kind, len(data))
	copy(driver.Bytes(addr, len(data)), data)
	return addr
}

func (f *fixture) put(addr uintptr, data []byte) uintptr {
	for at := 0; at < len(data); at += stagingSize {
		f.copy(addr+uintptr(at), f.staging, copy(driver.Bytes(f.staging, stagingSize), data[at:]))
	}
	return addr
}

func (f *fixture) get(addr uintptr, size int) (data []byte) {
	data = slices.Grow(data, size)
	for len(data) < size {
		piece := min(size-len(data), stagingSize)
		f.copy(f.staging, addr+uintptr(len(data)), piece)
		data = append(data, driver.Bytes(f.staging, piece)...)
	}
	return data
}

// copy can pass kernels that spin on the first two streams.
func (f *fixture) copy(dst, src uintptr, size int) {
	const stream = 2
	f.pass(f.Copy(f.streams[stream], dst, src, size))
	f.pass(f.wait(stream, 10*time.Second))
}
