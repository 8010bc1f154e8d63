package faulty_test

import (
	"errors"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/driver/host"
	"github.com/gpumem/gpumem/internal/testutil/drivertest"
	"github.com/gpumem/gpumem/internal/testutil/faulty"
	"github.com/gpumem/gpumem/internal/testutil/must"
)

func open(t *testing.T) *faulty.Device {
	t.Helper()
	inner, err := host.Open(host.Config{})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = inner.Close() }) // some tests leak on purpose
	return faulty.Wrap(inner)
}

func wantOutstanding(t *testing.T, d *faulty.Device, prefixes ...string) {
	t.Helper()
	if got := d.Outstanding(); !slices.EqualFunc(got, prefixes, strings.HasPrefix) {
		t.Errorf("outstanding: got %q, want lines that start with %q", got, prefixes)
	}
}

func TestContract(t *testing.T) {
	drivertest.Run(t, func(t *testing.T) driver.Device {
		d := open(t)
		t.Cleanup(func() { wantOutstanding(t, d) })
		return d
	})
}

func TestRepeatedPollsCountOnce(t *testing.T) {
	d := open(t)
	first, second := must.Get(d.NewEvent(false)), must.Get(d.NewEvent(false))
	d.CountPollsOnce()
	before := d.Calls()
	for range 2 {
		for range 5 {
			must.Get(d.EventDone(first))
			must.Get(d.EventDone(second))
		}
		must.Get(d.Available())
	}
	if got := d.Calls() - before; got != 6 {
		t.Errorf("%d calls were counted, want 6", got)
	}
}

func TestFailNth(t *testing.T) {
	d := open(t)
	must.Get(d.Available())
	d.FailNth(2)
	for call := 1; call <= 3; call++ {
		_, err := d.NewEvent(false)
		if errors.Is(err, faulty.ErrInjected) != (call == 2) || d.Fired() != (call >= 2) {
			t.Errorf("call %d: error %v, fired %t", call, err, d.Fired())
		}
	}
	if got := d.Calls(); got != 4 {
		t.Errorf("Calls = %d, want 4", got)
	}
	wantOutstanding(t, d, "event", "event")
}

// A method that went straight to the device would escape every sweep.
func TestEveryFallibleMethodIsCounted(t *testing.T) {
	d := open(t)
	d.FailWhen(func(string) error { return faulty.ErrInjected })
	for method := range reflect.TypeFor[driver.Device]().Methods() {
		last := method.Type.NumOut() - 1
		if last < 0 || method.Type.Out(last) != reflect.TypeFor[error]() || method.Name == "Supports" || method.Name == "Close" {
			continue
		}
		var args []reflect.Value
		for in := range method.Type.Ins() {
			args = append(args, reflect.Zero(in))
		}
		before := d.Calls()
		if reflect.ValueOf(d).MethodByName(method.Name).Call(args)[last].IsNil() || d.Calls() != before+1 {
			t.Errorf("%s cannot be made to fail", method.Name)
		}
	}
}

func TestFailedReleaseChangesNothing(t *testing.T) {
	d := open(t)
	d.FailWhen(func(method string) error {
		if method == "Free" {
			return driver.ErrOutOfMemory
		}
		return nil
	})
	addr := must.Get(d.Alloc(driver.GPU, 8))
	if err := d.Free(driver.GPU, addr, 8); !errors.Is(err, driver.ErrOutOfMemory) || !d.Fired() {
		t.Errorf("Free: error %v, fired %t", err, d.Fired())
	}
	wantOutstanding(t, d, "gpu allocation")
	d.FailWhen(nil)
	must.Do(d.Free(driver.GPU, addr, 8))
	wantOutstanding(t, d)
}

func TestOutstanding(t *testing.T) {
	d := open(t)
	s := must.Get(d.NewStream(0))
	must.Get(d.AdoptStream(s))
	must.Get(d.PoolAlloc(must.Get(d.NewPool()), s, 8))
	wantOutstanding(t, d, "adopted stream", "pool 0x", "pool allocation", "stream")
}

func TestMappings(t *testing.T) {
	d := open(t)
	if err := d.Supports(driver.FeatureVirtualMemory); err != nil {
		t.Skip(err)
	}
	size := 2 * d.Info().PageSize
	addr := must.Get(d.Reserve(size))
	must.Do(d.Map(addr, size, must.Get(d.CreatePage(size))))
	if d.Unmap(addr, size/2) == nil || d.Unreserve(addr, size) == nil {
		t.Error("half a mapping, or a reservation in use, was released")
	}
	wantOutstanding(t, d, "mapping", "page", "reservation", "violation: Unmap", "violation: Unreserve")
}

func TestHide(t *testing.T) {
	d := open(t)
	d.Hide(driver.FeatureVirtualMemory)
	if err := d.Supports(driver.FeatureVirtualMemory); !errors.Is(err, errors.ErrUnsupported) || d.Info().PageSize != 0 {
		t.Errorf("Supports = %v, with page size %d", err, d.Info().PageSize)
	}
	if _, err := d.Reserve(2 << 20); err == nil {
		t.Error("Reserve worked without virtual memory")
	}
	wantOutstanding(t, d, "violation: Reserve without")
}

func TestViolations(t *testing.T) {
	d := open(t)
	s, e := must.Get(d.NewStream(0)), must.Get(d.NewEvent(false))
	d.SetCapturing(s, true)
	if !must.Get(d.Capturing(s)) {
		t.Error("the stream is not capturing")
	}
	_, queried := d.StreamIdle(s)
	errs := []error{queried, d.Record(e, s)}
	must.Do(d.DestroyStream(s))
	errs = append(errs, d.Wait(s, e))
	s = must.Get(d.NewStream(0))
	must.Do(d.Record(e, s))
	must.Do(errors.Join(d.DestroyStream(s), d.DestroyEvent(e), d.Close()))
	if errs = append(errs, d.DestroyEvent(e)); slices.Contains(errs, nil) {
		t.Errorf("some violations succeeded: %v", errs)
	}
	wantOutstanding(t, d, "violation: StreamIdle on capturing", "violation: Record on capturing",
		"violation: Wait on unknown or released stream", "violation: DestroyEvent after Close")
}

func TestForkedStreamIsCapturing(t *testing.T) {
	d := open(t)
	origin, side, e := must.Get(d.NewStream(0)), must.Get(d.NewStream(0)), must.Get(d.NewEvent(false))
	must.Do(errors.Join(d.BeginCapture(origin), d.Record(e, origin), d.Wait(side, e), d.Record(e, side)))
	if _, err := d.StreamIdle(side); err == nil {
		t.Error("a forked stream was queried")
	}
	must.Do(d.DestroyGraph(must.Get(d.EndCapture(origin))))
	must.Get(d.StreamIdle(side))
	wantOutstanding(t, d, "event", "stream", "stream", "violation: StreamIdle on capturing")
}
