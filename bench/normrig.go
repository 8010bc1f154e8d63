package main

import (
	"cmp"
	"errors"
	"fmt"
	"hash/crc32"
	"math"
	"slices"
	"unsafe"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/kernels"
	"github.com/gpumem/gpumem/internal/ops"
	"github.com/gpumem/gpumem/multicast"
)

// normPeriod is the tokens after which inputs repeat, which keeps the reference small. No rank's share is a multiple of it.
const normPeriod = 37

// normRig is one rank's tensors for a sum, a residual and a norm.
type normRig struct {
	*member
	x, out, residual, weight gpumem.Tensor
	tokens                   int
	inputs, residuals        []dtype.BF16 // of one period
}

// normStep is fused or apart.
type normStep func(out, x gpumem.Tensor) error

func (d decode) normTeam(ranks, tokens int) team {
	return team{ranks, (3*tokens + 1) * d.hidden, multicast.Flags}
}

func (m *member) newNormRig(tokens int) (*normRig, error) {
	t, err := m.tensors(m.hidden, tokens, tokens, tokens, 1)
	if err != nil {
		return nil, err
	}
	count := min(tokens, normPeriod) * m.hidden
	n := &normRig{m, t[0], t[1], t[2], t[3], tokens, inputValues(m.g.Rank(), count, 1), inputValues(residualSource, count, 1)}
	return n, gpumem.Upload(m.ctx, m.s, n.weight, inputValues(weightSource, m.hidden, 1))
}

func (n *normRig) fused(out, x gpumem.Tensor) error {
	return n.m.AllReduceNorm(n.s, out, x, multicast.Norm{Weight: n.weight, Residual: n.residual, Epsilon: normEpsilon})
}

// apart is AllReduce and then the fused kernel on this rank's block alone, with no barrier and a block for each token.
func (n *normRig) apart(out, x gpumem.Tensor) error {
	if err := n.m.AllReduce(n.s, x); err != nil {
		return err
	}
	from, xErr := x.Ptr(n.s)
	to, outErr := out.Ptr(n.s)
	residual, residualErr := n.residual.Ptr(n.s)
	weight, weightErr := n.weight.Ptr(n.s)
	if err := errors.Join(xErr, outErr, residualErr, weightErr); err != nil {
		return err
	}
	blocks := min(n.tokens, kernels.NormBlocks(n.hidden, (*core.Device)(n.dev).Info().Multiprocessors))
	call := collectivesOf(n.dev).Norm(&kernels.Norm{
		Elem: dtype.BFloat16, OutElem: dtype.BFloat16, Hidden: n.hidden, End: n.tokens, Epsilon: normEpsilon,
		X: kernels.Blocks{Start: from, Ranks: 1}, Out: kernels.Blocks{Start: to, Ranks: 1},
		Residual: residual, ResidualOut: residual, Weight: weight,
	}, blocks, kernels.Barrier{})
	return ops.LaunchBuiltin((*core.Stream)(n.s), call.Kernel, call.Shape, call.Args()...)
}

// collectivesOf is the generation of kernels that multicast memory uses on a device.
func collectivesOf(dev *gpumem.Device) *kernels.Collectives {
	if info := (*core.Device)(dev).Info(); info.ComputeMajor >= 9 && info.Driver != "12.0" && info.Driver != "12.1" {
		return kernels.Hopper()
	}
	return kernels.Portable()
}

// reset clears the output too, so that an earlier one cannot pass for the next.
func (n *normRig) reset() error {
	return errors.Join(n.tile(n.x, n.inputs), n.tile(n.residual, n.residuals), n.out.Buffer().Fill(n.s, 0))
}

// tile uploads one period, and doubles it on the device.
func (n *normRig) tile(t gpumem.Tensor, period []dtype.BF16) error {
	done := len(period) / n.hidden
	first, err := t.Slice(0, done)
	if err == nil {
		err = gpumem.Upload(n.ctx, n.s, first, period)
	}
	for ; done < n.tokens && err == nil; done *= 2 {
		err = t.CopyBlock(n.s, t, gpumem.Block{DstStart: done, Count: min(done, n.tokens-done)})
	}
	return err
}

// accuracy is how all ranks' outputs compare with the reference, and how many differ from rank 0's in any bit.
type accuracy struct {
	worst      float64
	otherRanks int
}

func (a accuracy) err() error {
	if a.worst <= mostRounding && a.otherRanks == 0 {
		return nil
	}
	return fmt.Errorf("the norm is off by %g units in the last place, and %d ranks differ from the first", a.worst, a.otherRanks)
}

// check runs one step on fresh inputs. want is the reference for one period.
func (n *normRig) check(step normStep, want []float64) (a accuracy, err error) {
	if err := errors.Join(n.reset(), step(n.out, n.x)); err != nil {
		return a, err
	}
	var own struct {
		Worst    float64
		Checksum uint32
	}
	got, seen := make([]dtype.BF16, len(want)), []dtype.BF16(nil)
	for first := 0; first < n.tokens; first += normPeriod {
		part, err := n.out.Slice(first, min(normPeriod, n.tokens-first))
		if err != nil {
			return a, err
		}
		got = got[:part.Len()]
		if err := gpumem.Download(n.ctx, n.s, got, part); err != nil {
			return a, err
		}
		if !slices.Equal(got, seen) {
			own.Worst, seen = max(own.Worst, worstError(got, want)), slices.Clone(got)
		}
		own.Checksum = crc32.Update(own.Checksum, crc32.IEEETable, unsafe.Slice((*byte)(unsafe.Pointer(&got[0])), 2*len(got)))
	}
	if !(own.Worst <= math.MaxFloat64) {
		return a, errors.New("the norm is not finite")
	}
	all, err := gatherFrom(n.member, own)
	for _, theirs := range all {
		if a.worst = max(a.worst, theirs.Worst); theirs.Checksum != all[0].Checksum {
			a.otherRanks++
		}
	}
	return a, err
}

// timeSteps checks a step, and then times a graph of them. As in a model, each takes the output of the last, so the values
// stay finite.
func (n *normRig) timeSteps(step normStep, want []float64, calls int) (timing, error) {
	t := timing{info: n.m.Info()}
	a, err := n.check(step, want)
	if err = cmp.Or(err, a.err()); err != nil {
		return t, err
	}
	turns := [2]gpumem.Tensor{n.x, n.out}
	t.microseconds, err = n.timeGraph(calls, n.reset, inARow(calls, func(i int) error { return step(turns[1-i%2], turns[i%2]) }))
	return t, err
}
