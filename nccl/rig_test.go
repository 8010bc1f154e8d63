package nccl_test

import (
	"fmt"
	"slices"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/standin"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/internal/testutil/testkit"
	"github.com/gpumem/gpumem/internal/testutil/testranks"
	"github.com/gpumem/gpumem/nccl"
)

// machine is the stand-ins for CUDA, with a GPU for each rank, and for NCCL.
type machine struct {
	*standin.NCCL
	cuda *standin.Driver
}

func newMachine(t *testing.T, cfg standin.NCCLConfig) machine {
	cuda := standin.New(t, standin.Config{GPUs: 4})
	return machine{standin.NewNCCL(t, cuda, cfg), cuda}
}

func (m machine) open(t testing.TB, gpu int) *gpumem.Device {
	t.Helper()
	return testdev.OpenNamed(t, fmt.Sprint("cuda:", gpu), testdev.Options{Library: m.cuda.Path})
}

func (m machine) run(t *testing.T, size int, fn func(*commRank), opts ...nccl.Option) {
	t.Helper()
	testranks.Run(t, testranks.Config{Size: size}, func(t *testing.T, r *testranks.Rank) {
		g := newCommRank(t, r, m.open(t, r.Rank()), m.Path)
		must.Pass(t, g.connect(opts...))
		fn(g)
	})
}

// commRank adds a communicator to one rank's rig.
type commRank struct {
	testranks.Member
	comm    *nccl.Comm
	library string
}

func newCommRank(t *testing.T, r *testranks.Rank, dev *gpumem.Device, library string) *commRank {
	return &commRank{Member: r.On(t, dev), library: library}
}

// connect leaves the closing to the device.
func (g *commRank) connect(opts ...nccl.Option) (err error) {
	g.comm, err = nccl.New(g.Ctx, g.Group, g.Dev, slices.Concat(opts, []nccl.Option{nccl.WithLibrary(g.library)})...)
	return err
}

func (g *commRank) queue(ops ...nccl.Op) error { return g.comm.Queue(g.Ctx, g.S, ops...) }

func (g *commRank) tensor(t dtype.Type, count int, value func(i int) float32) gpumem.Tensor {
	g.Helper()
	x := g.Tensor(gpumem.GPU, t, count)
	g.set(x, value)
	return x
}

func zero(int) float32 { return 0 }

func (g *commRank) encode(x gpumem.Tensor, value func(i int) float32) []byte {
	g.Helper()
	values := make([]float32, x.Len())
	for i := range values {
		values[i] = value(i)
	}
	data := make([]byte, x.Buffer().Len())
	g.OK(dtype.Encode(data, x.DType(), values))
	return data
}

func (g *commRank) set(x gpumem.Tensor, value func(i int) float32) {
	g.Helper()
	g.OK(gpumem.Upload(g.Ctx, g.S, x, g.encode(x, value)))
}

// expect does not stop the test, so that one run on a GPU reports every wrong result.
func (g *commRank) expect(what string, x gpumem.Tensor, value func(i int) float32) {
	g.Helper()
	if err := testkit.Compare(g.Read(x.Buffer()), g.encode(x, value)); err != nil {
		g.Errorf("%s of %v: %v", what, x, err)
	}
}

func (g *commRank) slice(x gpumem.Tensor, start, count int) gpumem.Tensor {
	g.Helper()
	view, err := x.Slice(start, count)
	g.OK(err)
	return view
}

// windows is an allocator of NCCL's memory.
func (g *commRank) windows() *gpumem.Allocator {
	g.Helper()
	resource, err := nccl.NewResource(g.Dev, nccl.WithLibrary(g.library))
	g.OK(err)
	return g.NewAllocator(gpumem.AllocatorConfig{Name: "windows", Strategy: gpumem.Direct, Resource: resource})
}

func (g *commRank) windowTensor(count int) gpumem.Tensor {
	g.Helper()
	x, err := g.windows().NewTensor(g.S, dtype.Float32, count)
	g.Own(x.Buffer(), err)
	return x
}
