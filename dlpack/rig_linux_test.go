package dlpack

import (
	"os"
	"testing"
	"unsafe"

	"github.com/ebitengine/purego"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/mem/hostmem"
	"github.com/gpumem/gpumem/internal/sys/ffi"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/standin"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
)

// exchange adds tensors to export, and a C library that stands for the other side.
type exchange struct{ testdev.Rig }

func newExchange(t *testing.T) exchange { return exchange{testdev.NewRig(t)} }

// tensor is freed at the end of the test, unless it has been already.
func (r exchange) tensor(kind gpumem.Kind, values ...int32) gpumem.Tensor {
	t := r.Tensor(kind, dtype.Int32, len(values))
	r.OK(gpumem.Upload(r.Ctx, r.S, t, values))
	r.OK(r.S.Sync(r.Ctx))
	return t
}

func (r exchange) read(s *gpumem.Stream, t gpumem.Tensor) []int32 {
	values := make([]int32, t.Len())
	r.OK(gpumem.Download(r.Ctx, s, values, t))
	return values
}

// peer is testdata/peer, loaded afresh.
type peer struct{ ffi.Library }

func (r exchange) peer() peer {
	return peer{must.Get(ffi.Load(standin.Build(r, os.DirFS("testdata/peer"))))}
}

func (p peer) call(name string, args ...uintptr) int {
	result, _, _ := purego.SyscallN(p.Symbol(name), args...)
	return int(result)
}

func (p peer) deletions() int { return p.call("deletions_so_far") }

// foreign is a producer's tensor: int32 (2, 3) on the CPU, at the start of data, which counts from 0.
type foreign struct {
	cVersioned
	shape, strides [core.MaxRank + 1]int64
	data           [128]int32
}

func (r exchange) foreign(p peer) *foreign {
	const size = int(unsafe.Sizeof(foreign{}))
	addr := must.Get(hostmem.Alloc(size))
	r.Cleanup(func() { r.OK(hostmem.Free(addr, size)) })
	f := at[foreign](addr)
	f.major, f.deleter = majorVersion, p.Symbol("count_deletion")
	f.tensor = cTensor{
		data: addressOf(&f.data), device: cDevice{kind: int32(CPU)}, dtype: cType{bits: 32, lanes: 1},
		shape: addressOf(&f.shape), strides: addressOf(&f.strides),
	}
	f.arrange([]int64{2, 3}, 3, 1)
	for i := range f.data {
		f.data[i] = int32(i)
	}
	return f
}

func (f *foreign) arrange(shape []int64, strides ...int64) {
	f.tensor.ndim = int32(copy(f.shape[:], shape))
	copy(f.strides[:], strides)
}

func (f *foreign) handle() Versioned { return Versioned(addressOf(f)) }
