package cuda

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"sync"
	"testing"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/driver/cuda/cu"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/testutil/drivertest"
	"github.com/gpumem/gpumem/internal/testutil/standin"
)

func TestContract(t *testing.T) {
	run := func(t *testing.T, ordinal int, library string) {
		drivertest.Run(t, func(t *testing.T) driver.Device {
			d, err := Open(ordinal, Config{Library: library})
			if err != nil {
				t.Fatal(err)
			}
			return d
		})
	}
	t.Run("standin", func(t *testing.T) { run(t, 1, standin.New(t, standin.Config{GPUs: 2, Version: 12000}).Path) })
	t.Run("gpu", func(t *testing.T) { run(t, gpuOrdinal(t), "") })
}

func TestStartUpMessages(t *testing.T) {
	for name, c := range map[string]struct {
		cfg     standin.Config
		ordinal int
		noGPU   bool
		want    []string
	}{
		"stub":      {standin.Config{InitResult: 34}, 0, true, []string{"stub", "LD_LIBRARY_PATH"}},
		"no device": {standin.Config{GPUs: -1}, 0, true, []string{"sees no device", "CUDA_VISIBLE_DEVICES"}},
		"too old":   {standin.Config{Version: 11080}, 0, false, []string{"too old", "11.8", "12.0", "525"}},
		"mismatch":  {standin.Config{InitResult: 803}, 0, false, []string{"kernel module", "803", "reboot"}},
		"not ready": {standin.Config{InitResult: 802}, 0, false, []string{"not ready", "802", "fabricmanager"}},
		"unknown":   {standin.Config{InitResult: 999}, 0, false, []string{"did not start", "999", "nvidia-smi"}},
		"symbol":    {standin.Config{Missing: "cuMemAlloc"}, 0, false, []string{"no cuMemAlloc", "newer"}},
		"ordinal":   {standin.Config{GPUs: 2}, 2, false, []string{"no cuda:2", "is cuda:1"}},
		"negative":  {standin.Config{}, -1, false, []string{"no cuda:-1", "is cuda:0"}},
	} {
		t.Run(name, func(t *testing.T) {
			_, err := Open(c.ordinal, Config{Library: standin.New(t, c.cfg).Path})
			wantMessage(t, err, c.want...)
			if errors.Is(err, driver.ErrNoGPU) != c.noGPU {
				t.Errorf("%v: want ErrNoGPU to be %t", err, c.noGPU)
			}
		})
	}
}

func TestAbsentDriverIsNoGPUAndBrokenOneIsNot(t *testing.T) {
	path := filepath.Join(t.TempDir(), "libcuda.so.1")
	if _, err := devices(path); !errors.Is(err, driver.ErrNoGPU) {
		t.Errorf("without a driver: %v, want ErrNoGPU", err)
	}
	if runtime.GOOS != "linux" {
		return
	}
	_, err := Open(0, Config{Library: path})
	wantMessage(t, err, "not installed", "--gpus")
	if err := os.WriteFile(path, []byte("cut short"), 0o600); err != nil {
		t.Fatal(err)
	}
	if _, err := devices(path); err == nil || errors.Is(err, driver.ErrNoGPU) {
		t.Errorf("with a damaged driver: %v, want an error other than ErrNoGPU", err)
	}
}

func TestDevicesCreatesNoContext(t *testing.T) {
	lib := standin.New(t, standin.Config{GPUs: 2, Version: 12080})
	infos, err := devices(lib.Path)
	want := driver.Info{
		Backend: "cuda", Ordinal: 1, Model: "Stand-in 1 (not a GPU)", UUID: "GPU-10111213-1415-1617-1819-1a1b1c1d1e1f", Bus: "ffff:f1:00.0",
		Memory: 16 * bytesize.GiB, PageSize: 2 * bytesize.MiB, Driver: "12.8", NUMANode: -1, ComputeMajor: 9, Multiprocessors: 132,
		Traits: driver.Traits{CUDA: true, BatchedCopies: true},
	}
	if err != nil || len(infos) != 2 || infos[1] != want {
		t.Errorf("devices = %+v, %v; want the second to be %+v", infos, err, want)
	}
	if n := lib.Calls("cuDevicePrimaryCtxRetain"); n != 0 {
		t.Errorf("%d contexts were retained", n)
	}
}

func TestOpenRollsBackAtEveryCall(t *testing.T) {
	lib := standin.New(t, standin.Config{})
	for nth, reached := 1, true; reached; nth++ {
		lib.Fail("", nth, int(cu.ERROR_UNKNOWN))
		d, err := Open(0, Config{Library: lib.Path})
		reached = !lib.FailurePending()
		lib.Fail("", 0, 0)
		if err == nil {
			err = d.Close()
		}
		if live := lib.Live(); live != "" || err != nil && !reached {
			t.Fatalf("failing call %d gave %v and left %q", nth, err, live)
		}
	}
}

func TestEveryDriverGetsSixtyFourBitSizes(t *testing.T) {
	for _, version := range []int{12000, 12080, 13000} {
		t.Run(fmt.Sprint(version), func(t *testing.T) {
			const size = 5 * bytesize.GiB
			f, _ := openStandIn(t, standin.Config{Version: version})
			if kind, err := f.KindOf(f.alloc(driver.GPU, size) + size - 1); kind != driver.GPU || err != nil {
				t.Errorf("the last byte is %v, %v", kind, err)
			}
			if free, err := f.Available(); free != f.info.Memory-size || err != nil {
				t.Errorf("Available = %d, %v; want %d", free, err, f.info.Memory-size)
			}
			if _, err := f.Alloc(driver.GPU, f.info.Memory); !errors.Is(err, driver.ErrOutOfMemory) {
				t.Errorf("on a full device: %v, want ErrOutOfMemory", err)
			}
		})
	}
}

func TestMissingFeatures(t *testing.T) {
	use := map[driver.Feature]func(*Device) error{
		driver.FeatureVirtualMemory: func(d *Device) error { _, err := d.Reserve(testPiece); return err },
		driver.FeatureDriverPool:    func(d *Device) error { _, err := d.NewPool(); return err },
		driver.FeatureManagedMemory: func(d *Device) error { _, err := d.Alloc(driver.Managed, 1); return err },
	}
	for cfg, missing := range map[standin.Config]driver.Feature{
		{NoVirtualMemory: true}:     driver.FeatureVirtualMemory,
		{Missing: "cuMemSetAccess"}: driver.FeatureVirtualMemory,
		{NoPools: true}:             driver.FeatureDriverPool,
		{Missing: "cuMemFreeAsync"}: driver.FeatureDriverPool,
		{NoManagedMemory: true}:     driver.FeatureManagedMemory,
	} {
		f, _ := openStandIn(t, cfg)
		for feature := range use {
			if err := f.Supports(feature); (err != nil) != (feature == missing) {
				t.Errorf("%+v: Supports(%s) = %v", cfg, feature, err)
			}
		}
		err := use[missing](f.Device)
		wantMessage(t, err, string(missing), cfg.Missing)
		if !errors.Is(err, errors.ErrUnsupported) || (f.info.PageSize == 0) != (missing == driver.FeatureVirtualMemory) {
			t.Errorf("%+v: using %s gives %v, and the page size is %d", cfg, missing, err, f.info.PageSize)
		}
	}
}

// The stand-in refuses any object of a context that is not the current one.
func TestEachCallSeesItsOwnContext(t *testing.T) {
	lib := standin.New(t, standin.Config{GPUs: 3})
	devices, foreign := []fixture{open(t, 0, lib.Path), open(t, 1, lib.Path)}, open(t, 2, lib.Path)
	var group sync.WaitGroup
	for i := range 200 {
		f := devices[i%2]
		s := f.stream()
		work := func(wantCurrent int) error {
			addr, err := f.Alloc(driver.GPU, 64)
			runtime.Gosched()
			err = errors.Join(err, f.Fill(s, addr, 1, 1, 64))
			runtime.Gosched()
			err = errors.Join(err, f.Free(driver.GPU, addr, 64))
			if got := lib.CurrentGPU(); got != wantCurrent {
				t.Errorf("device %d was left current, want %d", got, wantCurrent)
			}
			return err
		}
		group.Go(func() {
			if err := errors.Join(work(-1), foreign.Do(func() error { return work(2) }), work(-1)); err != nil {
				t.Error(err)
			}
		})
	}
	group.Wait()
}

func TestDoRestoresTheContextAfterAPanic(t *testing.T) {
	lib := standin.New(t, standin.Config{GPUs: 2})
	outer, inner := open(t, 0, lib.Path), open(t, 1, lib.Path)
	outer.ok(outer.Do(func() error {
		defer func() {
			if inside, after := recover(), lib.CurrentGPU(); inside != 1 || after != 0 {
				t.Errorf("device %v was current inside and %d afterwards, want 1 and 0", inside, after)
			}
		}()
		return inner.Do(func() error { panic(lib.CurrentGPU()) })
	}))
}

// The default stream's handle names a different stream in each context.
func TestWaitingBeforeUnmapWaitsForTheRightDevice(t *testing.T) {
	lib := standin.New(t, standin.Config{GPUs: 2})
	other, f := open(t, 0, lib.Path), open(t, 1, lib.Path)
	size := f.info.PageSize
	addr, err := f.Reserve(size)
	f.ok(err)
	page, err := f.CreatePage(size)
	f.ok(errors.Join(err, f.Map(addr, size, page), f.Grant(addr, size)))
	release := f.stall(0)
	f.ok(f.Fill(0, addr, 1, 1, size))
	f.ok(other.Do(func() error {
		other.sync(0)
		if done, err := f.EventDone(f.record(0)); done || err != nil {
			t.Errorf("a fence on the stalled device: done is %t, %v", done, err)
		}
		release()
		f.sync(0)
		return errors.Join(f.Unmap(addr, size), f.ReleasePage(page), f.Unreserve(addr, size))
	}))
}

func TestObjectsOfOthersAreRefused(t *testing.T) {
	lib := standin.New(t, standin.Config{GPUs: 2})
	f, other := open(t, 0, lib.Path), open(t, 1, lib.Path)
	_, err := f.KindOf(other.alloc(driver.GPU, 1))
	wantMessage(t, err, "of cuda:1, not of cuda:0")
	_, err = f.AdoptStream(other.stream())
	wantMessage(t, err, "another device")
	_, err = f.AdoptStream(0xbad)
	wantMessage(t, err, "not a stream")
}

func TestErrorsThatLoseTheDevice(t *testing.T) {
	f, _ := openStandIn(t, standin.Config{})
	for _, result := range []cu.Result{214, 220, 226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911} {
		fresh := &Device{gpu: f.gpu, log: f.log}
		if err := fresh.check(cu.Status{Func: cu.FnEventQuery, Result: result}); !errors.Is(err, driver.ErrDeviceLost) {
			t.Errorf("%v leaves the device in use", result)
		}
	}
}

func TestFeaturesThatNeedMoreThanTheirFunctions(t *testing.T) {
	f, lib := openStandIn(t, standin.Config{Version: 12020, NoIPC: true})
	lib.SetFabric(standin.Working)
	wantMessage(t, f.Supports(driver.FeatureFabric), "12.3")
	wantMessage(t, f.Supports(driver.FeatureLegacyIPC), "does not offer")
}
