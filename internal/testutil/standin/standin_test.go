package standin

import (
	"runtime"
	"strings"
	"testing"

	"github.com/gpumem/gpumem/internal/driver/cuda/cu"
	"github.com/gpumem/gpumem/internal/sys/ffi"
)

// The stand-in is only worth having while it notices mistakes.
func TestMistakesAreNoticed(t *testing.T) {
	d := New(t, Config{})
	api, err := cu.Load(d.Path)
	if err != nil {
		t.Fatal(err)
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	c := api.Caller()
	defer c.Release()
	want := func(got, part string) {
		t.Helper()
		if !strings.Contains(got, part) {
			t.Errorf("got %q, want it to mention %q", got, part)
		}
	}
	context, addr := ffi.New[uintptr](c.Frame), ffi.New[uintptr](c.Frame)

	c.Frame.Call(d.lib.Symbol("cuGetProcAddress_v2"), ffi.Addr(c.Frame, c.Frame.CString("cuMemAdvise")), ffi.Addr(c.Frame, addr), 13000, 1, 0)
	want(d.TakeViolations(), "cuMemAdvise requires the version")
	c.MemAlloc(addr, 64)
	want(d.TakeViolations(), "current context")

	c.DevicePrimaryCtxRetain(context, 0)
	c.CtxSetCurrent(*context)
	c.MemAlloc(addr, 64)
	want(d.Live(), "gpu:1 context0:1")
	c.MemsetD8Async(*addr, 0, 65, 0)
	want(d.TakeViolations(), "reachable")
	c.MemFree(*addr)
	c.MemFree(*addr)
	want(d.TakeViolations(), "OWNED")
	c.CtxSetCurrent(0)
	c.DevicePrimaryCtxRelease(0)
}
