package gpumem_test

import (
	"cmp"
	"encoding/binary"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"runtime/debug"
	"strings"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/internal/testutil/drivertest"
	"github.com/gpumem/gpumem/internal/testutil/standin"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/internal/testutil/testkit"
)

var oneThread = gpumem.LaunchConfig{Grid: gpumem.Dim3{X: 1}, Block: gpumem.Dim3{X: 1}}

func openPair(tb testing.TB, name string, opts testdev.Options) streamPair {
	return pairOn(tb, testdev.OpenNamed(tb, name, opts))
}

func standInPair(t *testing.T, lib *standin.Driver, ordinal byte) streamPair {
	return openPair(t, "cuda:"+string('0'+ordinal), testdev.Options{Library: lib.Path})
}

func gpuPair(t *testing.T) streamPair {
	r := newPair(t)
	if r.OnHost() {
		t.Skip("the host device runs no kernels")
	}
	return r
}

// withKernels runs a test on the stand-in driver and, if there is one, on the GPU.
func withKernels(t *testing.T, test func(r streamPair)) {
	t.Run("standin", func(t *testing.T) { test(standInPair(t, standin.New(t, standin.Config{}), 0)) })
	t.Run("gpu", func(t *testing.T) { test(gpuPair(t)) })
}

func (r streamPair) kernel(name string) (*gpumem.Module, *gpumem.Kernel) {
	r.Helper()
	m := need(r.Dev.LoadModule([]byte(drivertest.PTX)))(r)
	return m, need(m.Kernel(name))(r)
}

// echoArgs are for the kernel echo, which then writes echoed.
func echoArgs(out any) []any {
	return []any{out, true, dtype.F16(0x0302), float32(2), int64(-2), struct {
		a int8
		b [2]int16
		c float32
	}{-1, [2]int16{5, -6}, 0.5}}
}

var echoed = []byte{1, 0, 2, 3, 0, 0, 0, 0x40, 0xfe, 255, 255, 255, 255, 255, 255, 255, 255, 0, 5, 0, 0xfa, 255, 0, 0, 0, 0, 0, 0x3f}

func (r streamPair) zeroed(kind gpumem.Kind, size int) gpumem.Buffer {
	b := r.Alloc(kind, size)
	r.Write(b, make([]byte, size))
	return b
}

func TestLaunchPassesTypedArguments(t *testing.T) {
	defer debug.SetGCPercent(debug.SetGCPercent(1))
	withKernels(t, func(r streamPair) {
		_, echo := r.kernel("echo")
		for _, kind := range []gpumem.Kind{gpumem.GPU, gpumem.Pinned, gpumem.Managed} {
			for _, as := range []func(gpumem.Buffer) any{
				func(b gpumem.Buffer) any { return b },
				func(b gpumem.Buffer) any { return need(gpumem.AsTensor(b, dtype.Int32, 7))(r) },
				func(b gpumem.Buffer) any { return r.Ptr(b) },
			} {
				out := r.View(r.zeroed(kind, 64), 8, len(echoed))
				r.OK(r.S.Launch(echo, oneThread, echoArgs(as(out))...))
				r.Holds(out, echoed)
			}
		}
		_, nothing := r.kernel("nothing")
		r.OK(r.S.Launch(nothing, oneThread))
		r.Sync(r.S)
	})
}

func TestLaunchPassesItsShape(t *testing.T) {
	r := gpuPair(t)
	_, measure := r.kernel("measure")
	out := r.Alloc(gpumem.GPU, 28)
	for _, shared := range []int{0, 64 << 10, 1024} {
		cfg := gpumem.LaunchConfig{Grid: gpumem.Dim3{X: 2, Y: 3, Z: 4}, Block: gpumem.Dim3{X: 5, Z: 7}, SharedMemory: shared}
		r.OK(r.S.Launch(measure, cfg, out))
		r.Holds(out, need(binary.Append(nil, binary.LittleEndian, []int32{2, 3, 4, 5, 1, 7, int32(shared)}))(t))
	}
}

func TestLaunchRefusals(t *testing.T) {
	withKernels(t, func(r streamPair) {
		_, k := r.kernel("measure")
		out, freed := r.Alloc(gpumem.GPU, 28), r.Alloc(gpumem.GPU, 28)
		r.OK(freed.Free())
		for _, c := range []struct{ arg, cause any }{
			{5, "int32 for int"}, {struct{ N uint }{}, "field N: uint does not say its size"}, {nil, "uintptr(0)"},
			{[]float32{1}, "Go memory"}, {new(int32), "Go memory"}, {"text", "Go memory"}, {[1]*int32{}, "Go memory"},
			{struct{ B gpumem.Buffer }{out}, "store its Ptr"}, {struct{}{}, "0 bytes"}, {[4097]byte{}, "4097 bytes"},
			{freed, gpumem.ErrFreed}, {gpumem.Buffer{}, "zero value"}, {gpumem.Tensor{}, "zero value"},
			{r.Alloc(gpumem.Host, 28), "Host memory"}, {openPair(r.TB, "host", testdev.Options{}).Alloc(gpumem.GPU, 28), "another device"},
		} {
			r.refused(r.S.Launch(k, oneThread, c.arg), `launch "measure": argument 0`, c.cause)
		}
		one := oneThread.Grid
		for cause, cfg := range map[string]gpumem.LaunchConfig{
			"Grid.X is 0":        {Block: one},
			"Grid.Y is 65536":    {Grid: gpumem.Dim3{X: 1, Y: 1 << 16}, Block: one},
			"Block.Z is -1":      {Grid: one, Block: gpumem.Dim3{X: 1, Z: -1}},
			"2048 threads":       {Grid: one, Block: gpumem.Dim3{X: 64, Y: 32}},
			"SharedMemory is -1": {Grid: one, Block: one, SharedMemory: -1},
			"of shared memory":   {Grid: one, Block: one, SharedMemory: 1 << 24},
		} {
			r.refused(r.S.Launch(k, cfg, out), cause)
		}
		r.refused(r.S.Launch(k, oneThread, [4096]byte{}, true), "over the limit")
		r.refused(r.S.Launch(nil, oneThread), "kernel is nil")
		r.refused(r.S.Launch(new(gpumem.Kernel), oneThread), "kernel is nil")
		r.refused(openPair(r.TB, "host", testdev.Options{}).S.Launch(k, oneThread, out), "kernel belongs to another device")
		r.OK(r.S.Launch(k, gpumem.LaunchConfig{Grid: one, Block: one, SharedMemory: 64 << 10}, out))
		r.Sync(r.S)
	})
}

func TestArgumentsAreCheckedWhereTheDriverCan(t *testing.T) {
	withKernels(t, func(r streamPair) {
		if version := r.Dev.Info().DriverVersion; len(version) == 4 && version < "12.4" {
			r.Skip("the driver does not describe parameters")
		}
		_, k := r.kernel("measure")
		r.refused(r.S.Launch(k, oneThread), "takes 1 argument, not 0")
		r.refused(r.S.Launch(k, oneThread, int32(0)), "argument 0 has 4 bytes, and the kernel takes 8")
	})
	r := standInPair(t, standin.New(t, standin.Config{Version: 12000}), 0)
	_, echo := r.kernel("echo")
	out := r.zeroed(gpumem.GPU, len(echoed))
	r.OK(r.S.Launch(echo, oneThread, echoArgs(out)[:3]...))
	r.Holds(out, append(echoed[:4:4], make([]byte, 24)...))
}

func TestLoadErrors(t *testing.T) {
	withKernels(t, func(r streamPair) {
		load := func(image string) error { return errorOf(r.Dev.LoadModule([]byte(image))) }
		r.refused(load(strings.Replace(drivertest.PTX, "ret;", "nonsense;", 1)), "the driver's log", "nonsense")
		r.refused(load(""), "not PTX")
		r.refused(load("kernels.ptx"), "not PTX")
		r.refused(load("\x7fELF"+strings.Repeat("\x01", 100)), "cut short")
		r.refused(load("\x50\xed\x55\xba\x01"), "cut short")
		r.OK(load("\uFEFF" + strings.ReplaceAll(drivertest.PTX, "\n", "\r\n")))
		m, _ := r.kernel("echo")
		r.refused(errorOf(m.Kernel("ech")), `"ech"`, `extern "C"`)
		r.refused(errorOf(m.Kernel(strings.Repeat("long", 2000))), "no kernel of that name")
		r.refused(errorOf(m.Kernel("echo\x00")), "NUL")
		r.refused(errorOf((*gpumem.Module)(nil).Kernel("echo")), "module is nil")
	})
	r := openPair(t, "host", testdev.Options{})
	r.refused(errorOf(r.Dev.LoadModule([]byte(drivertest.PTX))), errors.ErrUnsupported, "not a GPU")
	r.refused(r.Dev.Require(gpumem.FeatureKernels), errors.ErrUnsupported)
}

func TestLoadsWhatNvccMakes(t *testing.T) {
	r := gpuPair(t)
	nvcc, err := exec.LookPath("nvcc")
	if err != nil {
		t.Skip(err)
	}
	source, cubin := filepath.Join(t.TempDir(), "set.cu"), filepath.Join(t.TempDir(), "set.cubin")
	r.OK(os.WriteFile(source, []byte(`extern "C" __global__ void set(char *out, char value) { out[threadIdx.x] = value; }`), 0o600))
	if got := testdev.Run(t, nvcc, "-cubin", "-arch=native", "-o", cubin, source); got.ExitCode != 0 {
		t.Fatalf("nvcc: %+v", got)
	}
	image, out := need(os.ReadFile(cubin))(t), r.Alloc(gpumem.GPU, 3)
	r.refused(errorOf(r.Dev.LoadModule(image[:len(image)/2])), "cut short")
	set := need(need(r.Dev.LoadModule(image))(t).Kernel("set"))(t)
	r.OK(r.S.Launch(set, gpumem.LaunchConfig{Grid: gpumem.Dim3{X: 1}, Block: gpumem.Dim3{X: 3}}, out, int8(7)))
	r.Holds(out, []byte{7, 7, 7})
}

func TestCloseAndFreeWithALaunchQueued(t *testing.T) {
	withKernels(t, func(r streamPair) {
		m, echo := r.kernel("echo")
		out, scratch := r.zeroed(gpumem.GPU, len(echoed)), r.Own(r.aside.Alloc(len(echoed)))
		freedAt := r.Ptr(need(scratch.Slice(0, 1))(r))
		r.OK(r.S.Launch(echo, oneThread, echoArgs(r.Alloc(gpumem.GPU, 28))...)) // A first launch may wait.
		r.Sync(r.S)
		resume := r.Stall(r.S)
		r.OK(r.S.Launch(echo, oneThread, echoArgs(out)...), r.S.Launch(echo, oneThread, echoArgs(scratch)...))
		r.OK(m.Close(), m.Close(), scratch.Free())
		if need(r.Own(r.aside.Alloc(len(echoed))).Ptr(r.aside))(r) == freedAt {
			r.Error("memory was reused under a queued launch")
		}
		r.refused(r.S.Launch(echo, oneThread, echoArgs(out)...), gpumem.ErrClosed)
		r.refused(errorOf(m.Kernel("echo")), gpumem.ErrClosed)
		r.settle()
		resume()
		r.Holds(out, echoed)
	})
}

func TestClosedModuleIsUnloadedBeforeItsDeviceCloses(t *testing.T) {
	lib := standin.New(t, standin.Config{})
	r := standInPair(t, lib, 0)
	m, k := r.kernel("nothing")
	r.OK(r.S.Launch(k, oneThread), r.S.Close(), m.Close())
	testkit.Eventually(r, "the module is unloaded", func() bool { return !strings.Contains(lib.Live(), "module") })
}

func TestClosingRacesWithLaunchesAndBatches(t *testing.T) {
	lib := standin.New(t, standin.Config{})
	for round := range 20 {
		r := standInPair(t, lib, 0)
		m, k := r.kernel("measure")
		dst, src := r.Alloc(gpumem.GPU, 256), r.Alloc(gpumem.Pinned, 256)
		copies := blockCopies(t, dst, src, 32)
		ended := make(chan error)
		for _, call := range []func() error{
			func() error { return r.S.Launch(k, oneThread, dst) },
			func() error { return r.aside.CopyBatch(copies) },
		} {
			go func() {
				err := call()
				for err == nil {
					err = call()
				}
				ended <- err
			}()
		}
		r.settle()
		if round%2 == 0 {
			r.OK(m.Close())
		}
		r.refused(r.Dev.Close(), gpumem.ErrLeak)
		r.refused(<-ended, gpumem.ErrClosed)
		r.refused(<-ended, gpumem.ErrClosed)
	}
}

func TestWarmLaunchMakesNoGarbage(t *testing.T) {
	if standin.Race() {
		t.Skip("the race detector makes sync.Pool drop items")
	}
	r := standInPair(t, standin.New(t, standin.Config{}), 0)
	_, echo := r.kernel("echo")
	out := r.Tensor(gpumem.GPU, dtype.Int32, 7)
	var err error
	r.equal("garbage", testing.AllocsPerRun(100, func() {
		err = cmp.Or(err, r.S.Launch(echo, oneThread, out, true, uint16(out.Len()), float32(out.Len()), uint64(1), [3]int32{}))
	}), 0)
	r.OK(err)
}

// A fault ends CUDA for the whole process, so it happens in a child.
func TestFaultingKernelLosesTheDevice(t *testing.T) {
	const inChild = "GPUMEM_TEST_FAULT"
	r := gpuPair(t)
	if os.Getenv(inChild) == "" {
		t.Setenv(inChild, "1")
		got := testdev.Run(t, need(os.Executable())(t), "-test.v", "-test.run=^"+t.Name()+"$")
		if got.ExitCode != 0 || !strings.Contains(got.Stdout, "--- PASS: "+t.Name()) {
			t.Errorf("the child: %+v", got)
		}
		return
	}
	m, k := r.kernel("measure")
	b := r.Alloc(gpumem.GPU, 28)
	r.OK(r.S.Launch(k, oneThread, uintptr(8)))
	r.refused(r.S.Sync(r.Ctx), gpumem.ErrDeviceLost)
	r.refused(r.aside.Launch(k, oneThread, b), gpumem.ErrDeviceLost)
	r.OK(b.Free(), m.Close(), r.Dev.Close())
}

func TestFaultUnderAQueuedLaunch(t *testing.T) {
	const illegalAddress = 700
	lib := standin.New(t, standin.Config{})
	r := standInPair(t, lib, 0)
	m, k := r.kernel("measure")
	b := r.Alloc(gpumem.GPU, 28)
	r.OK(r.S.Launch(k, oneThread, b))
	lib.Fault(illegalAddress)
	r.refused(r.S.Sync(r.Ctx), gpumem.ErrDeviceLost)
	r.refused(r.aside.Launch(k, oneThread, b), gpumem.ErrDeviceLost)
	r.OK(b.Free(), m.Close(), r.Dev.Close())
}
