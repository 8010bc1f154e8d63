package kernels

import (
	"math"

	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/format/bytesize"
)

const (
	// NormLanes is the elements in a thread's vector.
	NormLanes = 8
	// ScaleGroup is the elements that share a scale in FP4.
	ScaleGroup  = 16
	deepVectors = 4
	// MostHidden is the longest token.
	MostHidden = deepVectors * mostThreads * NormLanes
)

// The outputs, as norm.cuh numbers them.
const (
	sameType = iota
	fp8
	fp4
)

// Norm is the sum of some tokens over the ranks, plus a residual, and then RMSNorm. Every address is that of token 0, and
// a multiple of VectorSize.
type Norm struct {
	Elem, OutElem dtype.Type
	// Hidden is the elements of a token. The kernel does tokens First to End-1.
	Hidden, First, End int
	X                  Blocks
	// Out and Scales are written in all their blocks. With one, the kernel's barrier takes it that no peer is written.
	Out, Scales Blocks
	// These are the rank's own, and 0 if absent.
	Residual, ResidualOut, Weight, Bias uintptr
	Epsilon                             float32
	// Multiplier is applied before FP8 or FP4.
	Multiplier float32
}

const normParams = rangeParams + 15

// CanNorm reports whether Norm takes a type.
func CanNorm(elem dtype.Type) bool { return elem == dtype.Float16 || elem == dtype.BFloat16 }

// NormThreads is the size of a block for a token.
func NormThreads(hidden int) int {
	vectors := hidden / NormLanes
	depth := (vectors-1)/mostThreads + 1
	return bytesize.RoundUp((vectors-1)/depth+1, warpSize)
}

// NormBlocks is how many blocks run at once on a GPU that does nothing else.
func NormBlocks(hidden, multiprocessors int) int {
	return max(1, multiprocessors*mostThreads/NormThreads(hidden))
}

// Norm has each block take a token at a time.
func (c *Collectives) Norm(n *Norm, blocks int, b Barrier) Call {
	k, threads, output := c.norm[n.Elem], NormThreads(n.Hidden), sameType
	if n.Hidden > threads*NormLanes {
		k = c.deepNorm[n.Elem]
	}
	switch n.OutElem {
	case dtype.Float8E4M3:
		output = fp8
	case dtype.Float4E2M1:
		output = fp4
	}
	call := rangeCall(k, driver.Line(blocks, threads), n.X, 2*n.Hidden, b)
	call.add(uint64(n.First), uint64(n.End), uint64(n.Out.Start), uint64(n.Out.Stride), uint64(n.Scales.Start), uint64(n.Scales.Stride),
		uint64(n.Out.Ranks), uint64(n.Residual), uint64(n.ResidualOut), uint64(n.Weight), uint64(n.Bias),
		uint64(math.Float32bits(n.Epsilon)), uint64(math.Float32bits(n.Multiplier)), uint64(output), uint64(threads))
	return call
}

// The scales of FP4 lie in tiles of 128 tokens by 4 groups, as the matrix products of Blackwell GPUs read them.
const tileTokens, tileGroups = 128, 4

// ScalesSize is the bytes of the scales for an output in FP4.
func ScalesSize(tokens, hidden int) int {
	return bytesize.RoundUp(tokens, tileTokens) * bytesize.RoundUp(hidden/ScaleGroup, tileGroups)
}

func scaleOffset(token, group, hidden int) int {
	tile := ScalesSize(token/tileTokens*tileTokens, hidden) + group/tileGroups*tileTokens*tileGroups
	return tile + token%32*16 + token%tileTokens/32*tileGroups + group%tileGroups
}

// twinNorm rounds each operation as the kernel does. The conversions to float32 keep the compiler from fusing two.
type twinNorm struct {
	Norm
	*format
	output, threads int
	row             []byte
	y, other        []float32
}

func (f *format) normTwin(args *driver.Args) {
	r, n := argReader{args: args}, twinNorm{format: f}
	x, size, barrier := readRange(&r)
	n.X, n.Hidden, n.First, n.End = x, size/f.width, r.int(), r.int()
	n.Out, n.Scales = Blocks{Start: r.addr(), Stride: r.int()}, Blocks{Start: r.addr(), Stride: r.int(), Ranks: r.int()}
	n.Out.Ranks, n.Residual, n.ResidualOut, n.Weight, n.Bias = n.Scales.Ranks, r.addr(), r.addr(), r.addr(), r.addr()
	n.Epsilon, n.Multiplier = math.Float32frombits(uint32(r.word())), math.Float32frombits(uint32(r.word()))
	n.output, n.threads = r.int(), r.int()
	n.row, n.y, n.other = make([]byte, size), make([]float32, n.Hidden), make([]float32, n.Hidden)
	if !barrier.enter() {
		return
	}
	for token := n.First; token < n.End; token++ {
		n.addUp(token)
		n.normalise()
		n.store(token)
	}
	barrier.leave()
}

func (n *twinNorm) addUp(token int) {
	size := len(n.row)
	n.sum(n.row, n.X.At(token*size), n.y)
	if n.Residual != 0 {
		n.widen(n.y, n.row)
		n.add(n.y, driver.Bytes(n.Residual+uintptr(token*size), size))
		n.narrow(n.row, n.y)
	}
	if n.ResidualOut != 0 {
		copy(driver.Bytes(n.ResidualOut+uintptr(token*size), size), n.row)
	}
	n.widen(n.y, n.row)
}

func (n *twinNorm) normalise() {
	var ofThreads [mostThreads]float32
	for i, x := range n.y {
		ofThreads[i/NormLanes%n.threads] += float32(x * x)
	}
	var ofWarps [warpSize]float32
	for warp := range ofWarps {
		ofWarps[warp] = warpSum(ofThreads[warp*warpSize:][:warpSize])
	}
	inverseRMS := 1 / float32(math.Sqrt(float64(warpSum(ofWarps[:])/float32(n.Hidden)+n.Epsilon)))
	n.widen(n.other, driver.Bytes(n.Weight, len(n.row)))
	for i, weight := range n.other {
		n.y[i] = float32(n.y[i]*inverseRMS) * weight
	}
	if n.Bias != 0 {
		n.add(n.y, driver.Bytes(n.Bias, len(n.row)))
	}
}

func warpSum(lanes []float32) float32 {
	for distance := warpSize / 2; distance > 0; distance /= 2 {
		for i := range distance {
			lanes[i] += lanes[i+distance]
		}
	}
	return lanes[0]
}

func (n *twinNorm) store(token int) {
	out := n.row
	switch n.output {
	case sameType:
		n.narrow(out, n.y)
	case fp8:
		out = out[:n.Hidden]
		for i, y := range n.y {
			out[i] = byte(toE4M3(y * n.Multiplier))
		}
	case fp4:
		n.narrow(out, n.y)
		n.widen(n.y, out)
		out = out[:n.Hidden/2]
		for group := range bytesize.RoundUp(n.Hidden/ScaleGroup, tileGroups) {
			var scale dtype.F8E4M3
			if first := group * ScaleGroup; first < n.Hidden {
				scale = n.quantise(out[first/2:][:ScaleGroup/2], n.y[first:][:ScaleGroup])
			}
			n.Scales.At(scaleOffset(token, group, n.Hidden)).storeToAll([]byte{byte(scale)})
		}
	}
	n.Out.At(token * len(out)).storeToAll(out)
}

func (n *twinNorm) quantise(out []byte, group []float32) (scale dtype.F8E4M3) {
	var largest float32
	for _, y := range group {
		largest = max(largest, y, -y)
	}
	clear(out)
	if scale = toE4M3(n.Multiplier * float32(largest*float32(1.0/6))); scale == 0 {
		return 0
	}
	multiplier := n.Multiplier / scale.Float32()
	if scale == nanE4M3 {
		multiplier = n.Multiplier / 480
	}
	for i, y := range group {
		out[i/2] |= toE2M1(y*multiplier) << (i % 2 * 4)
	}
	return scale
}
