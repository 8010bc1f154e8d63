//go:build linux

package userbuf_test

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/internal/testutil/testranks"
	"github.com/gpumem/gpumem/nccl"
	"github.com/gpumem/gpumem/userbuf"
)

var onGPU = strings.HasPrefix(os.Getenv("GPUMEM_DEVICE"), "cuda")

// rig is one rank's things.
type rig struct {
	*testranks.Rank
	t     *testing.T
	dev   *gpumem.Device
	s     *gpumem.Stream
	comm  *nccl.Comm // nil for the multicast back end
	me, n int
}

func newRig(t *testing.T, r *testranks.Rank, dev *gpumem.Device) *rig {
	return &rig{Rank: r, t: t, dev: dev, s: testdev.NewStream(t, dev), me: r.Rank(), n: r.Size()}
}

// onHost runs goroutine ranks on the host device, for what does not depend on the device.
func onHost(t *testing.T, size int, fn func(*rig)) {
	testranks.Run(t, testranks.Config{Size: size}, func(t *testing.T, r *testranks.Rank) {
		fn(newRig(t, r, open(t, "host", testdev.Options{})))
	})
}

func open(t *testing.T, name string, opts testdev.Options) *gpumem.Device {
	dev, err := testdev.OpenCore(name, opts)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := dev.Close(); err != nil {
			t.Error(err)
		}
	})
	return (*gpumem.Device)(dev)
}

func (g *rig) must(err error) {
	g.t.Helper()
	if err != nil {
		g.t.Fatal(err)
	}
}

func (g *rig) refused(err, kind error, text string) {
	g.t.Helper()
	if err == nil || kind != nil && !errors.Is(err, kind) || !strings.Contains(err.Error(), text) {
		g.t.Errorf("got %v, want %v with %q", err, kind, text)
	}
}

func errOf[T any](_ T, err error) error { return err }

func (g *rig) pool(cfg userbuf.Config) *userbuf.Pool {
	g.t.Helper()
	cfg.Comm = g.comm
	p, err := userbuf.New(g.Ctx, g.Group, g.dev, cfg)
	g.must(err)
	return p
}

// acquire takes float32s, and checks which slot they are in.
func (g *rig) acquire(p *userbuf.Pool, s *gpumem.Stream, count, wantSlot int) gpumem.Tensor {
	g.t.Helper()
	x, err := p.AcquireTensor(g.Ctx, s, dtype.Float32, count)
	g.must(err)
	if slot, found := p.Find(g.addr(x)); !found || slot.Index != wantSlot || slot.Ptr != g.addr(x) {
		g.t.Fatalf("got %+v, %v; want slot %d", slot, found, wantSlot)
	}
	return x
}

// addr notes no use.
func (g *rig) addr(x gpumem.Tensor) uintptr {
	g.t.Helper()
	addr, err := core.Handle(x.Buffer()).Buffer().Addr()
	g.must(err)
	return addr
}

func (g *rig) encode(x gpumem.Tensor, value func(i int) int) []byte {
	values := make([]float32, x.Len())
	for i := range values {
		values[i] = float32(value(i))
	}
	data := make([]byte, x.Buffer().Len())
	g.must(dtype.Encode(data, x.DType(), values))
	return data
}

func (g *rig) expect(s *gpumem.Stream, x gpumem.Tensor, value func(i int) int) {
	g.t.Helper()
	got := make([]byte, x.Buffer().Len())
	g.must(gpumem.Download(g.Ctx, s, got, x))
	for i, want := range g.encode(x, value) {
		if got[i] != want {
			g.t.Errorf("%v: byte %d is %#x, want %#x", x, i, got[i], want)
			return
		}
	}
}

func all(value int) func(int) int { return func(int) int { return value } }

// sum reduces values that are exact in every type.
func (g *rig) sum(p *userbuf.Pool, x gpumem.Tensor, seed int) {
	g.t.Helper()
	g.must(gpumem.Upload(g.Ctx, g.s, x, g.encode(x, func(i int) int { return (i + seed) % 23 * (g.me + 1) })))
	g.must(p.AllReduce(g.Ctx, g.s, x))
	g.expect(g.s, x, g.summed(seed))
}

func (g *rig) summed(seed int) func(int) int {
	return func(i int) int { return (i + seed) % 23 * g.n * (g.n + 1) / 2 }
}

func eachSize(t *testing.T, fn func(t *testing.T, size int)) {
	for size := 1; size <= 4; size++ {
		t.Run(fmt.Sprint(size), func(t *testing.T) { fn(t, size) })
	}
}
