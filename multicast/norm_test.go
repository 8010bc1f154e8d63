package multicast

import (
	"errors"
	"fmt"
	"hash/crc32"
	"math"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/internal/ranks"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testranks"
)

type normCase struct {
	elem, outElem  dtype.Type
	tokens, hidden int
	residual, bias bool
}

// normal is values that are exact in a type, and the same on every rank that asks for them. They repeat with a long
// prime period, since drawing millions took most of the tests' time.
func normal(seed int, t dtype.Type, count int) []float32 {
	const period = 100_003
	random, values := rand.New(rand.NewPCG(uint64(seed), uint64(count))), make([]float32, min(count, period))
	for i := range values {
		values[i] = float32(random.NormFloat64())
	}
	must.Do(dtype.Decode(values, t, encoded(t, values)))
	return slices.Repeat(values, count/period+1)[:count]
}

// arena cuts tensors from a view.
type arena struct {
	view gpumem.Buffer
	used int
}

func (a *arena) take(t dtype.Type, dims ...int) gpumem.Tensor {
	x := must.Get(TensorAt(a.view, t, a.used*8/t.Bits(), dims...))
	a.used += (x.Buffer().Len() + 15) &^ 15
	return x
}

func (p *multicastRank) decoded(x gpumem.Tensor) []float32 {
	values := make([]float32, x.Len())
	must.Do(dtype.Decode(values, x.DType(), p.Read(x.Buffer())))
	return values
}

// checkNorm compares with float64. The outputs lie in other memory than x.
func (p *multicastRank) checkNorm(m, other *Memory, c normCase) {
	const epsilon, scale = 1e-5, 0.25
	count := c.tokens * c.hidden
	inputs, outputs := arena{view: must.Get(m.Local())}, arena{view: must.Get(other.Local())}
	fill := func(seed int, dims ...int) (gpumem.Tensor, []float32) {
		x := inputs.take(c.elem, dims...)
		values := normal(seed, c.elem, x.Len())
		p.Write(x.Buffer(), encoded(c.elem, values))
		return x, values
	}
	x, _ := fill(p.Me, c.tokens, c.hidden)
	out, norm := outputs.take(c.outElem, c.tokens, c.hidden), Norm{Epsilon: epsilon}
	weight, bias, residual := []float32(nil), make([]float32, c.hidden), make([]float32, count)
	norm.Weight, weight = fill(100, c.hidden)
	if c.bias {
		norm.Bias, bias = fill(101, c.hidden)
	}
	if c.residual {
		norm.Residual, residual = fill(102, c.tokens, c.hidden)
	}
	result := norm.Residual
	if !c.residual || c.bias {
		norm.ResidualOut = outputs.take(c.elem, c.tokens, c.hidden)
		result = norm.ResidualOut
	}
	if c.outElem != c.elem {
		norm.Scale = scale
	}
	if c.outElem == dtype.Float4E2M1 {
		norm.BlockScales = outputs.take(dtype.Float8E4M3, BlockScalesLen(c.tokens, c.hidden))
	}
	graph := must.Get(p.S.Capture(func() error { return errors.Join(m.AllReduceNorm(p.S, out, x, norm), m.GatherResidual(p.S, result)) }))
	p.OK(errors.Join(graph.Launch(p.S), graph.Close()))

	sums := make([]float64, count)
	for rank := range p.N {
		for i, value := range normal(rank, c.elem, count) {
			sums[i] += float64(value)
		}
	}
	got, gotSums, unit := p.decoded(out), p.decoded(result), map[dtype.Type]float64{dtype.Float16: 0x1p-11, dtype.BFloat16: 0x1p-8}[c.elem]
	var scales []float32
	if c.outElem == dtype.Float4E2M1 {
		scales = p.decoded(norm.BlockScales)
	}
	for token := range c.tokens {
		row, squares := token*c.hidden, 0.0
		for i := row; i < row+c.hidden; i++ {
			want := sums[i] + float64(residual[i])
			if math.Abs(float64(gotSums[i])-want) > 1.01*unit*(math.Abs(sums[i])+math.Abs(want))+1e-6 {
				p.Fatalf("%+v: element %d of the residual is %v, want %v", c, i, gotSums[i], want)
			}
			squares += float64(gotSums[i]) * float64(gotSums[i])
		}
		for i := range c.hidden {
			want := float64(gotSums[row+i])/math.Sqrt(squares/float64(c.hidden)+epsilon)*float64(weight[i]) + float64(bias[i])
			value, allowed := float64(got[row+i]), unit*math.Abs(want)
			switch group := i / 16; c.outElem {
			case dtype.Float8E4M3:
				value, allowed = value*scale, math.Abs(want)/16+scale*0x1p-10
			case dtype.Float4E2M1: // The widest gap between values is 2 steps, and a scale that was rounded down clips less.
				step := scale * float64(scales[token/128*((c.hidden+63)/64)*512+group/4*512+token%32*16+token%128/32*4+group%4])
				value, allowed = value*step, step+allowed
			default:
			}
			if !(math.Abs(value-want) <= allowed+1e-5) {
				p.Fatalf("%+v: element %d of token %d is %v, want %v", c, i, token, value, want)
			}
		}
	}
	sum := crc32.ChecksumIEEE(append(p.Read(out.Buffer()), p.Read(result.Buffer())...))
	p.OK((*ranks.Group)(p.Group).Same(p.Ctx, "bits", fmt.Sprint(c, sum), nil))
}

func TestNorm(t *testing.T) {
	const f16, bf16, fp8, fp4 = dtype.Float16, dtype.BFloat16, dtype.Float8E4M3, dtype.Float4E2M1
	cases := []normCase{
		{f16, f16, 0, 8, true, false}, {bf16, bf16, 1, 8, false, false}, {f16, fp4, 2, 16, true, true}, {bf16, fp8, 2, 264, true, true},
		{bf16, fp4, 131, 80, true, false}, {f16, f16, 2, 32_768, true, true}, {bf16, fp4, 4, 8208, false, true},
		// TensorRT-LLM's tests.
		{f16, f16, 256, 512, true, false}, {f16, fp8, 256, 512, true, false}, {f16, f16, 32, 16, true, false}, {f16, fp8, 32, 16, true, false},
	}
	for _, tokens := range []int{1, 4, 15, 32, 128, 998, 31, 11, 27, 4} {
		if tokens < 20 || !testing.Short() {
			cases = append(cases, normCase{bf16, bf16, tokens, 2880, true, false}, normCase{bf16, bf16, tokens, 7168, true, false})
		}
	}
	for name, c := range map[string]struct {
		ranks, cases int
		kind         BarrierKind
	}{"flags": {2, len(cases), Flags}, "one rank": {1, 7, 0}, "flags, 3 ranks": {3, 11, Flags}, "stream ops": {3, 11, StreamOps}} {
		t.Run(name, func(t *testing.T) {
			play(t, testranks.Config{Size: c.ranks, Timeout: time.Minute}, func(p *multicastRank) {
				m, other := p.alloc(32<<20, WithBarrier(c.kind)), p.alloc(33<<20)
				if c.ranks == 3 {
					lowerLimits(m)
				}
				for _, each := range cases[:c.cases] {
					p.checkNorm(m, other, each)
				}
				p.OK(errors.Join(m.Close(p.Ctx), other.Close(p.Ctx)))
			})
		})
	}
}

func TestBadNormsQueueNothing(t *testing.T) {
	play(t, testranks.Config{Size: 2}, func(p *multicastRank) {
		const elem = dtype.BFloat16
		m := p.alloc(1 << 20)
		a := arena{view: must.Get(m.Local())}
		private, pageable := must.Get(p.S.NewTensor(elem, 2, 16)), must.Get(p.Dev.Allocator(gpumem.Host).Alloc(p.S, 32))
		defer private.Free()
		defer pageable.Free()
		type args struct {
			x, out gpumem.Tensor
			Norm
		}
		good := args{a.take(elem, 2, 16), a.take(elem, 2, 16), Norm{Weight: a.take(elem, 16), Residual: private, Epsilon: 1e-6}}
		fp4 := func(c *args) {
			c.out, c.Scale, c.BlockScales = a.take(dtype.Float4E2M1, 2, 16), 1, a.take(dtype.Uint8, 512)
		}
		nan := float32(math.NaN())
		for _, c := range []struct {
			says  string
			spoil func(*args)
		}{
			{"float16 or bfloat16", func(c *args) { c.x = a.take(dtype.Float32, 2, 16) }},
			{"float16 or bfloat16", func(c *args) { c.x = gpumem.Tensor{} }},
			{"multiple of 8", func(c *args) { c.x = a.take(elem, 2, 12) }},
			{"multiple of 8", func(c *args) { c.x = a.take(elem) }},
			{"multiple of 8", func(c *args) { c.x = a.take(elem, 2, 0) }},
			{"up to 32768", func(c *args) { c.x = a.take(elem, 32_776) }},
			{"multiple of 16", func(c *args) { fp4(c); c.x = a.take(elem, 4, 8) }},
			{"out and Weight", func(c *args) { c.Weight = gpumem.Tensor{} }},
			{"out and Weight", func(c *args) { c.out = gpumem.Tensor{} }},
			{"out holds float16", func(c *args) { c.out = a.take(dtype.Float16, 2, 16) }},
			{"out has the shape", func(c *args) { c.out = a.take(elem, 4, 8) }},
			{"Weight has the shape", func(c *args) { c.Weight = a.take(elem, 8) }},
			{"Bias holds float32", func(c *args) { c.Bias = a.take(dtype.Float32, 16) }},
			{"Residual has the shape", func(c *args) { c.Residual = a.take(elem, 3, 16) }},
			{"Epsilon", func(c *args) { c.Epsilon = 0 }},
			{"Epsilon", func(c *args) { c.Epsilon = nan }},
			{"only an output in FP8", func(c *args) { c.Scale = 2 }},
			{"needs a Scale", func(c *args) { c.out = a.take(dtype.Float8E4M3, 2, 16) }},
			{"needs a Scale", func(c *args) { fp4(c); c.Scale = nan }},
			{"needs a Scale", func(c *args) { fp4(c); c.Scale = 1e-40 }},
			{"needs BlockScales", func(c *args) { fp4(c); c.BlockScales = gpumem.Tensor{} }},
			{"must be 512", func(c *args) { fp4(c); c.BlockScales = a.take(dtype.Uint8, 2) }},
			{"has no BlockScales", func(c *args) { c.BlockScales = a.take(dtype.Uint8, 512) }},
			{"out overlaps x", func(c *args) { c.out = c.x }},
			{"overlaps out", func(c *args) { c.Residual = c.out }},
			{"overlaps x", func(c *args) { c.ResidualOut = c.x }},
			{"out: the tensor does not lie inside", func(c *args) { c.out, c.Residual = private, gpumem.Tensor{} }},
			{"Weight starts 2 bytes past", func(c *args) { c.Weight = must.Get(a.take(elem, 17).Slice(1, 16)) }},
			{"Weight: a kernel cannot reach Host", func(c *args) { c.Weight = must.Get(gpumem.AsTensor(pageable, elem, 16)) }},
		} {
			if bad := good; p.Me == 0 {
				c.spoil(&bad)
				p.Fails(m.AllReduceNorm(p.S, bad.out, bad.x, bad.Norm), nil, c.says)
			}
		}
		p.Fails(m.GatherResidual(p.S, private), nil, "does not lie inside")
		p.Fails(m.GatherResidual(p.S, a.take(dtype.Float32, 8)), nil, "the residual holds float32")
		p.OK(errors.Join(m.AllReduceNorm(p.S, good.out, good.x, good.Norm), p.sumOnce(m), m.Close(p.Ctx)))
	})
}
