package nccl_test

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/group"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/standin"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/internal/testutil/testranks"
	"github.com/gpumem/gpumem/nccl"
)

func TestTheHostDeviceIsUnsupported(t *testing.T) {
	dev, err := gpumem.Open("host")
	must.Pass(t, err)
	defer dev.Close()
	testranks.Run(t, testranks.Config{Size: 2}, func(t *testing.T, r *testranks.Rank) {
		_, err := nccl.New(r.Ctx, r.Group, dev)
		must.Fail(t, err, errors.ErrUnsupported, "NCCL needs a GPU")
		must.Pass(t, r.Barrier(r.Ctx))
	})
}

func TestLibrariesThatWillNotDo(t *testing.T) {
	m := newMachine(t, standin.NCCLConfig{})
	dev, text := m.open(t, 0), filepath.Join(t.TempDir(), "text.so")
	must.Pass(t, os.WriteFile(text, []byte("no library"), 0o600))
	only := func(version string) string {
		source := `__attribute__((visibility("default"))) int ncclGetVersion(int *v) { *v = ` + version + `; return 0; }`
		return standin.Build(t, fstest.MapFS{"version.c": {Data: []byte(source)}})
	}
	for path, want := range map[string]string{
		text + ".gone": "was not found", text: "text.so", m.cuda.Path: "is not NCCL", only("2708"): "NCCL 2.7.8, which is too old", only("22800"): "lacks nccl",
	} {
		t.Setenv("GPUMEM_NCCL", path)
		must.Fail(t, load(dev), errors.ErrUnsupported, want)
	}
	must.Fail(t, load(dev, nccl.WithLibrary(text+".gone")), nil, "site-packages/nvidia/nccl/lib")
	must.Pass(t, load(dev, nccl.WithLibrary(m.Path)))
	must.Fail(t, load(nil), nil, "the device is nil")

	testranks.Run(t, testranks.Config{Size: 2}, func(t *testing.T, r *testranks.Rank) {
		g := newCommRank(t, r, m.open(t, r.Rank()), []string{m.Path, text + ".gone"}[r.Rank()])
		must.Fail(t, g.connect(), errors.ErrUnsupported, "rank 1")
		g = newCommRank(t, r, dev, m.Path)
		must.Fail(t, g.connect(), errors.ErrUnsupported, "goroutines on one GPU")
		must.Fail(t, g.connect([]nccl.Option{nil, nccl.WithChecks()}[r.Rank()]), group.ErrMismatch, "WithChecks")
	})
}

func TestBadArguments(t *testing.T) {
	m := newMachine(t, standin.NCCLConfig{})
	m.run(t, 2, func(g *commRank) {
		x, freed, narrow := g.tensor(dtype.Float32, 8, zero), g.tensor(dtype.Float32, 8, zero), g.tensor(dtype.Int16, 8, zero)
		g.OK(freed.Free())
		host, err := g.Dev.Allocator(gpumem.Host).NewTensor(nil, dtype.Float32, 8)
		g.OK(err)
		defer host.Free()
		for want, op := range map[string]nccl.Op{
			"zero value":                     {},
			"has been freed":                 nccl.AllReduce(x, freed, nccl.Sum),
			"host memory":                    nccl.Broadcast(host, 0),
			"is float32, but the source is":  nccl.AllReduce(x, narrow, nccl.Sum),
			"cannot reduce int16":            nccl.AllReduce(narrow, narrow, nccl.Max),
			"Reduction(9) is not":            nccl.AllReduce(x, x, 9),
			"with 2 ranks 16 go with 8":      nccl.AllGather(x, x),
			"with 2 ranks 6 go with 3":       nccl.ReduceScatter(g.slice(x, 0, 3), x, nccl.Sum),
			"overlap, but not exactly":       nccl.AllGather(x, g.slice(x, 4-4*g.Me, 4)),
			"do not fill whole bytes":        nccl.AllGather(g.tensor(dtype.Int4, 6, zero), g.tensor(dtype.Int4, 3, zero)),
			"no rank 2":                      nccl.Send(x, 2),
			"no rank -1":                     nccl.Broadcast(x, -1),
			"sends to itself need receives ": nccl.Send(x, g.Me),
		} {
			g.Fails(g.queue(op), nil, want)
		}
		g.Fails(g.queue(nccl.Broadcast(x, 0), nccl.Recv(freed, 0)), gpumem.ErrFreed, "op 1, a receive")
		g.Fails(g.comm.Queue(g.Ctx, nil), nil, "the stream is nil")
		g.Fails(g.comm.Queue(g.Ctx, testdev.NewStream(g.TB, m.open(g.TB, 3))), nil, "another device")
		g.Fails((*nccl.Comm)(nil).Queue(g.Ctx, g.S), nil, "the communicator is nil")
		_, err = g.windows().Alloc(g.S, 1<<40)
		g.Fails(err, gpumem.ErrOutOfMemory, "")
		g.checkBroadcast()
	})
}

func TestChecksCatchRanksThatDiffer(t *testing.T) {
	newMachine(t, standin.NCCLConfig{}).run(t, 2, func(g *commRank) {
		x := g.tensor(dtype.Float32, 8+g.Me, zero)
		g.Fails(g.queue(nccl.AllReduce(x, x, nccl.Sum)), group.ErrMismatch, "rank 1 has all-reduce of 9 float32 (sum)")
		g.Fails(g.queue(nccl.Broadcast(g.slice(x, 0, 8), 2*g.Me)), nil, "failed on rank 1: there is no rank 2")
		g.checkValues()
	}, nccl.WithChecks())
}

func TestWindows(t *testing.T) {
	newMachine(t, standin.NCCLConfig{NoWindowOn: 1 << 2}).run(t, 3, func(g *commRank) {
		x := g.windowTensor(4096)
		for _, c := range []struct {
			bad  gpumem.Tensor
			want string
		}{
			{g.tensor(dtype.Float32, 4096, zero), "rank 1: a window needs a buffer from"},
			{g.slice(x, 64, 1), "rank 1: the buffer starts 256 bytes into"},
			{g.slice(x, 0, 1), "rank 1 has a window of 4 bytes"},
			{g.slice(x, 0, 0), "not empty"},
			{gpumem.Tensor{}, "zero value"},
		} {
			_, err := g.comm.RegisterWindow(g.Ctx, []gpumem.Tensor{x, c.bad, x}[g.Me].Buffer())
			g.Fails(err, nil, c.want)
		}
		r, err := g.comm.RegisterWindow(g.Ctx, x.Buffer())
		if g.OK(err); r.Window() != 0 || !strings.Contains(r.Reason(), "NCCL gave rank 2 no window") {
			g.Errorf("got %q", r.Reason())
		}
		_, err = g.comm.Register(g.Ctx, g.slice(x, 4095, 1).Buffer())
		g.Fails(err, nil, "registered already")
	})
}

// load makes New's checks of the device and the library, without a group.
func load(dev *gpumem.Device, opts ...nccl.Option) error {
	_, err := nccl.NewResource(dev, opts...)
	return err
}
