package gpumem_test

import (
	"errors"
	"log/slog"
	"path/filepath"
	"strings"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/testutil/faulty"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/standin"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
)

func TestOpenFallsBackOnlyWhenUnnamedAndThereIsNoGPU(t *testing.T) {
	type attempt struct{ name, variable, opens, refusal string }
	for _, machine := range []struct {
		name     string
		driver   *standin.Config
		attempts []attempt
	}{
		{"no driver", nil, []attempt{
			{opens: "host"}, {name: "cuda:0", refusal: "no GPU"}, {variable: "cuda:0", refusal: `GPUMEM_DEVICE="cuda:0": no GPU`},
		}},
		{"two GPUs", &standin.Config{GPUs: 2}, []attempt{
			{opens: "cuda:0"}, {variable: " ", opens: "cuda:0"}, {variable: "cuda:1\r", opens: "cuda:1"}, {name: " CUDA ", opens: "cuda:0"},
			{name: "host", variable: "cuda:1", opens: "host"}, {name: "cuda:2", refusal: "no cuda:2"},
		}},
		{"no GPU", &standin.Config{GPUs: -1}, []attempt{{opens: "host"}, {name: "cuda", refusal: "sees no device"}}},
		{"stub library", &standin.Config{InitResult: 34}, []attempt{{opens: "host"}, {name: "cuda", refusal: "stub"}}},
		{"old driver", &standin.Config{Version: 11080}, []attempt{{refusal: "too old"}, {name: "host", opens: "host"}}},
		{"version mismatch", &standin.Config{InitResult: 803}, []attempt{{refusal: "kernel module"}}},
	} {
		t.Run(machine.name, func(t *testing.T) {
			library := filepath.Join(t.TempDir(), "libcuda.so.1")
			if machine.driver != nil {
				library = standin.New(t, *machine.driver).Path
			}
			for _, c := range machine.attempts {
				t.Setenv("GPUMEM_DEVICE", c.variable)
				var log strings.Builder
				dev, err := testdev.OpenCore(c.name, testdev.Options{Library: library, Logger: slog.New(slog.NewTextHandler(&log, nil))})
				if got := (*gpumem.Device)(dev).Info().Name; got != c.opens || err != nil && !strings.Contains(err.Error(), c.refusal) {
					t.Errorf("%+v: opened %q, %v", c, got, err)
				}
				if fellBack := c.name == "" && c.opens == "host"; strings.Contains(log.String(), "using the host device") != fellBack {
					t.Errorf("%+v: logged %q", c, &log)
				}
				must.Pass(t, dev.Close())
			}
		})
	}
}

func TestOpenRefusesBadNames(t *testing.T) {
	r := noDevice(t)
	for _, name := range []string{"gpu", " ", "host:0", "cuda:", "cuda:-1", "cuda:1x", "cuda:99999999999"} {
		r.refused(errorOf(gpumem.Open(name)), `"`+name+`"`, `use "cuda:N" or "host"`)
	}
	r.refused(errorOf(gpumem.Open("host", gpumem.WithHostCapacity(-1))), "capacity -1 is negative")
}

func TestDevicesListsWhatOpenGives(t *testing.T) {
	r := newPair(t)
	listed := map[string]gpumem.DeviceInfo{}
	for _, info := range need(gpumem.Devices())(r) {
		listed[info.Name] = info
	}
	r.equal("info", listed[r.Dev.Info().Name], r.Dev.Info())
	r.equal("the host's backend", listed["host"].Backend, "host")
}

func TestHostCapacityBoundsGPUMemory(t *testing.T) {
	dev := need(gpumem.Open("host", gpumem.WithHostCapacity(8<<20), gpumem.WithLogger(nil), nil))(t)
	t.Cleanup(func() { must.Pass(t, dev.Close()) })
	r := streamPair{Rig: testdev.RigOn(t, dev)}
	r.Alloc(gpumem.GPU, 6<<20)
	r.equal("memory and free", []int{dev.Info().Memory, need(dev.Available())(r)}, []int{8 << 20, 2 << 20})
	r.refused(errorOf(r.S.Alloc(4<<20)), gpumem.ErrOutOfMemory, "on host", "the device has 2.0 MiB free")
}

func TestMissingFeatureSaysWhyAndHowToGetIt(t *testing.T) {
	r := noDevice(t)
	dev, _, err := testdev.OpenWith("", testdev.Options{}, func(d *faulty.Device) { d.Hide(driver.FeatureDriverPool) })
	r.OK(err)
	for _, err := range []error{dev.Require(gpumem.FeatureDriverPool), errorOf(dev.NewAllocator(gpumem.AllocatorConfig{Strategy: gpumem.DriverPool}))} {
		lack, ok := errors.AsType[*gpumem.UnsupportedError](err)
		if !ok || lack.Feature != gpumem.FeatureDriverPool || lack.Reason == "" || lack.Fix == "" {
			t.Fatalf("got %v, as %+v", err, lack)
		}
		r.refused(err, errors.ErrUnsupported, lack.Reason, lack.Fix)
	}
	r.OK(dev.Require(gpumem.FeatureManagedMemory), dev.Close())
}

func TestOwnedStreamIsDestroyedByClose(t *testing.T) {
	lib := standin.New(t, standin.Config{})
	inner := need(testdev.OpenCore("cuda:0", testdev.Options{Library: lib.Path}))(t)
	r, dev := noDevice(t), (*gpumem.Device)(inner)
	foreign := uintptr(need(inner.Driver().NewStream(0))(t))
	r.OK(need(dev.AdoptStream(foreign))(t).Close())
	r.equal("destroyed when lent", lib.Calls("cuStreamDestroy"), 0)
	r.OK(need(dev.AdoptStream(foreign, gpumem.WithOwnership()))(t).Close())
	r.equal("destroyed when owned", lib.Calls("cuStreamDestroy"), 1)
	r.OK(dev.Do(func() error { r.equal("the current GPU inside Do", lib.CurrentGPU(), 0); return nil }), dev.Close())
}
