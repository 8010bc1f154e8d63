package gpumem_test

import (
	"cmp"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/internal/testutil/standin"
)

func TestWarmHandlesMakeNoGarbage(t *testing.T) {
	if standin.Race() {
		t.Skip("the race detector makes sync.Pool drop items")
	}
	r := newPair(t)
	x := r.Tensor(gpumem.GPU, dtype.Float32, 4, 1, 4)
	cycle := func(b gpumem.Buffer, err error) error { return cmp.Or(err, b.Free()) }
	calls := map[string]func() error{
		"Stream.Alloc": func() error { return cycle(r.S.Alloc(1000)) },
		"NewTensor":    func() error { y, err := r.S.NewTensor(dtype.Float32, 8, 64); return cycle(y.Buffer(), err) },
		"Alloc and Ptr": func() error {
			b, err := r.S.Alloc(1000)
			return cycle(b, cmp.Or(err, errorOf(b.Ptr(r.S))))
		},
		"Buffer.Slice": func() error { return errorOf(x.Buffer().Slice(4, 8)) },
		"AsTensor":     func() error { return errorOf(gpumem.AsTensor(x.Buffer(), dtype.Int8, 8, 8)) },
		"At":           func() error { return errorOf(x.At(3, 0)) },
		"Slice":        func() error { return errorOf(x.Slice(1, 2)) },
		"reshaping": func() error {
			return cmp.Or(errorOf(x.Reshape(2, -1)), errorOf(x.Flatten()), errorOf(x.Squeeze(1)), errorOf(x.Unsqueeze(0)))
		},
	}
	for _, kind := range everyKind {
		calls["Alloc of "+kind.String()] = func() error { return cycle(r.Dev.Allocator(kind).Alloc(r.S, 1000)) }
	}
	for name, call := range calls {
		var err error
		r.equal("garbage from "+name, testing.AllocsPerRun(200, func() { err = cmp.Or(err, call()) }), 0)
		r.OK(err)
	}
}
