// Package standin gives tests strict stand-ins for the CUDA driver, NCCL and GDRCopy, built with the C compiler.
//
// The driver is not a GPU and proves nothing about one. It poses as drivers and machines that are not at hand, and
// checks symbol versions, struct layouts, the thread's context, the order of calls and leaks. To add a family of
// calls, add a C file to libcuda/: its functions declare themselves with PROVIDE.
package standin

import (
	"cmp"
	"strings"
	"testing"

	"github.com/gpumem/gpumem/internal/sys/ffi"
)

// Config says what to pose as. The zero value is a healthy CUDA 13.0 driver with one device of 16 GiB.
type Config struct {
	Version    int    // such as 12080
	GPUs       int    // negative for none
	InitResult int    // what cuInit returns; 34 makes it the toolkit's stub
	Missing    string // a function that the driver lacks

	NoVirtualMemory, NoPools, NoManagedMemory, NoIPC, NoRDMA bool

	RegisterResult      int  // what cuMemHostRegister returns
	AliasRegistered     bool // registered memory has another address on the device
	LargestRegistration int  // registering more at once is a violation; 0 is no limit
}

// Driver is one copy of the library.
type Driver struct {
	// Path is the library to load in place of libcuda.so.1.
	Path string

	t       testing.TB
	lib     ffi.Library
	faulted bool
}

// New builds a driver, or skips the test if it cannot. The test fails at its end if a call has broken a rule or,
// unless there was a Fault, if anything has not been given back.
func New(t testing.TB, cfg Config) *Driver {
	t.Helper()
	d := &Driver{Path: install(t, libcuda), t: t}
	var err error
	if d.lib, err = ffi.Load(d.Path); err != nil {
		t.Fatal(err)
	}
	for name, value := range map[string]int{
		"version": cmp.Or(cfg.Version, 13000), "gpus": cmp.Or(cfg.GPUs, 1), "init_result": cfg.InitResult,
		"no_vmm": number(cfg.NoVirtualMemory), "no_pools": number(cfg.NoPools), "no_managed": number(cfg.NoManagedMemory),
		"register_result": cfg.RegisterResult, "alias_registered": number(cfg.AliasRegistered),
		"largest_registration": cfg.LargestRegistration, "no_ipc": number(cfg.NoIPC), "no_rdma": number(cfg.NoRDMA),
	} {
		d.set(name, value)
	}
	d.call("standin_hide", cfg.Missing, 0, 0)
	t.Cleanup(func() {
		if broken := d.TakeViolations(); broken != "" {
			t.Errorf("the stand-in driver was misused:\n%s", broken)
		}
		if live := d.Live(); live != "" && !d.faulted {
			t.Errorf("the stand-in driver still holds %s", live)
		}
	})
	return d
}

// Fail makes the nth call from now of a function, such as "cuMemMap", return result and do nothing. An empty name
// counts all functions except those that put a thread's state back. An nth of 0 cancels the failure.
func (d *Driver) Fail(function string, nth, result int) {
	d.call("standin_fail", function, nth, result)
}

// FailurePending reports whether the call that Fail chose is still to come.
func (d *Driver) FailurePending() bool { return d.call("standin_failure_pending", "", 0, 0) != 0 }

// Fault raises a sticky error on every device: queued work stops, and calls that need a context return result.
func (d *Driver) Fault(result int) {
	d.faulted = true
	d.set("fault", result)
}

// FaultContext makes calls return result while one device's context is current, whichever device they are about.
func (d *Driver) FaultContext(gpu, result int) {
	d.faulted = true
	d.call("standin_fault_context", "", gpu, result)
}

// Calls counts the calls of a function, or of all functions if the name is empty.
func (d *Driver) Calls(function string) int { return d.call("standin_calls", function, 0, 0) }

// CurrentGPU is the device whose context is current on this thread, or -1.
func (d *Driver) CurrentGPU() int { return d.call("standin_current_gpu", "", 0, 0) }

// Live lists what callers hold, such as "host:1 stream:2 context0:1".
func (d *Driver) Live() string { return d.text("standin_live") }

// TakeViolations returns the rules that calls have broken, one a line, and forgives them.
func (d *Driver) TakeViolations() string { return d.text("standin_take_violations") }

func (d *Driver) set(name string, value int) {
	if d.call("standin_set", name, value, 0) == 0 {
		d.t.Fatalf("the stand-in has no setting %q", name)
	}
}

// call passes every argument that any control function takes; C ignores the surplus.
func (d *Driver) call(function, name string, a, b int) int {
	frame := ffi.NewFrame()
	defer frame.Release()
	return int(frame.Call(d.lib.Symbol(function), ffi.Addr(frame, frame.CString(name)), uintptr(a), uintptr(b)))
}

func (d *Driver) text(function string) string {
	frame := ffi.NewFrame()
	defer frame.Release()
	buffer := ffi.New[[512]byte](frame)
	frame.Call(d.lib.Symbol(function), ffi.Addr(frame, buffer), uintptr(len(buffer)))
	return strings.TrimSpace(ffi.GoString(buffer[:]))
}

func number(b bool) int {
	if b {
		return 1
	}
	return 0
}
