package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"runtime"
	"strconv"
	"strings"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/format/bytesize"
)

// loadMemoryVariable makes this program load the file that it names, print how far its memory grew, and exit. A fresh
// process has no staging memory or heap left from other measurements.
const loadMemoryVariable = "GPUMEM_BENCH_LOAD_MEMORY"

func init() {
	path := os.Getenv(loadMemoryVariable)
	if path == "" {
		return
	}
	growth, err := growthDuringLoad(path)
	if err != nil {
		fmt.Println(err)
		os.Exit(1)
	}
	fmt.Println(growth)
	os.Exit(0)
}

func (b *bench) addLoadMemory(file llamaFile) {
	if runtime.GOOS != "linux" {
		return // the figure comes from /proc
	}
	const name = "Host memory during that load: peak resident growth of a fresh process"
	growth, err := b.growthInFreshProcess(file.path)
	switch {
	case err != nil:
		b.add(atMost(name, 256, failed(us, err)))
	case b.onGPU():
		b.add(atMost(name, 256, mebibytes(us, growth)))
	default:
		b.add(newRow(name+", less the tensors, which this device keeps there", mebibytes(us, growth-file.size), nil))
	}
}

func (b *bench) growthInFreshProcess(path string) (int, error) {
	self, err := os.Executable()
	if err != nil {
		return 0, err
	}
	ctx, cancel := context.WithTimeout(context.Background(), peerTimeout)
	defer cancel()
	cmd := exec.CommandContext(ctx, self)
	cmd.Env = append(os.Environ(), loadMemoryVariable+"="+path, "GPUMEM_DEVICE="+b.dev.Info().Name)
	out, err := cmd.Output()
	if err != nil {
		return 0, fmt.Errorf("%w\n%.1000s", err, out)
	}
	return strconv.Atoi(strings.TrimSpace(string(out)))
}

// growthDuringLoad is the most memory that the process has had, less what it had once the device was open.
func growthDuringLoad(path string) (int, error) {
	dev, err := gpumem.Open("")
	if err != nil {
		return 0, err
	}
	defer dev.Close()
	s, err := dev.NewStream()
	if err != nil {
		return 0, err
	}
	before, err := statusBytes("VmRSS")
	if err != nil {
		return 0, err
	}
	tensors, err := modelLoader{ctx: context.Background(), stream: s, path: path}.load(dev.Allocator(gpumem.GPU))
	if err != nil {
		return 0, err
	}
	peak, err := statusBytes("VmHWM")
	return peak - before, errors.Join(err, tensors.Free())
}

func statusBytes(field string) (int, error) {
	status, err := os.ReadFile("/proc/self/status")
	found := regexp.MustCompile(field + `:\s*(\d+) kB`).FindSubmatch(status)
	if found == nil {
		return 0, errors.Join(fmt.Errorf("/proc/self/status has no %s", field), err)
	}
	kibibytes, err := strconv.Atoi(string(found[1]))
	return kibibytes * bytesize.KiB, err
}
