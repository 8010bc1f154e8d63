package cuda

import (
	"bytes"
	"errors"
	"runtime"
	"testing"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/driver/cuda/cu"
	"github.com/gpumem/gpumem/internal/sys/ffi"
	"github.com/gpumem/gpumem/internal/testutil/standin"
)

// roundTrip copies through the GPU by the calls that try without a context.
func (f fixture) roundTrip(s driver.Stream, pinned, gpu uintptr, value byte) {
	f.t.Helper()
	want := bytes.Repeat([]byte{value}, 64)
	copy(driver.Bytes(pinned, 64), want)
	for _, sides := range [][2]uintptr{{gpu, pinned}, {pinned + 64, gpu}} {
		_, err := f.CopyUnlessCapturing(s, sides[0], sides[1], 64)
		f.ok(err)
	}
	for idle := false; !idle; {
		var err error
		idle, _, err = f.IdleWithinBurst(s, false)
		f.ok(err)
	}
	if got := driver.Bytes(pinned+64, 64); !bytes.Equal(got, want) {
		f.t.Errorf("got %v, want %v", got, want)
	}
}

func TestShortCopiesWorkWithNoContextCurrent(t *testing.T) {
	onBoth(t, func(_ *testing.T, f fixture) {
		f.roundTrip(f.stream(), f.alloc(driver.Pinned, 128), f.alloc(driver.GPU, 64), 1)
	})
}

func TestShortCopiesWorkWithAnotherContextCurrent(t *testing.T) {
	ordinal := gpuOrdinal(t)
	f := open(t, ordinal, "")
	s, pinned, gpu := f.stream(), f.alloc(driver.Pinned, 128), f.alloc(driver.GPU, 64)
	lib, err := ffi.Load("libcuda.so.1")
	f.ok(err)
	frame := ffi.NewFrame()
	call := func(name string, args ...uintptr) {
		if result := int32(frame.Call(lib.Symbol(name), args...)); result != 0 {
			t.Fatalf("%s gave %d", name, result)
		}
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	foreign, current := ffi.New[uintptr](frame), ffi.New[uintptr](frame)
	call("cuCtxCreate_v2", ffi.Addr(frame, foreign), 0, uintptr(ordinal))
	defer call("cuCtxDestroy_v2", *foreign)

	f.roundTrip(s, pinned, gpu, 2)
	if call("cuCtxGetCurrent", ffi.Addr(frame, current)); *current != *foreign {
		t.Errorf("the current context is %#x, want %#x", *current, *foreign)
	}
}

func TestFaultOfAnotherContextDoesNotLoseThisDevice(t *testing.T) {
	lib := standin.New(t, standin.Config{GPUs: 2})
	f, other := open(t, 0, lib.Path), open(t, 1, lib.Path)
	s, pinned, gpu := f.stream(), f.alloc(driver.Pinned, 128), f.alloc(driver.GPU, 64)
	lib.FaultContext(1, int(cu.ERROR_ASSERT))
	f.ok(other.Do(func() error {
		f.roundTrip(s, pinned, gpu, 3)
		return nil
	}))
	lib.FaultContext(0, int(cu.ERROR_ASSERT))
	if _, _, err := f.IdleWithinBurst(s, false); !errors.Is(err, driver.ErrDeviceLost) {
		t.Errorf("after its own fault: %v, want ErrDeviceLost", err)
	}
}
