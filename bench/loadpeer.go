package main

import (
	"context"
	_ "embed"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"time"
)

const loadFileName = "safetensors.torch.load_file"

//go:embed peer/load_file.py
var loadFileScript string

// startLoadFile starts Python, which imports PyTorch while the caller writes a file. measure times the loading of that
// file, and returns once the process has ended. stop ends it if measure is never called.
func (b *bench) startLoadFile() (measure func(path string) figure, stop func()) {
	unavailable := func(err error) (func(string) figure, func()) {
		return func(string) figure { return failed(loadFileName, err) }, func() {}
	}
	if !b.Peers || !b.onGPU() {
		return unavailable(errNoPeers)
	}
	ctx, cancel := context.WithCancel(context.Background())
	// With -c, Python would import from the current folder, where "safetensors" may be our Go package.
	cmd := exec.CommandContext(ctx, b.Python, "-c", "import sys; sys.path = [p for p in sys.path if p]\n"+loadFileScript,
		b.dev.Info().Name, strconv.Itoa(b.Runs))
	cmd.Env = slices.DeleteFunc(os.Environ(), func(v string) bool { return strings.HasPrefix(v, "PYTORCH_") })
	var stdout, stderr strings.Builder
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	stdin, err := cmd.StdinPipe()
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		cancel()
		return unavailable(err)
	}
	measure = func(path string) figure {
		defer time.AfterFunc(peerTimeout, cancel).Stop()
		_, _ = io.WriteString(stdin, path) // if Python has ended, Wait says why
		stdin.Close()
		if err := cmd.Wait(); err != nil {
			return failed(loadFileName, fmt.Errorf("%w\n%.1000s", err, stderr.String()))
		}
		var a answer
		if err := json.Unmarshal([]byte(stdout.String()), &a); err != nil || len(a.Nanoseconds) != b.Runs {
			return failed(loadFileName, fmt.Errorf("it printed %.200q instead of its times", stdout.String()))
		}
		return milliseconds(loadFileName, a.Nanoseconds)
	}
	return measure, func() {
		cancel()
		_ = cmd.Wait() // fails after measure, or for being killed
	}
}
