package standin

import (
	"cmp"
	"context"
	"embed"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
)

//go:embed libcuda
var sources embed.FS

var libcuda = sync.OnceValues(func() ([]byte, error) {
	files, err := fs.Sub(sources, "libcuda")
	if err != nil {
		return nil, err
	}
	return compile(files)
})

// Build compiles the C files at the top of a file system into a shared library and returns its path. It skips the
// test where that cannot be done.
func Build(t testing.TB, files fs.FS) string {
	t.Helper()
	return install(t, func() ([]byte, error) { return compile(files) })
}

// install gives each caller a file of its own, which the loader takes for a separate library with separate state.
func install(t testing.TB, build func() ([]byte, error)) string {
	t.Helper()
	if runtime.GOOS != "linux" {
		t.Skip("loading C libraries needs Linux")
	}
	if _, err := exec.LookPath(compiler()); err != nil {
		t.Skipf("no C compiler: %v", err)
	}
	library, err := build()
	if err != nil {
		t.Fatal(err)
	}
	// The loader also knows libraries by name, so the name must not come round again.
	path := filepath.Join(t.TempDir(), fmt.Sprintf("libstandin%d.so", installed.Add(1)))
	if err := os.WriteFile(path, library, 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

var installed atomic.Int64

func compiler() string { return cmp.Or(os.Getenv("CC"), "cc") }

func compile(files fs.FS) ([]byte, error) {
	dir, err := os.MkdirTemp("", "standin")
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(dir)
	if err := os.CopyFS(dir, files); err != nil {
		return nil, err
	}
	names, err := fs.Glob(files, "*.c")
	if err != nil {
		return nil, err
	}
	flags := []string{"-std=gnu11", "-shared", "-fPIC", "-pthread", "-fvisibility=hidden", "-Wl,-z,defs", "-o", "library.so"}
	cmd := exec.CommandContext(context.Background(), compiler(), append(flags, names...)...)
	cmd.Dir = dir
	if output, err := cmd.CombinedOutput(); err != nil {
		return nil, fmt.Errorf("compile a stand-in library: %w\n%s", err, output)
	}
	return os.ReadFile(filepath.Join(dir, "library.so"))
}
