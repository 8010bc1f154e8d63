package testdev

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"testing"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/testutil/faulty"
)

// sampledRuns bounds a sweep under -short and on a GPU, where runs are slow. Otherwise every call is failed in turn.
const sampledRuns = 12

// Scenario uses a fresh device and returns the first error that it meets. It reports a wrong answer as an error
// too, and frees its buffers on every path. Closing the device is left to the sweep.
type Scenario func(dev *gpumem.Device) error

// Sweep runs scenario once with no fault, and then again for each of its driver calls with that call failing, those
// of Device.Close included. Each run must succeed or return the injected error, and leave no driver object, goroutine
// or descriptor behind. It counts those of the whole process, so no test may run in parallel with it.
func Sweep(t *testing.T, scenario Scenario) {
	t.Helper()
	SweepWith(t, "", Options{}, nil, scenario)
}

// SweepWith is Sweep on a device that OpenWith opens.
func SweepWith(t *testing.T, name string, opts Options, prepare func(*faulty.Device), scenario Scenario) {
	t.Helper()
	sweep(t, name, opts, prepare, scenario, testing.Short())
}

// SweepSample is Sweep over only some of the calls, for a slow scenario whose parts have sweeps of their own.
func SweepSample(t *testing.T, scenario Scenario) {
	t.Helper()
	sweep(t, "", Options{}, nil, scenario, true)
}

func sweep(t *testing.T, name string, opts Options, prepare func(*faulty.Device), scenario Scenario, sample bool) {
	t.Helper()
	stride, calls := 1, 0
	run := func(nth int) (fired bool, err error) {
		dev, drv, err := OpenWith(name, opts, prepare)
		if err != nil {
			return false, err
		}
		drv.CountPollsOnce()
		drv.FailNth(nth)
		err = errors.Join(unlessInjected(scenario(dev), drv), unlessInjected(dev.Close(), drv))
		if left := drv.Outstanding(); len(left) > 0 {
			err = errors.Join(err, fmt.Errorf("left behind: %q", left))
		}
		if nth == 0 {
			calls = drv.Calls()
		}
		if nth == 0 && (sample || (*core.Device)(dev).Info().CUDA && opts.Library == "") {
			stride += calls / sampledRuns
		}
		return drv.Fired(), err
	}
	// The first run also starts whatever a process starts only once.
	if _, err := run(0); err != nil {
		t.Fatalf("with no fault: %v", err)
	}
	before := takeCensus()
	for nth := 1; ; nth += stride {
		fired, err := run(nth)
		if err = errors.Join(err, before.awaitReturn()); err != nil {
			t.Fatalf("with driver call %d failing: %v", nth, err)
		}
		// Polling makes some runs shorter than others, and a short one must not end the sweep.
		if !fired && nth > calls {
			if nth == 1 {
				t.Fatal("the scenario makes no driver call")
			}
			return
		}
	}
}

func unlessInjected(err error, drv *faulty.Device) error {
	if drv.Fired() && errors.Is(err, faulty.ErrInjected) && !errors.Is(err, gpumem.ErrLeak) {
		return nil
	}
	return err
}

type census struct{ goroutines, descriptors int }

func takeCensus() census {
	open, _ := os.ReadDir("/proc/self/fd") // Other systems count none.
	return census{runtime.NumGoroutine(), len(open)}
}

// awaitReturn gives goroutines that have been told to end the time to do so.
func (c census) awaitReturn() error {
	for deadline := time.Now().Add(5 * time.Second); ; time.Sleep(100 * time.Microsecond) {
		now := takeCensus()
		if now.goroutines <= c.goroutines && now.descriptors <= c.descriptors {
			return nil
		}
		if time.Now().After(deadline) {
			return fmt.Errorf("the process went from %+v to %+v", c, now)
		}
	}
}
