package selfcheck

import (
	"errors"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/standin"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/internal/testutil/testranks"
)

// Each of these faults leaves uploads and downloads alone, so only a check that runs its feature can notice it.
type (
	losesGraphs  struct{ driver.Device }
	losesBatches struct{ driver.Device }
	// losesKernels spares those with few arguments, with which multicast memory proves itself at set-up.
	losesKernels struct {
		driver.Device
		leastArgs int
	}
	// hasty reports all work as finished from a stall to the next fill.
	hasty struct {
		driver.Device
		lying atomic.Bool
	}
	// forgetful drops the copies of whole pages, which only a sleep and a wake make.
	forgetful struct{ driver.Device }
)

func (losesGraphs) LaunchGraph(driver.Graph, driver.Stream) error  { return nil }
func (losesBatches) CopyBatch(driver.Stream, *driver.Copies) error { return nil }

func (d *hasty) Run(s driver.Stream, fn func()) error {
	d.lying.Store(true)
	return d.Device.Run(s, fn)
}

func (d *hasty) Fill(s driver.Stream, dst uintptr, value uint32, width, count int) error {
	d.lying.Store(false)
	return d.Device.Fill(s, dst, value, width, count)
}

func (d *hasty) EventDone(e driver.Event) (bool, error) {
	done, err := d.Device.EventDone(e)
	return done || d.lying.Load(), err
}

func (d losesKernels) Launch(s driver.Stream, l *driver.Launch) error {
	if l.Args.Len() >= d.leastArgs {
		return nil
	}
	return d.Device.Launch(s, l)
}

func (d forgetful) Copy(s driver.Stream, dst, src uintptr, size int) error {
	if size == d.Info().PageSize {
		return nil
	}
	return d.Device.Copy(s, dst, src, size)
}

func named(name string) check {
	return checks[slices.IndexFunc(checks, func(c check) bool { return c.name == name })]
}

// runOn runs a check in this process.
func runOn(t *testing.T, c check, device string, opts testdev.Options, then func(t *testing.T, path string, err error)) {
	size := 1
	if c.ranks {
		size = 2
	}
	testranks.Run(t, testranks.Config{Size: size}, func(t *testing.T, r *testranks.Rank) {
		w := &worker{ctx: r.Ctx, g: r.Group}
		must.Pass(t, w.openWith(device, opts))
		defer w.dev.Close()
		path, _, err := w.run(c)
		then(t, path, err)
		_ = r.Barrier(r.Ctx) // so that no rank closes its device under another
	})
}

func TestChecksNoticeAFaultInTheirFeature(t *testing.T) {
	kernels := func(leastArgs int) func(driver.Device) driver.Device {
		return func(d driver.Device) driver.Device { return losesKernels{d, leastArgs} }
	}
	for _, c := range []struct {
		check, want string
		plant       func(driver.Device) driver.Device
	}{
		{"replay", "all-reduce 1", func(d driver.Device) driver.Device { return losesGraphs{d} }},
		{"norm", "the norm", kernels(20)},
		{"streams", "before the free", func(d driver.Device) driver.Device { return &hasty{Device: d} }},
		{"engine", "before the free", func(d driver.Device) driver.Device { return &hasty{Device: d} }},
		{"graph", "graph's output", func(d driver.Device) driver.Device { return losesGraphs{d} }},
		{"rows", "from gpu to gpu", kernels(0)},
		{"rows", "copy engines", func(d driver.Device) driver.Device { return losesBatches{d} }},
		{"load", "converted", kernels(0)},
		{"direct-io", "converted", kernels(0)},
		{"http", "converted", kernels(0)},
		{"models", "generation 1", spoil},
		{"budget", "turn 3", func(d driver.Device) driver.Device { return forgetful{d} }},
	} {
		t.Run(c.check, func(t *testing.T) {
			runOn(t, named(c.check), "host", testdev.Options{Wrap: c.plant}, func(t *testing.T, path string, err error) {
				if c.check == "direct-io" && errors.Is(err, errors.ErrUnsupported) {
					t.Log(err)
					return
				}
				if must.Fail(t, err, nil, "wrong bytes", c.want); path == "" {
					t.Error("it names no path")
				}
			})
		})
	}
}

// The stand-in checks the rules of the CUDA calls. It does not imitate the norm.
func TestChecksOnTheStandIn(t *testing.T) {
	opts := testdev.Options{Library: standin.New(t, standin.Config{}).Path}
	for _, name := range []string{"replay", "streams", "graph", "rows", "engine", "load", "models", "budget"} {
		t.Run(name, func(t *testing.T) {
			runOn(t, named(name), "cuda:0", opts, func(t *testing.T, _ string, err error) { must.Pass(t, err) })
		})
	}
}
