package multicast

import (
	"errors"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/kernels"
)

// operand is a tensor that lies at the same place in every rank's block.
type operand struct {
	home         *region
	offset, size int
}

var errOutside = errors.New("the tensor does not lie inside this rank's block; copy it into a view of Local")

// operandOf acquires x, which may lie in any memory of the group.
func (w *work) operandOf(x gpumem.Tensor, access core.Access) (operand, error) {
	ref, err := w.acquire(core.Handle(x.Buffer()).Buffer(), access)
	if err != nil || ref.Size == 0 {
		return operand{home: w.region}, err
	}
	if o, inside := w.locate(ref); inside {
		return o, nil
	}
	for other := range w.g.Attached().Range {
		if home, isRegion := other.(*region); isRegion && home.dev == w.dev {
			if o, inside := home.locate(ref); inside {
				_, err := w.acquire(home.owner, core.Write) // x may be a user buffer, which has an entry of its own.
				return o, err
			}
		}
	}
	return operand{}, errOutside
}

func (r *region) locate(ref core.Ref) (o operand, inside bool) {
	offset := int(ref.Addr - r.block(r.rank))
	return operand{r, offset, ref.Size}, offset >= 0 && offset <= r.size-ref.Size
}

func (o operand) blocks() kernels.Blocks { return o.home.blocksAt(o.offset) }

func (r *region) blocksAt(offset int) kernels.Blocks {
	return kernels.Blocks{Start: r.base + uintptr(offset), Stride: r.stride, Ranks: r.ranks, Switch: r.info.Path == Switch}
}

// ownBlock is blocks for a kernel that writes only to this rank.
func (o operand) ownBlock() kernels.Blocks {
	return kernels.Blocks{Start: o.home.block(o.home.rank) + uintptr(o.offset), Stride: o.home.stride, Ranks: 1}
}

// callOn describes an operation on the operand of x.
func (o operand) callOn(op operation, x gpumem.Tensor) call {
	return call{op: op, elem: x.DType(), count: x.Len(), offset: o.offset, size: o.size, rest: o.home.id}
}
