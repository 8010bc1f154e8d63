package nccl

import (
	"fmt"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/format/display"
	"github.com/gpumem/gpumem/internal/ranks/libnccl"
)

// Reduction is how the ranks' elements are combined. More may be added.
type Reduction uint8

// The reductions.
const (
	Sum Reduction = iota
	Product
	Max
	Min
	Average
)

var redOps = [...]libnccl.RedOp{Sum: libnccl.Sum, Product: libnccl.Prod, Max: libnccl.Max, Min: libnccl.Min, Average: libnccl.Avg}

// String is "sum", "product", "max", "min" or "average".
func (r Reduction) String() string {
	return display.Enum("Reduction", r, "sum", "product", "max", "min", "average")
}

// Op is one collective or transfer, for [Comm.Queue]. Its tensors are in GPU, pinned or managed memory and have one
// element type, but any shapes. Any type can be moved. NCCL reduces integers of 8, 32 and 64 bits, floats of 16, 32
// and 64 bits, and from 2.24, on compute capability 9.0, Float8E4M3 and Float8E5M2.
type Op struct {
	_         [0]func()
	kind      libnccl.Kind
	dst, src  gpumem.Tensor
	reduction Reduction
	peer      int
}

// AllReduce sets every rank's dst to the reduction of all ranks' src. dst may be src.
func AllReduce(dst, src gpumem.Tensor, r Reduction) Op {
	return Op{kind: libnccl.AllReduce, dst: dst, src: src, reduction: r}
}

// AllGather sets every rank's dst to all ranks' src, in their order. src may be this rank's part of dst.
func AllGather(dst, src gpumem.Tensor) Op { return Op{kind: libnccl.AllGather, dst: dst, src: src} }

// ReduceScatter reduces all ranks' src, and sets each rank's dst to its equal part. dst may be that part of src.
func ReduceScatter(dst, src gpumem.Tensor, r Reduction) Op {
	return Op{kind: libnccl.ReduceScatter, dst: dst, src: src, reduction: r}
}

// Broadcast sets t on every other rank to root's.
func Broadcast(t gpumem.Tensor, root int) Op {
	return Op{kind: libnccl.Broadcast, dst: t, src: t, peer: root}
}

// Send gives src to peer's matching [Recv], which has as many bytes. It can hold up its stream until then, so ranks
// that send to each other, or to themselves, queue the send and the receive together.
func Send(src gpumem.Tensor, peer int) Op { return Op{kind: libnccl.Send, src: src, peer: peer} }

// Recv sets dst from peer's matching [Send].
func Recv(dst gpumem.Tensor, peer int) Op { return Op{kind: libnccl.Recv, dst: dst, peer: peer} }

func (op Op) name() string {
	return [...]string{"all-reduce", "all-gather", "reduce-scatter", "broadcast", "send", "receive"}[op.kind]
}

func (op Op) reduces() bool { return op.kind == libnccl.AllReduce || op.kind == libnccl.ReduceScatter }

func (op Op) collective() bool { return op.kind != libnccl.Send && op.kind != libnccl.Recv }

// signature is what all ranks must have alike in a collective.
func (op Op) signature() string {
	text := fmt.Sprintf("%s of %d %v", op.name(), op.src.Len(), op.src.DType())
	switch {
	case op.reduces():
		text += fmt.Sprintf(" (%v)", op.reduction)
	case op.kind == libnccl.Broadcast:
		text += fmt.Sprintf(" from rank %d", op.peer)
	}
	return text
}
