//go:build !linux

// Package portable tests what gpumem does on macOS and Windows. scripts/test-portable runs it on Linux.
package portable

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/cabi"
	"github.com/gpumem/gpumem/dlpack"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/group"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/multicast"
	"github.com/gpumem/gpumem/nccl"
	"github.com/gpumem/gpumem/share"
	"github.com/gpumem/gpumem/userbuf"
)

func errorOf[T any](_ T, err error) error { return err }

func TestDefaultDeviceIsHostWithChunks(t *testing.T) {
	t.Setenv("GPUMEM_DEVICE", "")
	dev := testdev.Open(t)
	s := testdev.NewStream(t, dev)
	x, err := s.NewTensor(dtype.Int32, 3)
	if err != nil {
		t.Fatal(err)
	}
	defer x.Free()
	want, got := []int32{1, -2, 3}, make([]int32, 3)
	if err := errors.Join(gpumem.Upload(t.Context(), s, x, want), gpumem.Download(t.Context(), s, got, x)); err != nil || !slices.Equal(got, want) {
		t.Errorf("got %v (%v), want %v", got, err, want)
	}
	if name, path := dev.Info().Name, dev.Allocator(gpumem.GPU).Stats().Path; name != "host" || !strings.Contains(path, "chunks") {
		t.Errorf("the device is %s, with a pool of %s", name, path)
	}
}

func TestLinuxFeaturesSayThatTheyNeedLinux(t *testing.T) {
	ctx, dev, socket := t.Context(), testdev.Open(t), filepath.Join(t.TempDir(), "s")
	s := testdev.NewStream(t, dev)
	pool, err := dev.NewAllocator(gpumem.AllocatorConfig{})
	if err != nil {
		t.Fatal(err)
	}
	x, err := s.NewTensor(dtype.Float32, 4)
	if err != nil {
		t.Fatal(err)
	}
	defer x.Free()
	onTwoRanks := func(fn func(context.Context, *group.Group) error) error { return group.Run(ctx, 2, fn) }

	for feature, err := range map[string]error{
		"a GPU":           errorOf(gpumem.Open("cuda:0")),
		"virtual memory":  dev.Require(gpumem.FeatureVirtualMemory),
		"growth in place": errorOf(pool.Alloc(s, 1, gpumem.WithMaxSize(1<<20))),
		"sleep":           pool.Sleep(ctx),
		"shareable pools": errorOf(dev.NewAllocator(gpumem.AllocatorConfig{Shareable: true})),
		"share.Listen":    errorOf(share.Listen(dev, socket)),
		"share.Attach":    errorOf(share.Attach(ctx, dev, socket)),
		"FindDevice":      errorOf(share.FindDevice(ctx, socket)),
		"cabi":            errorOf(must.Get(cabi.New(dev.Allocator(gpumem.GPU))).Functions()),
		"dlpack":          errorOf(dlpack.Export(ctx, s, x)),
		"multicast": onTwoRanks(func(ctx context.Context, g *group.Group) error {
			return errorOf(multicast.Alloc(ctx, g, dev, 1024))
		}),
		"userbuf": onTwoRanks(func(ctx context.Context, g *group.Group) error {
			return errorOf(userbuf.New(ctx, g, dev, userbuf.Config{BufferSize: 1024, MinSlots: 1}))
		}),
	} {
		if !errors.Is(err, errors.ErrUnsupported) || !strings.Contains(err.Error(), "Linux") {
			t.Errorf("%s gave %v", feature, err)
		}
	}
	err = onTwoRanks(func(ctx context.Context, g *group.Group) error { return errorOf(nccl.New(ctx, g, dev)) })
	if !errors.Is(err, errors.ErrUnsupported) || !strings.Contains(err.Error(), "needs a GPU") {
		t.Errorf("nccl gave %v", err)
	}
	if _, err := os.Lstat(socket); err == nil {
		t.Error("a socket was left behind")
	}
}

func TestCommand(t *testing.T) {
	program, socket := testdev.Program(t, "cmd/gpumem"), filepath.Join(t.TempDir(), "s")
	got := testdev.Run(t, program, "check", "--json")
	var report struct {
		Checks []struct{ Name, Status, Detail string }
	}
	if err := json.Unmarshal([]byte(got.Stdout), &report); err != nil || got.ExitCode != 0 {
		t.Fatalf("%v: %+v", err, got)
	}
	var rows string
	for _, r := range report.Checks {
		if rows += fmt.Sprintf("%s %s, ", r.Name, r.Status); r.Detail == "" {
			t.Errorf("got %q", r)
		}
	}
	const want = "pool ok, copy ok, share unsupported, hostmap ok, multicast unsupported, userbuf unsupported, nccl unsupported, " +
		"replay unsupported, norm unsupported, streams ok, graph ok, rows ok, engine ok, load ok, direct-io unsupported, http ok, " +
		"models unsupported, budget unsupported, "
	if rows != want {
		t.Errorf("check gave %s", rows)
	}

	for _, args := range [][]string{{"serve", "--socket", socket, "../../../safetensors/testdata/sharded"}, {"attach", socket}} {
		if got := testdev.Run(t, program, args...); got.ExitCode != 1 || !strings.Contains(got.Stderr, "Linux") {
			t.Errorf("%q: %+v", args, got)
		}
	}
}
