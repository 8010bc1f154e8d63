package kernels

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"

	"github.com/gpumem/gpumem/dtype"
)

// residualUse says whether there is a residual, and where the sum goes.
type residualUse string

const (
	noResidual residualUse = ""
	inPlace    residualUse = "inPlace"
	apart      residualUse = "apart"
	onlyOut    residualUse = "onlyOut"
)

var (
	residualUses = []residualUse{noResidual, inPlace, apart, onlyOut}
	normable     = []dtype.Type{dtype.Float16, dtype.BFloat16}
)

type normCase struct {
	elem, out                     dtype.Type
	schedule                      schedule
	oneShot, bias                 bool
	residual                      residualUse
	hidden, tokens, ranks, blocks int
	multiplier                    float32 // 0 for a usual one
	// alter changes the inputs, which start as normal numbers.
	alter func(*normInputs)
}

type normInputs struct {
	x                      [][]byte
	residual, weight, bias []byte
	epsilon, multiplier    float32
}

// normals has a prime length, so that no two tokens are alike.
var normals = sync.OnceValue(func() map[dtype.Type][]byte {
	random, values := rand.New(rand.NewPCG(1, 2)), make([]float32, 100_003)
	for i := range values {
		values[i] = float32(random.NormFloat64())
	}
	byType := map[dtype.Type][]byte{}
	for _, elem := range summable {
		byType[elem] = encode(elem, values)
	}
	return byType
})

func normalParts(elem dtype.Type, parts, count int) (list [][]byte) {
	pool, width := normals()[elem], elem.Bits()/8
	for part := range parts {
		data := make([]byte, count*width)
		for done := copy(data, pool[part*1009*width:]); done < len(data); {
			done += copy(data[done:], pool)
		}
		list = append(list, data)
	}
	return list
}

func (c normCase) inputs(ranks int) *normInputs {
	rows, row := normalParts(c.elem, ranks+1, c.tokens*c.hidden), normalParts(c.elem, ranks+3, c.hidden)[ranks+1:]
	in := &normInputs{x: rows[:ranks], residual: rows[ranks], weight: row[0], bias: row[1], epsilon: 1e-5, multiplier: cmp.Or(c.multiplier, 1/0.03)}
	if c.alter != nil {
		c.alter(in)
	}
	return in
}

// tokensOf is the run that a rank does.
func (c normCase) tokensOf(rank, ranks int) (first, end int) {
	if c.oneShot {
		return 0, c.tokens
	}
	return rank * c.tokens / ranks, (rank + 1) * c.tokens / ranks
}

func (c normCase) prepare(m *team) step {
	in := c.inputs(m.ranks)
	all := Norm{Elem: c.elem, OutElem: c.out, Hidden: c.hidden, Epsilon: in.epsilon, Multiplier: in.multiplier}
	all.X, all.Out = m.share("x", 0, in.x...), m.shareCopies("out", filled(c.tokens*c.hidden*c.out.Bits()/8))
	all.Weight = m.share("weight", 0, in.weight).Start
	if c.bias {
		all.Bias = m.share("bias", 0, in.bias).Start
	}
	if c.out == dtype.Float4E2M1 {
		all.Scales = m.shareCopies("scales", filled(ScalesSize(c.tokens, c.hidden)))
	}
	var residual, residualOut Blocks
	switch c.residual {
	case inPlace:
		residual = m.shareCopies("residual out", in.residual)
		residualOut = residual
	case apart:
		residual = m.shareCopies("residual", in.residual)
		fallthrough
	case onlyOut:
		residualOut = m.shareCopies("residual out", filled(len(in.residual)))
	}
	return func(rank int, b Barrier) Call {
		n := all
		n.First, n.End = c.tokensOf(rank, m.ranks)
		n.Residual, n.ResidualOut = residual.of(rank), residualOut.of(rank)
		if c.oneShot {
			n.Out, n.Scales = Blocks{Start: n.Out.of(rank), Ranks: 1}, Blocks{Start: n.Scales.of(rank), Ranks: 1}
		}
		return m.Norm(&n, m.mostBlocks(c.blocks), b)
	}
}

func (c normCase) test(t *testing.T) {
	if c.out == dtype.Float4E2M1 && c.hidden%ScaleGroup != 0 {
		return
	}
	name := fmt.Sprintf("%v>%v,%dx%d,%s,oneShot:%t,ranks:%d,blocks:%d,residual:%s,bias:%t,multiplier:%v",
		c.elem, c.out, c.tokens, c.hidden, c.schedule, c.oneShot, c.ranks, c.blocks, c.residual, c.bias, c.multiplier)
	t.Run(name, func(t *testing.T) {
		c.check(t, onKernelAndTwin(t, func(f *fixture) results {
			m := f.team(c.schedule, c.ranks)
			m.run(c.prepare(m))
			return m.results()
		}))
	})
}

// normKinds has each type with each output, in one shot and in two.
func normKinds(s schedule) (cases []normCase) {
	for _, elem := range normable {
		for _, out := range []dtype.Type{elem, dtype.Float8E4M3, dtype.Float4E2M1} {
			cases = append(cases, normCase{elem: elem, out: out, schedule: s}, normCase{elem: elem, out: out, schedule: s, oneShot: true})
		}
	}
	return cases
}

func TestNormWithEachResidualAndBias(t *testing.T) {
	for _, c := range normKinds(together) {
		c.hidden, c.tokens, c.ranks, c.blocks = 272, 7, 2, 3
		for _, c.residual = range residualUses {
			for _, c.bias = range []bool{false, true} {
				c.test(t)
			}
		}
	}
}

// Ranks and blocks come both more and fewer than tokens. Beyond 8,192 elements, a thread has 2, 3 or 4 vectors.
func TestNormOfEachShape(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 4))
	for _, shape := range []struct {
		hidden int
		tokens []int
	}{
		{8, []int{1, 33, 129}}, {16, []int{1, 32, 128, 257}}, {264, []int{2, 31, 130}}, {80, []int{127, 129}}, {2880, []int{1, 33}},
		{7168, []int{4}}, {8192, []int{3}}, {8200, []int{5}}, {8208, []int{5}}, {20_496, []int{1}}, {MostHidden, []int{3}},
	} {
		for i, c := range normKinds(together) {
			for _, c.tokens = range shape.tokens {
				c.hidden, c.ranks, c.blocks = shape.hidden, 2+random.IntN(mostStreams-1), 1<<random.IntN(6)
				c.residual, c.bias = residualUses[random.IntN(len(residualUses))], random.IntN(2) == 0
				if c.oneShot && c.tokens*c.hidden > 20_000 { // Each rank's twin reads every rank's tokens.
					c.ranks = 2 + c.ranks%2
				}
				if !testing.Short() || (i+c.tokens)%3 == 0 {
					c.test(t)
				}
			}
		}
	}
}

func TestNormOfManyTokensWithNoBarrier(t *testing.T) {
	for _, c := range []normCase{
		{elem: dtype.BFloat16, out: dtype.Float4E2M1, hidden: 8208, tokens: 129, ranks: 2, blocks: 40, residual: inPlace},
		{elem: dtype.Float16, out: dtype.Float16, hidden: 2880, tokens: 129, ranks: 1, blocks: 129, residual: apart, bias: true},
		{elem: dtype.Float16, out: dtype.Float8E4M3, hidden: 264, tokens: 33, ranks: 9, blocks: 1},
	} {
		c.schedule = unguarded
		c.test(t)
	}
}

// The multipliers make FP8 saturate or vanish, and with it the scales of FP4.
func TestNormOfSpecialTokens(t *testing.T) {
	const hidden = 48
	for _, c := range normKinds(together) {
		p, inf := precisions[c.elem], float32(math.Inf(1))
		least := float32(math.Ldexp(1, p.leastExponent-p.fractionBits))
		tokens := [][]float32{{float32(math.NaN())}, {inf}, {-inf, inf}, {float32(p.largest)}, {float32(p.largest / 4)}}
		for _, value := range []float32{0, float32(math.Copysign(0, -1)), least, -5 * least, 1e-3} {
			tokens = append(tokens, slices.Repeat([]float32{value}, hidden))
		}
		c.hidden, c.tokens, c.ranks, c.blocks, c.residual, c.bias = hidden, len(tokens), 2, 2, inPlace, c.oneShot
		c.alter = func(in *normInputs) {
			for _, rows := range append(in.x[:2:2], in.residual) {
				for token, values := range tokens {
					copy(rows[token*hidden*2:], encode(c.elem, values))
				}
			}
		}
		for _, c.multiplier = range []float32{1, 1e-38, 3e38} {
			if c.out != c.elem || c.multiplier == 1 {
				c.test(t)
			}
		}
	}
}

// A token of ones gives its weights, so this takes every 16-bit value through each conversion, ties included.
func TestNormOfEveryWeight(t *testing.T) {
	for _, c := range normKinds(unguarded) {
		sign := 0
		if c.oneShot { // With one rank there is no other difference.
			sign = 1 << 15
		}
		c.hidden, c.tokens, c.ranks, c.blocks = MostHidden, 1, 1, 1
		c.alter = func(in *normInputs) {
			in.x[0], in.epsilon = slices.Repeat(encode(c.elem, []float32{1}), c.hidden), 0x1p-40
			for i := range c.hidden { // The step spreads a group over two octaves.
				binary.LittleEndian.PutUint16(in.weight[2*i:], uint16(sign|i*(1<<precisions[c.elem].fractionBits/8+1)%c.hidden))
			}
		}
		for _, c.multiplier = range []float32{1, 1 / 3.0} {
			if c.out != c.elem || c.multiplier == 1 {
				c.test(t)
			}
		}
	}
}
