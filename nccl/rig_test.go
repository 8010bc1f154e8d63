package nccl_test

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/ncclstandin"
	"github.com/gpumem/gpumem/internal/testutil/standin"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/internal/testutil/testranks"
	"github.com/gpumem/gpumem/nccl"
)

func wantError(t *testing.T, err, kind error, text string) {
	t.Helper()
	if err == nil || kind != nil && !errors.Is(err, kind) || !strings.Contains(err.Error(), text) {
		t.Errorf("got %v, want %v with %q", err, kind, text)
	}
}

// machine is the stand-ins for CUDA, with a GPU for each rank, and for NCCL.
type machine struct {
	*ncclstandin.Library
	cuda *standin.Driver
}

func newMachine(t *testing.T, cfg ncclstandin.Config) machine {
	cuda := standin.New(t, standin.Config{GPUs: 4})
	return machine{ncclstandin.New(t, cuda, cfg), cuda}
}

func (m machine) open(t *testing.T, gpu int) *gpumem.Device {
	t.Helper()
	dev, err := testdev.OpenCore(fmt.Sprint("cuda:", gpu), testdev.Options{Library: m.cuda.Path})
	must.Pass(t, err)
	t.Cleanup(func() { must.Pass(t, dev.Close()) })
	return (*gpumem.Device)(dev)
}

func (m machine) run(t *testing.T, size int, fn func(*rig), opts ...nccl.Option) {
	t.Helper()
	testranks.Run(t, testranks.Config{Size: size}, func(t *testing.T, r *testranks.Rank) {
		g := newRig(t, r, m.open(t, r.Rank()), m.Path)
		must.Pass(t, g.connect(opts...))
		fn(g)
	})
}

// rig is one rank's things.
type rig struct {
	*testranks.Rank
	t       *testing.T
	dev     *gpumem.Device
	s       *gpumem.Stream
	comm    *nccl.Comm
	library string
	me, n   int
}

func newRig(t *testing.T, r *testranks.Rank, dev *gpumem.Device, library string) *rig {
	return &rig{Rank: r, t: t, dev: dev, s: testdev.NewStream(t, dev), library: library, me: r.Rank(), n: r.Size()}
}

// connect leaves the closing to the device.
func (g *rig) connect(opts ...nccl.Option) (err error) {
	g.comm, err = nccl.New(g.Ctx, g.Group, g.dev, slices.Concat(opts, []nccl.Option{nccl.WithLibrary(g.library)})...)
	return err
}

func (g *rig) queue(ops ...nccl.Op) error { return g.comm.Queue(g.Ctx, g.s, ops...) }

func (g *rig) tensor(t dtype.Type, count int, value func(i int) float32) gpumem.Tensor {
	g.t.Helper()
	x, err := g.s.NewTensor(t, count)
	must.Pass(g.t, err)
	g.t.Cleanup(func() { _ = x.Free() })
	g.set(x, value)
	return x
}

func zero(int) float32 { return 0 }

func (g *rig) encode(x gpumem.Tensor, value func(i int) float32) []byte {
	g.t.Helper()
	values := make([]float32, x.Len())
	for i := range values {
		values[i] = value(i)
	}
	data := make([]byte, x.Buffer().Len())
	must.Pass(g.t, dtype.Encode(data, x.DType(), values))
	return data
}

func (g *rig) set(x gpumem.Tensor, value func(i int) float32) {
	g.t.Helper()
	must.Pass(g.t, gpumem.Upload(g.Ctx, g.s, x, g.encode(x, value)))
}

// expect does not stop the test, so that one run on a GPU reports every wrong result.
func (g *rig) expect(what string, x gpumem.Tensor, value func(i int) float32) {
	g.t.Helper()
	got := make([]byte, x.Buffer().Len())
	must.Pass(g.t, gpumem.Download(g.Ctx, g.s, got, x))
	for i, want := range g.encode(x, value) {
		if got[i] != want {
			g.t.Errorf("%s of %v: byte %d is %#x, want %#x", what, x, i, got[i], want)
			return
		}
	}
}

func (g *rig) slice(x gpumem.Tensor, start, count int) gpumem.Tensor {
	g.t.Helper()
	view, err := x.Slice(start, count)
	must.Pass(g.t, err)
	return view
}

// windows is an allocator of NCCL's memory.
func (g *rig) windows() *gpumem.Allocator {
	g.t.Helper()
	resource, err := nccl.NewResource(g.dev, nccl.WithLibrary(g.library))
	must.Pass(g.t, err)
	a, err := g.dev.NewAllocator(gpumem.AllocatorConfig{Name: "windows", Strategy: gpumem.Direct, Resource: resource})
	must.Pass(g.t, err)
	return a
}

func (g *rig) windowTensor(count int) gpumem.Tensor {
	g.t.Helper()
	x, err := g.windows().NewTensor(g.s, dtype.Float32, count)
	must.Pass(g.t, err)
	g.t.Cleanup(func() { _ = x.Free() })
	return x
}
