package gpumem_test

import (
	"fmt"
	"math"
	"reflect"
	"slices"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
)

func TestTensorDescribesItsShape(t *testing.T) {
	r := newPair(t)
	x := r.Tensor(gpumem.GPU, dtype.Float32, 10, 11, 12)
	x.Shape()[0] = 99
	r.equal("layout", []any{x.DType(), x.Rank(), x.Shape(), x.Strides(), x.Contiguous()}, "[float32 3 [10 11 12] [132 12 1] true]")
	r.equal("lengths", []int{x.Len(), x.Buffer().Len()}, []int{1320, 5280})
	r.equal("dimensions", []int{x.Dim(0), x.Dim(-3), x.Dim(2), x.Dim(-1), x.Dim(3), x.Dim(-4)}, []int{10, 10, 12, 12, 0, 0})
	scalar := r.Tensor(gpumem.GPU, dtype.Float32)
	r.equal("a scalar", []any{scalar.Shape(), scalar.Len(), scalar.Buffer().Len()}, "[[] 1 4]")
	r.equal("comparable", []bool{reflect.TypeOf(x).Comparable(), reflect.TypeOf(x.Buffer()).Comparable()}, "[false false]")
}

type tensorStep func(gpumem.Tensor) (gpumem.Tensor, error)

func TestViewsAndShapes(t *testing.T) {
	type steps []tensorStep
	type tensor = gpumem.Tensor
	at := func(index ...int) tensorStep { return func(x tensor) (tensor, error) { return x.At(index...) } }
	slice := func(start, n int) tensorStep { return func(x tensor) (tensor, error) { return x.Slice(start, n) } }
	reshape := func(dims ...int) tensorStep { return func(x tensor) (tensor, error) { return x.Reshape(dims...) } }
	squeeze := func(dim int) tensorStep { return func(x tensor) (tensor, error) { return x.Squeeze(dim) } }
	unsqueeze := func(dim int) tensorStep { return func(x tensor) (tensor, error) { return x.Unsqueeze(dim) } }
	cube, four, fives := []int{16, 8, 4}, []int{2, 3, 4, 5}, []int{5, 5, 5, 5, 5}

	r := newPair(t)
	for i, c := range []struct {
		dims    []int
		steps   steps
		want    string // the shape, and the first element unless it is empty
		refusal string
	}{
		{[]int{16, 1, 4}, steps{squeeze(1)}, "[16 4] at 0", ""},
		{[]int{16, 1, 4}, steps{squeeze(-2)}, "[16 4] at 0", ""},
		{[]int{16, 1, 4}, steps{squeeze(0)}, "", "dimension 0 of (16, 1, 4) is 16, not 1"},
		{[]int{16, 1, 4}, steps{squeeze(-4)}, "", "no dimension -4"},
		{[]int{1}, steps{squeeze(0)}, "[] at 0", ""},
		{four, steps{unsqueeze(0)}, "[1 2 3 4 5] at 0", ""},
		{four, steps{unsqueeze(1)}, "[2 1 3 4 5] at 0", ""},
		{four, steps{unsqueeze(4)}, "[2 3 4 5 1] at 0", ""},
		{four, steps{unsqueeze(-1)}, "[2 3 4 5 1] at 0", ""},
		{four, steps{unsqueeze(-2)}, "[2 3 4 1 5] at 0", ""},
		{four, steps{unsqueeze(-5)}, "[1 2 3 4 5] at 0", ""},
		{nil, steps{unsqueeze(-1)}, "[1] at 0", ""},
		{four, steps{unsqueeze(-6)}, "", "position -6"},
		{four, steps{unsqueeze(5)}, "", "position 5"},
		{slices.Repeat([]int{1}, 8), steps{unsqueeze(0)}, "", "unsqueeze: the shape (1, 1, 1, 1, 1, 1, 1, 1, 1) has 9 dimensions"},

		{cube, steps{slice(4, 12)}, "[12 8 4] at 128", ""},
		{cube, steps{slice(4, 12), slice(1, 11)}, "[11 8 4] at 160", ""},
		{cube, steps{slice(4, 12), reshape(-1, 32)}, "[12 32] at 128", ""},
		{cube, steps{slice(4, 12), tensor.Flatten}, "[384] at 128", ""},
		{cube, steps{slice(4, 12), reshape(6, 32)}, "", "has 192 elements, not 384"},
		{cube, steps{slice(4, 12), reshape(16, 32)}, "", "has 512 elements, not 384"},
		{cube, steps{slice(4, 6), slice(0, 7)}, "", "outside a dimension of 6"},
		{cube, steps{slice(-1, 2)}, "", "from index -1"},
		{cube, steps{slice(1, -1)}, "", "-1 from index 1"},
		{cube, steps{slice(1, math.MaxInt)}, "", "outside a dimension of 16"},
		{cube, steps{reshape(-1, -1)}, "", "only one dimension may be -1"},
		{cube, steps{reshape(-1, 5)}, "", "no single value of -1"},
		{cube, steps{reshape(-1, -2)}, "", "(-1, -2) has a negative dimension"},
		{cube, steps{reshape(-16, -32)}, "", "negative dimension"},
		{cube, steps{reshape(-1, 1<<40, 1<<40)}, "", "(-1, 1099511627776, 1099511627776) is too large"},

		{fives, steps{at(4, 3), slice(3, 2)}, "[2 5 5] at 2950", ""},
		{fives, steps{at(4, 3), slice(3, 0)}, "[0 5 5]", ""},
		{fives, steps{at(4, 3), slice(4, 3)}, "", "3 from index 4"},
		{fives, steps{unsqueeze(0), slice(0, 0)}, "[0 5 5 5 5 5]", ""},
		{fives, steps{unsqueeze(0), slice(0, 2)}, "", "outside a dimension of 1"},
		{fives, steps{slice(5, 0)}, "[0 5 5 5 5]", ""},
		{fives, steps{at(4, 4, 4, 4), slice(5, 0)}, "[0]", ""},
		{fives, steps{at(4, 4, 4, 4), slice(4, 1)}, "[1] at 3124", ""},
		{fives, steps{at()}, "[5 5 5 5 5] at 0", ""},
		{fives, steps{at(4, 4, 4, 4, 4)}, "[] at 3124", ""},
		{fives, steps{at(0, 0, 0, 0, 0, 0)}, "", "more indexes"},

		{nil, steps{at()}, "[] at 0", ""},
		{nil, steps{unsqueeze(0), slice(0, 0)}, "[0]", ""},
		{nil, steps{slice(0, 0)}, "", "rank 0"},
		{nil, steps{at(0)}, "", "more indexes"},
		{nil, steps{squeeze(0)}, "", "no dimension 0"},
		{[]int{0}, steps{at(), slice(0, 0), unsqueeze(0)}, "[1 0]", ""},
		{[]int{0}, steps{at(0)}, "", "(0) is outside the shape (0)"},
		{[]int{0, 0}, steps{slice(0, 0)}, "[0 0]", ""},
		{[]int{0, 0}, steps{reshape(0, -1)}, "", "no single value of -1"},
		{[]int{5, 0, 5}, steps{slice(0, 0)}, "[0 0 5]", ""},
		{[]int{5, 0, 5}, steps{at(4), slice(0, 0)}, "[0 5]", ""},
		{[]int{5, 0, 5}, steps{at(0, 0)}, "", "(0, 0) is outside the shape (5, 0, 5)"},
	} {
		r.run(fmt.Sprint(i, c.dims), func(r streamPair) {
			whole, last := r.Tensor(gpumem.GPU, dtype.Float32, c.dims...), len(c.steps)-1
			x := whole
			for _, step := range c.steps[:last] {
				x = need(step(x))(r)
			}
			x, err := c.steps[last](x)
			if c.refusal != "" {
				r.refused(err, c.refusal)
				return
			}
			r.OK(err)
			got := fmt.Sprint(x.Shape())
			if ptr := r.Ptr(x); ptr != 0 {
				got += fmt.Sprint(" at ", (ptr-r.Ptr(whole))/4)
			}
			r.equal("view and bytes", []any{got, x.Buffer().Len()}, []any{c.want, 4 * x.Len()})
		})
	}
}

func TestEveryIndexLandsOnItsStrides(t *testing.T) {
	r := newPair(t)
	x := r.Tensor(gpumem.GPU, dtype.Float32, 5, 4, 3, 6)
	var visit func(index []int, first int)
	visit = func(index []int, first int) {
		view, dim := need(x.At(index...))(r), len(index)
		r.equal(fmt.Sprint(index), []any{r.Ptr(view) - r.Ptr(x), view.Shape()}, []any{4 * first, x.Shape()[dim:]})
		if dim == x.Rank() {
			return
		}
		r.refused(errorOf(view.Slice(x.Dim(dim)-1, 2)), "outside")
		for i := -1; i <= x.Dim(dim)+1; i++ {
			if next := append(slices.Clip(index), i); i < 0 || i >= x.Dim(dim) {
				r.refused(errorOf(x.At(next...)), "outside the shape (5, 4, 3, 6)")
			} else {
				visit(next, first+i*x.Strides()[dim])
			}
		}
	}
	visit(nil, 0)
}

func TestTensorResizeKeepsLeadingRows(t *testing.T) {
	r := newPair(t)
	x := r.Tensor(gpumem.GPU, dtype.Float32, 16, 8, 4)
	want, row := r.scribble(x.Buffer()), need(x.At(15))(r)
	small := need(x.Resize(r.S, 8, 8, 4))(r)
	r.equal("shrunk", []any{small.Shape(), small.Buffer().Len(), small.Buffer().Cap()}, "[[8 8 4] 1024 2048]")
	r.refused(errorOf(row.Ptr(r.S)), "resized to 1024")
	large := need(small.Resize(r.S, 32, 8, 4))(r)
	r.equal("grown", []any{large.Shape(), large.Len(), large.Buffer().Cap()}, "[[32 8 4] 1024 4096]")
	r.Holds(need(large.Slice(0, 8))(r).Buffer(), want[:1024])
	r.refused(errorOf(row.Resize(r.S, 4)), gpumem.ErrNotOwner)
}

func roundTrips[T dtype.Element](r streamPair, want ...T) {
	r.Helper()
	x := r.Tensor(gpumem.GPU, dtype.Of[T](), len(want))
	r.OK(gpumem.Upload(r.Ctx, r.S, x, want))
	host := r.Tensor(gpumem.Host, x.DType(), len(want))
	r.OK(host.CopyFrom(r.S, x))
	r.Sync(r.S)
	r.equal(x.String(), []any{valuesOn[T](r, x), need(gpumem.Values[T](host))(r)}, []any{want, want})
}

func TestExtremeValuesRoundTrip(t *testing.T) {
	r := newPair(t)
	roundTrips(r, false, true)
	roundTrips[int8](r, math.MinInt8, math.MaxInt8)
	roundTrips[uint8](r, 0, math.MaxUint8)
	roundTrips[int32](r, math.MinInt32, math.MaxInt32)
	roundTrips[uint32](r, 0, math.MaxUint32)
	roundTrips[int64](r, math.MinInt64, math.MaxInt64)
	roundTrips(r, math.MaxUint64, uint64(r.Ptr(r.Alloc(gpumem.GPU, 1))))
	roundTrips(r, -math.MaxFloat64, math.SmallestNonzeroFloat64)
	roundTrips(r, dtype.ToBF16(-3e38), dtype.ToBF16(0.1))
	roundTrips[float32](r)
}
