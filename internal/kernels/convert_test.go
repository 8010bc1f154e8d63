package kernels

import (
	"encoding/binary"
	"fmt"
	"slices"
	"testing"

	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/testutil/testkit"
)

func (f *fixture) convert(c Conversion, shape driver.Shape, dst, src uintptr, at, size int) {
	args := c.Args(dst, src, at, size)
	var l driver.Launch
	f.pass(f.loader.Prepare(&l, Convert, shape, args[:]...))
	f.pass(f.Launch(f.streams[0], &l))
	f.pass(f.wait(0, f.patience))
}

func everyConversion() (all []Conversion) {
	for _, from := range formats {
		for _, to := range formats {
			if from != to {
				all = append(all, Conversion{From: from.elem, To: to.elem})
			}
		}
	}
	return all
}

// everyValue has all the values of a 16-bit type. For float32 it has each upper half, with lower halves that tie or nearly tie.
func everyValue(elem dtype.Type) (data []byte) {
	for upper := range uint32(1 << 16) {
		if elem != dtype.Float32 {
			data = binary.LittleEndian.AppendUint16(data, uint16(upper))
			continue
		}
		for _, lower := range []uint32{0, 1, 0x0fff, 0x1000, 0x1001, 0x2000, 0x3000, 0x4000, 0x7fff, 0x8000, 0x8001, 0xf000} {
			data = binary.LittleEndian.AppendUint32(data, upper<<16|lower)
		}
	}
	return data
}

func TestConvertGivesTheTwinsBits(t *testing.T) {
	if gpuDevice == nil {
		t.Skip("needs a GPU")
	}
	onKernelAndTwin(t, func(f *fixture) results {
		got := results{}
		for _, c := range everyConversion() {
			data := everyValue(c.From)
			dst, src := f.exact(c.Written(len(data))), f.place(driver.Pinned, data)
			f.convert(c, ConvertShape(src, len(data)), dst, src, 0, len(data))
			got[fmt.Sprint(c.From, " as ", c.To)] = [][]byte{f.get(dst, c.Written(len(data)))}
		}
		return got
	})
}

func TestConvertOfSpecialValues(t *testing.T) {
	const f32, f16, bf16 = dtype.Float32, dtype.Float16, dtype.BFloat16
	onKernelAndTwin(t, func(f *fixture) results {
		for _, c := range []struct {
			from, to dtype.Type
			want     map[uint32]uint32
		}{
			{f32, bf16, map[uint32]uint32{0x3f808000: 0x3f80, 0x3f818000: 0x3f82, 0x7f7f8000: 0x7f80, 0x80008001: 0x8001, 0xff800001: 0x7fff}},
			{f32, f16, map[uint32]uint32{0x477fefff: 0x7bff, 0x477ff000: 0x7c00, 0xb3000000: 0x8000, 0x33000001: 1, 0xffc12345: 0x7fff}},
			{f16, f32, map[uint32]uint32{1: 0x33800000, 0x8000: 0x80000000, 0xfc00: 0xff800000, 0xfe12: 0x7fffffff}},
			{f16, bf16, map[uint32]uint32{0x3c04: 0x3f80, 0x3c0c: 0x3f82, 0x7bff: 0x4780, 0x7c01: 0x7fff}},
			{bf16, f32, map[uint32]uint32{1: 0x10000, 0x7f81: 0x7f810000, 0xffc1: 0xffc10000}},
			{bf16, f16, map[uint32]uint32{0xc780: 0xfc00, 0x33c0: 2, 1: 0, 0xffc1: 0x7fff}},
		} {
			conversion, width := Conversion{From: c.from, To: c.to}, c.from.Bits()/8
			for in, out := range c.want {
				dst, src := f.exact(4), f.place(driver.Pinned, binary.LittleEndian.AppendUint32(nil, in))
				f.convert(conversion, ConvertShape(src, width), dst, src, 0, width)
				want := binary.LittleEndian.AppendUint32(nil, out)[:c.to.Bits()/8]
				expect(t, fmt.Sprintf("%v: %v %#x as %v", f, c.from, in, c.to), f.get(dst, len(want)), want)
			}
		}
		return nil
	})
}

// spread is the destination after a conversion with gaps has written packed into background, from its byte first.
func spread(background, packed []byte, first int, gaps []Gap) []byte {
	want, to := slices.Clone(background), 0
	for i := range first + len(packed) {
		for _, gap := range gaps {
			if i > 0 && i%gap.Every == 0 {
				to += gap.Skip
			}
		}
		if i >= first {
			want[to] = packed[i-first]
		}
		to++
	}
	return want[:to]
}

// The sources start and end inside vectors, and the unaligned ones have elements that lie across two tiles.
func TestBoundsOfConvert(t *testing.T) {
	const first = 5 // elements that an earlier launch would have written
	layouts := [][]Gap{nil, {{12, 4}}, {{4, 4}, {8, 8}, {16, 4}, {32, 12}, {64, 4}, {128, 4}, {256, 20}}}
	background := testkit.Noise(1<<17, 1)
	onKernelAndTwin(t, func(f *fixture) results {
		for i, c := range append(everyConversion(), Conversion{}) {
			srcWidth, dstWidth := c.widths()
			for j, count := range []int{1, 3, 9, 1024, 4099} {
				for k, skew := range []int{0, 8, 3, convertTile - 1} {
					data, packed := testkit.Noise(count*srcWidth, count), f.alloc(driver.Pinned, count*dstWidth)
					c.Gaps = nil
					c.OnCPU(packed, data, 0)
					c.Gaps = layouts[(i+j+k)%len(layouts)]
					want := spread(background, driver.Bytes(packed, count*dstWidth), first*dstWidth, c.Gaps)
					dst, src := f.put(f.after(dstWidth, len(want)), background[:len(want)]), f.put(f.after(skew, len(data)), data)
					shape := ConvertShape(src, len(data))
					if (i+k)%2 == 1 {
						shape.Grid[0] = 1 // so that the block reuses its shared memory
					}
					f.convert(c, shape, dst, src, first*srcWidth, len(data))
					expect(t, fmt.Sprintf("%v: %+v of %d elements at %d", f, c, count, skew), f.get(dst, len(want)), want)
				}
			}
		}
		return nil
	})
}
