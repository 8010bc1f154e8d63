package dlpack

import (
	"errors"
	"math"
	"slices"
	"testing"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/internal/testutil/testkit"
)

func TestImportReadsWhatProducersReallySend(t *testing.T) {
	r := newExchange(t)
	p := r.peer()
	for name, c := range map[string]struct {
		change func(*foreign)
		shape  []int
		first  int32
	}{
		"byte offset":        {func(f *foreign) { f.tensor.byteOffset = 40 }, []int{2, 3}, 10},
		"NULL strides":       {func(f *foreign) { f.tensor.strides = 0 }, []int{2, 3}, 0},
		"stride of extent 1": {func(f *foreign) { f.arrange([]int64{1, 77}, 1, 1) }, []int{1, 77}, 0},
		"NULL deleter":       {func(f *foreign) { f.deleter = 0 }, []int{2, 3}, 0},
		"later minor":        {func(f *foreign) { f.minor, f.flags = 99, 1<<40 }, []int{2, 3}, 0},
		"scalar":             {func(f *foreign) { f.tensor.ndim, f.tensor.shape, f.tensor.strides = 0, 0, 0 }, []int{}, 0},
		"empty":              {func(f *foreign) { f.tensor.data = 0; f.arrange([]int64{3, 0}, 7, 7) }, []int{3, 0}, 0},
	} {
		f, want := r.foreign(p), p.deletions()
		if c.change(f); f.deleter != 0 {
			want++
		}
		x := must.Get(Import(r.S, f.handle()))
		if got := r.read(r.S, x); !slices.Equal(x.Shape(), c.shape) || !slices.Equal(got, f.data[c.first:][:x.Len()]) {
			t.Errorf("%s: got %v %v", name, x, got)
		}
		r.OK(x.Free())
		testkit.Eventually(r, name+" is deleted", func() bool { return p.deletions() == want })
	}
}

func TestImportUnpairsFourBitFloats(t *testing.T) {
	r := newExchange(t)
	f := r.foreign(r.peer())
	f.tensor.dtype = cType{code: 17, bits: 4, lanes: 2}
	x := must.Get(Import(r.S, f.handle()))
	defer x.Free()
	if x.DType() != dtype.Float4E2M1 || !slices.Equal(x.Shape(), []int{2, 6}) || x.Buffer().Len() != 6 {
		t.Errorf("got %v", x)
	}
}

func TestImportRefusesAndDeletesOnce(t *testing.T) {
	r := newExchange(t)
	p := r.peer()
	cases := map[string]func(*foreign){
		"DLPack 2.0":                       func(f *foreign) { f.major, f.tensor.shape = 2, 1 },
		"not contiguous: shape [2 3]":      func(f *foreign) { f.arrange([]int64{2, 3}, 1, 2) },
		"not contiguous: shape [4]":        func(f *foreign) { f.arrange([]int64{4}, -1) },
		"has strides [0 1]":                func(f *foreign) { f.arrange([]int64{2, 3}, 0, 1) },
		"9 dimensions":                     func(f *foreign) { f.tensor.ndim = 9 },
		"-1 dimensions":                    func(f *foreign) { f.tensor.ndim = -1 },
		"shape is NULL":                    func(f *foreign) { f.tensor.shape = 0 },
		"negative extent":                  func(f *foreign) { f.shape[0] = -2 },
		"too many elements":                func(f *foreign) { f.shape[0] = math.MaxInt64 },
		"at address 0x0":                   func(f *foreign) { f.tensor.data = 0 },
		"plus 18446744073709551612":        func(f *foreign) { f.tensor.byteOffset = math.MaxUint64 - 3 },
		"not aligned":                      func(f *foreign) { f.tensor.byteOffset = 1 },
		"code 5 and 128 bits":              func(f *foreign) { f.tensor.dtype = cType{code: 5, bits: 128, lanes: 1} },
		"vector of 4":                      func(f *foreign) { f.tensor.dtype.lanes = 4 },
		"vector of 0":                      func(f *foreign) { f.tensor.dtype.lanes = 0 },
		"padded":                           func(f *foreign) { f.tensor.dtype.bits, f.flags = 4, flagPadded },
		"another device: cuda:99":          func(f *foreign) { f.tensor.device = cDevice{kind: int32(CUDA), id: 99} },
		"another device: device type 10, ": func(f *foreign) { f.tensor.device.kind = 10 },
	}
	if isCUDA(r.Dev) {
		cases["its address is host memory"] = func(f *foreign) {
			f.tensor.device = cDevice{kind: int32(CUDA), id: int32(deviceID(r.Dev, CUDA))}
		}
	}
	expectRefusal := func(words string, s *gpumem.Stream, f *foreign, opts ...ImportOption) {
		before := p.deletions()
		_, err := Import(s, f.handle(), opts...)
		if r.Fails(err, nil, words); p.deletions() != before+1 {
			t.Errorf("%s: the deleter ran %d times", words, p.deletions()-before)
		}
	}
	for words, change := range cases {
		f := r.foreign(p)
		change(f)
		expectRefusal(words, r.S, f)
	}
	expectRefusal("stream is nil", nil, r.foreign(p))
	expectRefusal("producer's stream", r.S, r.foreign(p), WithProducerStream(-7))

	_, versioned := Import(r.S, 0)
	_, legacy := ImportLegacy(r.S, 0)
	r.Fails(versioned, nil, "address is 0")
	r.Fails(legacy, nil, "address is 0")
}

func TestDeleterWaitsForTheLastOwnerAndQueuedWork(t *testing.T) {
	r := newExchange(t)
	p := r.peer()
	x := must.Get(Import(r.S, r.foreign(p).handle()))
	row := must.Get(must.Get(x.At(1)).Retain())
	r.OK(x.Free())
	resume := testdev.Stall(t, r.S)
	r.OK(r.S.Run(func([][]byte) error { return nil }, row.Buffer()))
	r.OK(row.Free())
	if time.Sleep(20 * time.Millisecond); p.deletions() != 0 {
		t.Error("the deleter ran before the queued work")
	}
	resume()
	testkit.Eventually(r, "the deleter runs", func() bool { return p.deletions() > 0 })
	if r.OK(r.Dev.Close()); p.deletions() != 1 {
		t.Errorf("the deleter ran %d times", p.deletions())
	}
}

func TestOurStreamWaitsForTheProducers(t *testing.T) {
	r := newExchange(t)
	x := r.tensor(gpumem.GPU, 1)
	for name, producer := range r.consumers() {
		m := must.Get(Export(r.Ctx, r.S, x, WithConsumerStream(NoSync)))
		resume := testdev.Stall(t, producer)
		y := must.Get(Import(r.S, m, WithProducerStream(name)))
		r.StillWaits(r.S)
		resume()
		r.OK(errors.Join(r.S.Sync(r.Ctx), y.Free()))
	}
}
