package standin

import (
	"cmp"
	"embed"
	"fmt"
	"io/fs"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/gpumem/gpumem/internal/sys/ffi"
)

//go:embed libnccl
var ncclSources embed.FS

// NCCLConfig says what to pose as. The zero value is NCCL 2.28.
type NCCLConfig struct {
	Version int // such as 22105; functions that came later are missing
	// NoWindowOn is a bit for each rank whose windows come back as NULL.
	NoWindowOn int
	// BeforeHopper says that some rank's GPU is older than compute capability 9.0.
	BeforeHopper bool
	// HiddenPeers has the ranks fail to connect, as processes do that each see only their own GPU.
	HiddenPeers bool
	// AllowBlocking accepts blocking communicators, which are otherwise a violation: they cannot be aborted safely.
	AllowBlocking bool
}

// NCCL is one copy of a strict stand-in for NCCL, which runs on the stand-in driver.
//
// It proves nothing about the real one. Its ranks are threads of one process. It does the arithmetic on the CPU, in
// stream order, and checks the ABI, the thread's context, the rules of non-blocking communicators and of
// graphs, and leaks.
type NCCL struct {
	// Path is the library to load in place of libnccl.so.2.
	Path string

	lib ffi.Library
}

// NewNCCL builds a library, or skips the test if it cannot. The test fails at its end if a call has broken a rule, or if
// anything has not been given back.
func NewNCCL(t testing.TB, driver *Driver, cfg NCCLConfig) *NCCL {
	t.Helper()
	const config = "#define VERSION %d\n#define NO_WINDOW_ON %d\n#define BEFORE_HOPPER %t\n#define HIDDEN_PEERS %t\n#define ALLOW_BLOCKING %t\n"
	header := fmt.Appendf(nil, config, cmp.Or(cfg.Version, 22809), cfg.NoWindowOn, cfg.BeforeHopper, cfg.HiddenPeers, cfg.AllowBlocking)
	files := fstest.MapFS{"config.h": {Data: header}}
	entries, _ := fs.ReadDir(ncclSources, "libnccl")
	for _, entry := range entries {
		data, _ := ncclSources.ReadFile("libnccl/" + entry.Name())
		files[entry.Name()] = &fstest.MapFile{Data: data}
	}
	l := &NCCL{Path: Build(t, files)}
	cuda, cudaErr := ffi.Load(driver.Path)
	var err error
	if l.lib, err = ffi.Load(l.Path); cmp.Or(cudaErr, err) != nil {
		t.Fatal(cudaErr, err)
	}
	l.call("standin_attach", cuda.Symbol("cuGetProcAddress_v2"))
	l.call("standin_attach_facts", cuda.Symbol("standin_facts"))
	l.call("standin_attach_bus", cuda.Symbol("standin_bus"))
	l.call("standin_attach_capturing", cuda.Symbol("standin_capturing"))
	l.call("standin_attach_capture", cuda.Symbol("standin_capture_guest"))
	t.Cleanup(func() {
		if problems := l.text("standin_problems", ""); problems != "" {
			t.Errorf("the stand-in NCCL was misused:\n%s", problems)
		}
	})
	return l
}

// Fail makes the nth call from now, of any function that can fail, return an error. An nth of 0 cancels that.
func (l *NCCL) Fail(nth int) { l.call("standin_fail", uintptr(nth)) }

// FailurePending reports whether the call that Fail chose is still to come.
func (l *NCCL) FailurePending() bool { return l.call("standin_failure_pending", 0) != 0 }

// Disconnect gives a rank's communicators the error of a broken connection.
func (l *NCCL) Disconnect(rank int) { l.call("standin_disconnect", uintptr(rank)) }

// Communicators counts those that have not been freed.
func (l *NCCL) Communicators() int { return int(l.call("standin_communicators", 0)) }

// Getenv reads the environment as C code sees it.
func (l *NCCL) Getenv(name string) string { return l.text("standin_getenv", name) }

func (l *NCCL) call(function string, arg uintptr) int32 {
	f := ffi.NewFrame()
	defer f.Release()
	return int32(f.Call(l.lib.Symbol(function), arg))
}

func (l *NCCL) text(function, name string) string {
	f := ffi.NewFrame()
	defer f.Release()
	out := ffi.New[[768]byte](f)
	f.Call(l.lib.Symbol(function), ffi.Addr(f, f.CString(name)), ffi.Addr(f, out), uintptr(len(out)))
	return strings.TrimSpace(ffi.GoString(out[:]))
}
