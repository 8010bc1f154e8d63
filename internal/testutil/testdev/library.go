package testdev

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

// Library is the path of a libgpumem.so, as [SharedLibrary] finds or builds it.
func Library(tb testing.TB) string {
	tb.Helper()
	return SharedLibrary(tb, "cmd/libgpumem")
}

// SharedLibrary is [Program] for a folder that builds as a C library. A host with no Go has it in $GPUMEM_BIN/../lib.
// The test is skipped off Linux, and without a C compiler.
func SharedLibrary(tb testing.TB, folder string) string {
	tb.Helper()
	NeedLinux(tb, "the C libraries")
	name := filepath.Base(folder) + ".so"
	if dir := os.Getenv("GPUMEM_BIN"); dir != "" {
		library := filepath.Join(dir, "..", "lib", name)
		if _, err := os.Stat(library); err != nil {
			tb.Fatalf("the bundle lacks %s; make it with a C compiler and a pattern that matches: %v", folder, err)
		}
		return library
	}
	compiler, err := exec.CommandContext(tb.Context(), "go", "env", "CC").Output()
	if err != nil {
		tb.Fatal(err)
	}
	if _, err := exec.LookPath(strings.Fields(string(compiler))[0]); err != nil {
		tb.Skipf("no C compiler: %v", err)
	}
	library := filepath.Join(tb.TempDir(), name)
	build := exec.CommandContext(tb.Context(), "go", "build", "-buildvcs=false", "-buildmode=c-shared", "-o", library, module+"/"+folder)
	build.Env = append(os.Environ(), "CGO_ENABLED=1")
	if output, err := build.CombinedOutput(); err != nil {
		tb.Fatalf("build %s: %v\n%s", folder, err, output)
	}
	return library
}
