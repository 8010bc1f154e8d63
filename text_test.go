package gpumem_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
)

func TestTextLaysOutValuesAsNumPyDoes(t *testing.T) {
	r := newPair(t)
	for _, c := range []struct {
		dims []int
		want string
	}{
		{nil, "0"},
		{[]int{0}, "[]"},
		{[]int{5, 0}, "[]"},
		{[]int{3}, "[0, 1, 2]"},
		{[]int{2, 6}, "[[ 0,  1,  2,  3,  4,  5],\n [ 6,  7,  8,  9, 10, 11]]"},
		{[]int{2, 1, 1, 2}, "[[[[0, 1]]],\n\n\n [[[2, 3]]]]"},
		{[]int{1001}, "[   0,    1,    2, ...,  998,  999, 1000]"},
		{[]int{16385}, "[    0,     1,     2, ..., 16382, 16383, 16384]"},
		{[]int{1001, 1}, "[[   0],\n [   1],\n [   2],\n ...,\n [ 998],\n [ 999],\n [1000]]"},
	} {
		x := r.Tensor(gpumem.GPU, dtype.Int32, c.dims...)
		values := make([]int32, x.Len())
		for i := range values {
			values[i] = int32(i)
		}
		r.OK(gpumem.Upload(r.Ctx, r.S, x, values))
		r.equal(x.String(), r.text(x), c.want)
	}
	r.equal("commas in the longest that is whole", strings.Count(r.text(r.encoded(dtype.Int8, make([]float32, 1000), 1000)), ","), 999)
}

func TestTextPrintsEveryType(t *testing.T) {
	r := newPair(t)
	values := make([]float32, 20001) // more than one download
	for i := range values {
		values[i] = float32(1 + i%2)
	}
	for elem := dtype.Bool; elem.Valid(); elem++ {
		one, two := "1", "2"
		switch elem {
		case dtype.Bool:
			one, two = "true", "true"
		case dtype.Complex64:
			one, two = "(1+0i)", "(2+0i)"
		}
		r.equal(elem.String(), r.text(r.encoded(elem, values, len(values))), fmt.Sprintf("[%s, %s, %[1]s, ..., %[1]s, %s, %[1]s]", one, two))
	}
}

func TestTextWaitsForTheStream(t *testing.T) {
	r := newPair(t)
	x := r.encoded(dtype.Int8, []float32{1, 1}, 2)
	r.OK(gpumem.Fill(r.S, x, int8(1)))
	r.Sync(r.S)
	resume := r.Stall(r.S)
	r.OK(gpumem.Fill(r.S, x, int8(-7)))
	r.refused(errorOf(x.Text(r.brief(), r.S)), "deadline")
	resume()
	r.equal("values", r.text(x), "[-7, -7]")
}

func TestHandlesDescribeThemselves(t *testing.T) {
	r := newPair(t)
	on := " on " + r.Dev.Info().Name
	for want, handle := range map[string]fmt.Stringer{
		"Buffer(1023 B, gpu" + on + ")":              r.Alloc(gpumem.GPU, 1023),
		"Buffer(1.0 KiB, host" + on + ")":            r.Alloc(gpumem.Host, 1024),
		"Buffer(1.5 MiB, pinned" + on + ")":          r.Alloc(gpumem.Pinned, 3<<19),
		"Tensor(bfloat16 (2, 3), managed" + on + ")": r.Tensor(gpumem.Managed, dtype.BFloat16, 2, 3),
		`pool "two\nlines"` + on:                     r.NewAllocator(gpumem.AllocatorConfig{Name: "two\nlines"}),
		"Buffer(none)":                               gpumem.Buffer{},
		"Tensor(none)":                               gpumem.Tensor{},
		"no device":                                  (*gpumem.Device)(nil),
		"no allocator":                               (*gpumem.Allocator)(nil),
		r.Dev.Info().Name:                            r.Dev,
	} {
		r.equal("String", handle, want)
	}
}
