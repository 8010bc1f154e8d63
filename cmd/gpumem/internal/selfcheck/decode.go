package selfcheck

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/multicast"
)

// These are the collectives of a decoding step. Like the others, they clean up only after success.

func barrierPath(m *multicast.Memory) string {
	return fmt.Sprintf("%v; barriers: %v", m.Info().Path, m.Info().Barrier)
}

// replayCheck launches a captured sum twice, with a plain one in between.
func replayCheck(w *worker) (path, detail string, err error) {
	m, x, err := multicast.AllocTensor(w.ctx, w.g, w.dev, dtype.Float32, []int{elements})
	if err != nil {
		return "", "", err
	}
	path = barrierPath(m)
	sum := func() error { return m.AllReduce(w.s, x) }
	graph, err := w.s.Capture(sum)
	if errors.Is(err, gpumem.ErrCapturing) { // The CPU does this GPU's waiting.
		return path, "", cmp.Or(m.Close(w.ctx), fmt.Errorf("%w: %w", errors.ErrUnsupported, err))
	} else if err != nil {
		return path, "", err
	}
	launch := func() error { return graph.Launch(w.s) }
	for round, queue := range []func() error{launch, sum, launch} {
		if err := w.collective(fmt.Sprint("all-reduce ", round+1), x, round, queue, total); err != nil {
			return path, "", err
		}
	}
	return path, w.across("an all-reduce replayed from a graph, before and after a plain one"), errors.Join(graph.Close(), m.Close(w.ctx))
}

// normCheck has a few tokens, which flags do in one shot, and many, which the ranks always divide.
func normCheck(w *worker) (path, detail string, err error) {
	const fewTokens, manyTokens, hidden = 3, 131, 2056
	m, all, err := multicast.AllocTensor(w.ctx, w.g, w.dev, dtype.BFloat16, []int{4 * manyTokens, hidden})
	if err != nil {
		return "", "", err
	}
	path = barrierPath(m)
	for _, tokens := range []int{fewTokens, manyTokens} {
		if err := w.norm(m, all, tokens); err != nil {
			return path, "", fmt.Errorf("%d tokens: %w", tokens, err)
		}
	}
	return path, w.across(fmt.Sprintf("sum, residual and norm of %d and %d tokens of bfloat16", fewTokens, manyTokens)), m.Close(w.ctx)
}

// norm has an exact result. The residual brings each token to ±1 and ±7 in turn, whose root mean square is 5, and the weights are
// multiples of 5.
func (w *worker) norm(m *multicast.Memory, all gpumem.Tensor, tokens int) error {
	hidden, size := all.Dim(1), w.g.Size()
	updated := func(i int) float32 { return []float32{1, 7, -1, 7, 1, -7}[i%6] }
	gain := func(i int) float32 { return float32(1 + i%hidden%13) }
	residualAt := func(i int) float32 {
		rest := updated(i)
		for rank := range size {
			rest -= pattern(rank, size, 0, i)
		}
		return rest
	}
	x, xErr := all.Slice(0, tokens)
	out, outErr := all.Slice(tokens, tokens)
	residual, residualErr := all.Slice(2*tokens, tokens)
	weight, weightErr := all.At(3 * tokens)
	if err := cmp.Or(xErr, outErr, residualErr, weightErr); err != nil {
		return err
	}
	err := cmp.Or(w.set(x, func(i int) float32 { return pattern(w.g.Rank(), size, 0, i) }), w.set(residual, residualAt),
		w.set(weight, func(i int) float32 { return 5 * gain(i) }))
	if err == nil {
		err = m.AllReduceNorm(w.s, out, x, multicast.Norm{Weight: weight, Residual: residual, Epsilon: 1e-6})
	}
	if err == nil {
		err = m.GatherResidual(w.s, residual)
	}
	if err != nil {
		return err
	}
	return cmp.Or(w.holds("the norm", out, func(i int) float32 { return updated(i) * gain(i) }), w.holds("the residual", residual, updated))
}
