package kernels

import (
	_ "embed" // for the PTX
	"slices"

	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/internal/driver"
)

//go:embed convert.ptx
var convertPTX string

// convert.cu has the same numbers. It knows a type by its index in formats.
const (
	convertThreads, convertTile = 256, 4096
	mostGaps                    = 7 // one for each dimension but the first
	unconverted                 = 3
	firstGapArg                 = 6
	convertArgs                 = firstGapArg + 2*mostGaps
)

// mostConvertBlocks gives each tile of a staging slot its own block, so that all the reads are under way at once.
const mostConvertBlocks = 512

// Convert takes the Args of a Conversion.
var Convert = (&source{"convert", convertPTX}).define("convert", convertArgs, func(args *driver.Args) {
	var c Conversion
	if from, to := args.Word(4), args.Word(5); from != unconverted {
		c.From, c.To = formats[from].elem, formats[to].elem
	}
	for i := firstGapArg; i < convertArgs && args.Word(i) != 0; i += 2 {
		c.Gaps = append(c.Gaps, Gap{int(args.Word(i)), int(args.Word(i + 1))})
	}
	srcWidth, _ := c.widths()
	c.OnCPU(uintptr(args.Word(0)), driver.Bytes(uintptr(args.Word(1)), int(args.Word(2))), int(args.Word(3))*srcWidth)
})

// Conversion is how a tensor's stored bytes become those of its destination. The zero value changes nothing.
//
// Values round to nearest even. A NaN gets every bit but the sign, except from bfloat16 to float32, where it keeps its bits.
// That is what PyTorch gives on a GPU.
type Conversion struct {
	// From and To are the same, or both Convertible.
	From, To dtype.Type
	// Gaps start with the most frequent, and the Every of each divides the next one's.
	Gaps []Gap
}

// Gap leaves Skip bytes of the destination as they are, each time that Every more have been written.
type Gap struct{ Every, Skip int }

// Convertible reports whether t is float32, float16 or bfloat16.
func Convertible(t dtype.Type) bool { return formatIndex(t) >= 0 }

// ConvertedType is what becomes of a stored type when floats are converted to wanted, which is zero if they are not.
func ConvertedType(stored, wanted dtype.Type) dtype.Type {
	if wanted == 0 || !Convertible(stored) {
		return stored
	}
	return wanted
}

func formatIndex(t dtype.Type) int {
	return slices.IndexFunc(formats, func(f *format) bool { return f.elem == t })
}

// IsCopy reports whether a plain copy does the same.
func (c *Conversion) IsCopy() bool { return c.From == c.To && len(c.Gaps) == 0 }

// widths are the bytes of an element on each side. A type that does not change moves as bytes.
func (c *Conversion) widths() (src, dst int) {
	if c.From == c.To {
		return 1, 1
	}
	return c.From.Bits() / 8, c.To.Bits() / 8
}

// Written is how many bytes of the destination come from so many stored ones.
func (c *Conversion) Written(stored int) int {
	srcWidth, dstWidth := c.widths()
	return stored / srcWidth * dstWidth
}

// Args is the kernel's arguments for the size bytes at src, which are whole elements and start at byte at of the stored
// tensor. dst is the start of the whole destination, and is aligned for To.
func (c *Conversion) Args(dst, src uintptr, at, size int) [convertArgs]uint64 {
	from, to := unconverted, unconverted
	if c.From != c.To {
		from, to = formatIndex(c.From), formatIndex(c.To)
	}
	srcWidth, _ := c.widths()
	args := [convertArgs]uint64{uint64(dst), uint64(src), uint64(size), uint64(at / srcWidth), uint64(from), uint64(to)}
	for i, gap := range c.Gaps {
		args[firstGapArg+2*i], args[firstGapArg+2*i+1] = uint64(gap.Every), uint64(gap.Skip)
	}
	return args
}

// ConvertShape is the grid for the size bytes at src.
func ConvertShape(src uintptr, size int) driver.Shape {
	tiles := (int(src%convertTile) + size + convertTile - 1) / convertTile
	return driver.Line(min(tiles, mostConvertBlocks), convertThreads)
}

// OnCPU does now what the kernel does with the same dst and at.
func (c *Conversion) OnCPU(dst uintptr, src []byte, at int) {
	const step = 2048 // elements, so that their float32 values stay in the cache
	srcWidth, dstWidth := c.widths()
	convert := c.runConverter(step)
	for packed := c.Written(at); len(src) > 0; {
		count := min(len(src)/srcWidth, step)
		if len(c.Gaps) > 0 {
			count = min(count, (c.Gaps[0].Every-packed%c.Gaps[0].Every)/dstWidth)
		}
		convert(driver.Bytes(dst+uintptr(c.withGaps(packed)), count*dstWidth), src[:count*srcWidth])
		src, packed = src[count*srcWidth:], packed+count*dstWidth
	}
}

func (c *Conversion) withGaps(packed int) int {
	offset := packed
	for _, gap := range c.Gaps {
		offset += packed / gap.Every * gap.Skip
	}
	return offset
}

// runConverter returns a function that converts up to most elements with no gap.
func (c *Conversion) runConverter(most int) func(dst, src []byte) {
	switch {
	case c.From == c.To:
		return func(dst, src []byte) { copy(dst, src) }
	case c.From == dtype.BFloat16 && c.To == dtype.Float32:
		return widenKeepingNaNs
	}
	from, to, wide := formats[formatIndex(c.From)], formats[formatIndex(c.To)], make([]float32, most)
	return func(dst, src []byte) {
		values := wide[:len(src)/from.width]
		from.widen(values, src)
		to.narrow(dst, values)
	}
}

func widenKeepingNaNs(dst, src []byte) {
	out := elementsOf[uint32](dst)
	for i, bits := range elementsOf[uint16](src) {
		out[i] = uint32(bits) << 16
	}
}
