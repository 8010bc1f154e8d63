package kernels

import (
	"math"
	"unsafe"

	"github.com/gpumem/gpumem/dtype"
)

// format is the twin of a type in formats.cuh. It works on slices, since a call for each element would cost more than a sum.
type format struct {
	elem   dtype.Type
	suffix string
	width  int
	add    func(sums []float32, run []byte)
	// narrow gives a NaN every bit but the sign.
	narrow func(run []byte, sums []float32)
}

var formats = []*format{
	{dtype.Float32, "f32", 4, addFloat32s, storeFloat32s},
	{dtype.Float16, "f16", 2, addHalves[dtype.F16], func(run []byte, sums []float32) { storeHalves(run, sums, dtype.ToF16) }},
	{dtype.BFloat16, "bf16", 2, addHalves[dtype.BF16], func(run []byte, sums []float32) { storeHalves(run, sums, dtype.ToBF16) }},
}

// widen is exact.
func (f *format) widen(wide []float32, run []byte) {
	negativeZero := math.Float32frombits(1 << 31) // Adding to it changes nothing, not even a zero's sign.
	for i := range wide {
		wide[i] = negativeZero
	}
	f.add(wide, run)
}

func elementsOf[T any](run []byte) []T {
	return unsafe.Slice((*T)(unsafe.Pointer(&run[0])), len(run)/int(unsafe.Sizeof(*new(T))))
}

func isNaN(x float32) bool { return math.IsNaN(float64(x)) }

func addFloat32s(sums []float32, run []byte) {
	for i, x := range elementsOf[float32](run) {
		sums[i] += x
	}
}

func storeFloat32s(run []byte, sums []float32) {
	out := elementsOf[float32](run)
	for i, sum := range sums {
		if out[i] = sum; isNaN(sum) {
			out[i] = math.Float32frombits(math.MaxInt32)
		}
	}
}

func addHalves[T interface{ Float32() float32 }](sums []float32, run []byte) {
	for i, x := range elementsOf[T](run) {
		sums[i] += x.Float32()
	}
}

func storeHalves[T ~uint16](run []byte, sums []float32, narrow func(float32) T) {
	out := elementsOf[T](run)
	for i, sum := range sums {
		if out[i] = narrow(sum); isNaN(sum) {
			out[i] = math.MaxInt16
		}
	}
}

const largestE4M3, nanE4M3 = 448, 0x7f

// toE4M3 saturates, which dtype.ToF8E4M3 does not.
func toE4M3(x float32) dtype.F8E4M3 {
	if isNaN(x) {
		return nanE4M3
	}
	return dtype.ToF8E4M3(min(max(x, -largestE4M3), largestE4M3))
}

func toE2M1(x float32) (code byte) {
	if isNaN(x) {
		return 0
	}
	size := max(x, -x)
	for i, midpoint := range [...]float32{.25, .75, 1.25, 1.75, 2.5, 3.5, 5} {
		if size > midpoint || size == midpoint && i%2 == 1 {
			code++
		}
	}
	return byte(math.Float32bits(x)>>31)<<3 | code
}
