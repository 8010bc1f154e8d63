package multicast

import (
	"math"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/kernels"
)

// Norm is the rest of the arguments of [Memory.AllReduceNorm]. Weight and Epsilon are needed. Its tensors have the type of
// x and may be any memory of the device, unless it says otherwise.
type Norm struct {
	// Weight and Bias have an element for each of a token's.
	Weight, Bias gpumem.Tensor
	// Residual, of the shape of x, is added to the sum. The result goes to ResidualOut if there is one, and else to Residual.
	Residual, ResidualOut gpumem.Tensor
	// BlockScales receives the scales of an output in FP4, and lies where an output may. It has [BlockScalesLen] elements of
	// dtype.Float8E4M3 or dtype.Uint8.
	BlockScales gpumem.Tensor
	// Epsilon is added to the mean of the squares.
	Epsilon float32
	// Scale is needed for an output in FP8 or FP4, which holds the result divided by it.
	Scale float32

	_ [0]func()
}

// BlockScalesLen is the length of [Norm.BlockScales] for some tokens of hidden elements each.
func BlockScalesLen(tokens, hidden int) int {
	return kernels.ScalesSize(max(tokens, 0), max(hidden, 0))
}

// AllReduceNorm queues, as one kernel, the sum of x over the ranks, the addition of a residual, and RMSNorm. It writes the
// same bits to out on every rank, and leaves x as it is. For each token:
//
//	sum = x summed over the ranks, rounded; then sum + Residual, rounded
//	out = sum / sqrt(mean(sum²) + Epsilon) * Weight + Bias
//
// x holds float16 or bfloat16. Its last dimension, a token, is a multiple of 8 (16 for FP4) up to 32,768. out has its shape,
// and its type, dtype.Float8E4M3 or dtype.Float4E2M1. Both lie where the x of [Memory.AllReduce] may, and every tensor starts
// at a multiple of 16 bytes.
//
// Above [Info.OneShotLimit] bytes of x, each rank does a run of the tokens, and reads and writes only those rows of its
// residual. The next call of the same shape needs no more. For any other use, call [Memory.GatherResidual].
func (m *Memory) AllReduceNorm(s *gpumem.Stream, out, x gpumem.Tensor, norm Norm) error {
	var w work
	err := w.begin(m, s)
	if err == nil {
		defer w.end()
		err = w.norm(out, x, &norm)
	}
	return fail(opNorm.String(), err)
}

func (w *work) norm(out, x gpumem.Tensor, norm *Norm) error {
	args, err := w.normArgsOf(out, x, norm)
	if err != nil {
		return err
	}
	hidden := x.Dim(-1)
	tokens := x.Len() / hidden
	n := kernels.Norm{
		Elem: x.DType(), OutElem: out.DType(), Hidden: hidden, End: tokens, Epsilon: norm.Epsilon,
		X: wholeSums(args.x.blocks()), Out: args.out.ownBlock(), Scales: args.scales.ownBlock(),
		Residual: args.residual.Addr, ResidualOut: args.residualOut.Addr, Weight: args.weight.Addr, Bias: args.bias.Addr,
	}
	if n.OutElem != n.Elem {
		n.Multiplier = 1 / norm.Scale
	}
	most := tokens
	if args.x.size > w.info.OneShotLimit {
		n.First, n.End, most = w.ownTokens(tokens)
		n.X, n.Out, n.Scales = args.x.blocks(), args.out.blocks(), args.scales.blocks()
		n.X.Switch = n.X.Switch && n.Out.Switch && n.Scales.Switch
	}
	c := args.x.callOn(opNorm, x)
	c.rest = hash(c.rest, hidden, int(n.OutElem), int(args.out.home.id), args.out.offset, int(args.scales.home.id), args.scales.offset,
		int(math.Float32bits(n.Epsilon)), int(math.Float32bits(n.Multiplier)), min(args.residual.Size, 1), min(args.bias.Size, 1))
	return w.collective(c, func(b kernels.Barrier) kernels.Call {
		if b.Area != 0 {
			return w.kernels.Norm(&n, min(most, w.mostBlocks), b)
		}
		return w.kernels.Norm(&n, min(most, kernels.NormBlocks(hidden, w.dev.Info().Multiprocessors)), b)
	})
}

// ownTokens is this rank's run, and the length of the longest. The first ranks get what does not divide.
func (r *region) ownTokens(tokens int) (first, end, most int) {
	start := func(rank int) int { return rank*(tokens/r.ranks) + min(rank, tokens%r.ranks) }
	return start(r.rank), start(r.rank + 1), start(1)
}

// GatherResidual makes every row of a residual right on every rank, after [Memory.AllReduceNorm] on this Memory. For this
// the residual lies where an x may. Up to [Info.OneShotLimit] bytes there is nothing to queue.
func (m *Memory) GatherResidual(s *gpumem.Stream, residual gpumem.Tensor) error {
	var w work
	err := w.begin(m, s)
	if err == nil {
		defer w.end()
		err = w.gatherResidual(residual)
	}
	return fail(opGatherResidual.String(), err)
}

func (w *work) gatherResidual(residual gpumem.Tensor) error {
	o, err := w.operandOf(residual, core.Write)
	if err == nil {
		err = checkTokens("the residual", residual, kernels.NormLanes)
	}
	if err != nil || w.ranks == 1 || o.size <= w.info.OneShotLimit {
		return err
	}
	hidden := residual.Dim(-1)
	tokens := residual.Len() / hidden
	first, end, most := w.ownTokens(tokens)
	c, row := o.callOn(opGatherResidual, residual), o.size/tokens
	c.rest = hash(c.rest, hidden)
	return w.collective(c, func(b kernels.Barrier) kernels.Call {
		return w.kernels.Spread(w.grid(most*row, b), o.blocks().At(first*row), (end-first)*row, w.rank, 1, b)
	})
}
