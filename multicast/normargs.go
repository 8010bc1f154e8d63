package multicast

import (
	"cmp"
	"errors"
	"fmt"
	"math"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/kernels"
)

// normArgs is the acquired memory of a norm. What is absent has no bytes.
type normArgs struct {
	x, out, scales                      operand
	weight, bias, residual, residualOut core.Ref
}

func absent(t gpumem.Tensor) bool { return !t.DType().Valid() }

func (w *work) normArgsOf(out, x gpumem.Tensor, norm *Norm) (args normArgs, err error) {
	if err := checkNorm(out, x, norm); err != nil {
		return args, err
	}
	var spans spanList
	shared := func(name string, t gpumem.Tensor, access core.Access) operand {
		if err != nil || absent(t) {
			return operand{home: args.x.home}
		}
		o, failure := w.operandOf(t, access)
		if err = named(name, failure); err == nil {
			err = spans.add(span{name, o.ownBlock().Start, o.size, access})
		}
		return o
	}
	private := func(name string, t gpumem.Tensor, access core.Access) (ref core.Ref) {
		if err != nil || absent(t) {
			return ref
		}
		if ref, err = w.acquire(core.Handle(t.Buffer()).Buffer(), access); err == nil && ref.Kind == driver.Host {
			err = errors.New("a kernel cannot reach Host memory; use a GPU, Pinned or Managed tensor")
		}
		if err = named(name, err); err == nil {
			err = spans.add(span{name, ref.Addr, ref.Size, access})
		}
		return ref
	}
	args.x = shared("x", x, core.Read)
	args.out, args.scales = shared("out", out, core.Write), shared("BlockScales", norm.BlockScales, core.Write)
	args.weight, args.bias = private("Weight", norm.Weight, core.Read), private("Bias", norm.Bias, core.Read)
	args.residual = private("Residual", norm.Residual, core.Read)
	if absent(norm.ResidualOut) {
		args.residualOut = private("Residual", norm.Residual, core.Write)
	} else {
		args.residualOut = private("ResidualOut", norm.ResidualOut, core.Write)
	}
	return args, err
}

func named(name string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: %w", name, err)
}

func checkNorm(out, x gpumem.Tensor, norm *Norm) error {
	multiple, quantised := kernels.NormLanes, out.DType() == dtype.Float8E4M3 || out.DType() == dtype.Float4E2M1
	if out.DType() == dtype.Float4E2M1 {
		multiple = kernels.ScaleGroup
	}
	if err := checkTokens("x", x, multiple); err != nil {
		return err
	}
	switch {
	case absent(out) || absent(norm.Weight):
		return errors.New("out and Weight are both needed, and one is the zero Tensor")
	case !quantised && out.DType() != x.DType():
		return fmt.Errorf("out holds %v; it must hold %v like x, %v or %v", out.DType(), x.DType(), dtype.Float8E4M3, dtype.Float4E2M1)
	case !positive(norm.Epsilon):
		return fmt.Errorf("the Epsilon of %v must be positive and finite, such as 1e-6", norm.Epsilon)
	case quantised && (!positive(norm.Scale) || !positive(1/norm.Scale)):
		return fmt.Errorf("an output of %v needs a Scale that is positive and finite, and whose inverse is; it is %v", out.DType(), norm.Scale)
	case !quantised && norm.Scale != 0 && norm.Scale != 1:
		return fmt.Errorf("a Scale of %v was given, but only an output in FP8 or FP4 is scaled", norm.Scale)
	}
	hidden := x.Dim(-1)
	return cmp.Or(
		checkLike("out", out, out.DType(), x.Len(), hidden),
		checkLike("Weight", norm.Weight, x.DType(), hidden, hidden), checkLike("Bias", norm.Bias, x.DType(), hidden, hidden),
		checkLike("Residual", norm.Residual, x.DType(), x.Len(), hidden), checkLike("ResidualOut", norm.ResidualOut, x.DType(), x.Len(), hidden),
		checkBlockScales(norm.BlockScales, out.DType(), BlockScalesLen(x.Len()/hidden, hidden)))
}

func positive(x float32) bool { return x > 0 && x <= math.MaxFloat32 }

func checkTokens(name string, x gpumem.Tensor, multiple int) error {
	switch {
	case !kernels.CanNorm(x.DType()):
		return fmt.Errorf("%s holds %v; a norm is of float16 or bfloat16", name, x.DType())
	case x.Rank() == 0 || x.Dim(-1) == 0 || x.Dim(-1)%multiple != 0 || x.Dim(-1) > kernels.MostHidden:
		return fmt.Errorf("%s has the shape %v; its last dimension must be a multiple of %d, from that up to %d",
			name, x.Shape(), multiple, kernels.MostHidden)
	case x.Len()/x.Dim(-1) > math.MaxInt32:
		return fmt.Errorf("%s has the shape %v, which is more than %d tokens", name, x.Shape(), math.MaxInt32)
	}
	return nil
}

func checkLike(name string, t gpumem.Tensor, elem dtype.Type, count, hidden int) error {
	switch {
	case absent(t):
		return nil
	case t.DType() != elem:
		return fmt.Errorf("%s holds %v, and x holds %v", name, t.DType(), elem)
	case t.Rank() == 0 || t.Len() != count || t.Dim(-1) != hidden:
		return fmt.Errorf("%s has the shape %v; it must have %d elements, with %d in its last dimension", name, t.Shape(), count, hidden)
	}
	return nil
}

func checkBlockScales(scales gpumem.Tensor, outElem dtype.Type, count int) error {
	switch {
	case outElem != dtype.Float4E2M1 && absent(scales):
		return nil
	case outElem != dtype.Float4E2M1:
		return fmt.Errorf("an output of %v has no BlockScales; leave them out", outElem)
	case absent(scales):
		return fmt.Errorf("an output in FP4 needs BlockScales, of %d elements", count)
	case scales.DType() != dtype.Float8E4M3 && scales.DType() != dtype.Uint8 || scales.Len() != count:
		return fmt.Errorf("the BlockScales are %d of %v; they must be %d (see BlockScalesLen) of %v or %v",
			scales.Len(), scales.DType(), count, dtype.Float8E4M3, dtype.Uint8)
	}
	return nil
}

// span is the memory of one argument.
type span struct {
	name   string
	addr   uintptr
	size   int
	access core.Access
}

type spanList struct {
	spans [7]span
	count int
}

// add refuses memory that is not aligned, or that overlaps another argument's where either is written.
func (l *spanList) add(s span) error {
	if s.size > 0 && s.addr%kernels.VectorSize != 0 {
		return fmt.Errorf("%s starts %d bytes past a multiple of %d; every tensor must start on one", s.name, s.addr%kernels.VectorSize, kernels.VectorSize)
	}
	for _, other := range l.spans[:l.count] {
		overlap := max(s.addr, other.addr) < min(s.addr+uintptr(s.size), other.addr+uintptr(other.size))
		inPlace := other.name == "Residual" && s.addr == other.addr // Only the residual's result comes after it.
		if overlap && !inPlace && (s.access == core.Write || other.access == core.Write) {
			return fmt.Errorf("%s overlaps %s; give each memory of its own", s.name, other.name)
		}
	}
	l.spans[l.count] = s
	l.count++
	return nil
}
