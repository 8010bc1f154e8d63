package main

import (
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
)

// python runs a script that can import the client of this source tree, or else an installed one.
func (b *bench) python(ctx context.Context, script string, args ...string) *exec.Cmd {
	// With -c, Python would import from the current folder, where "safetensors" may be our Go package.
	setup := "import sys; sys.path = [p for p in sys.path if p]\n"
	cmd := exec.CommandContext(ctx, b.Python, append([]string{"-c", setup + script}, args...)...)
	if _, source, _, ok := runtime.Caller(0); ok && filepath.IsAbs(source) {
		paths := append([]string{filepath.Join(source, "../../python/src")}, filepath.SplitList(os.Getenv("PYTHONPATH"))...)
		cmd.Env = append(os.Environ(), "PYTHONPATH="+strings.Join(paths, ":"))
	}
	return cmd
}
