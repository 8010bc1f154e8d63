package nccl

import (
	"errors"
	"fmt"
	"slices"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/ranks/libnccl"
)

var reducible = map[dtype.Type]libnccl.DataType{
	dtype.Int8: libnccl.Int8, dtype.Uint8: libnccl.Uint8, dtype.Int32: libnccl.Int32, dtype.Uint32: libnccl.Uint32,
	dtype.Int64: libnccl.Int64, dtype.Uint64: libnccl.Uint64, dtype.Float16: libnccl.Float16, dtype.BFloat16: libnccl.Bfloat16,
	dtype.Float32: libnccl.Float32, dtype.Float64: libnccl.Float64,
	dtype.Float8E4M3: libnccl.Float8e4m3, dtype.Float8E5M2: libnccl.Float8e5m2,
}

// plan is ops that have been checked, with a reference to each tensor's memory.
type plan struct {
	comm      *Comm
	stream    *core.Stream
	refs      []core.Ref
	transfers []libnccl.Transfer
}

func (p *plan) release() {
	for _, ref := range p.refs {
		ref.Release()
	}
}

func (p *plan) addAll(ops []Op) error {
	if err := p.comm.checkStream(p.stream); err != nil {
		return err
	}
	for i, op := range ops {
		if err := p.add(op); err != nil {
			if len(ops) > 1 {
				err = fmt.Errorf("op %d, a %s: %w", i, op.name(), err)
			}
			return err
		}
	}
	if !slices.Equal(p.ownSizes(libnccl.Send), p.ownSizes(libnccl.Recv)) {
		return errors.New("a rank's sends to itself need receives of the same sizes, in the same call")
	}
	return nil
}

func (p *plan) ownSizes(kind libnccl.Kind) (sizes []int) {
	for _, t := range p.transfers {
		if t.Kind == kind && t.Peer == p.comm.info.Rank {
			sizes = append(sizes, t.Count)
		}
	}
	return sizes
}

func (p *plan) add(op Op) (err error) {
	info := p.comm.info
	if op.peer < 0 || op.peer >= info.Size {
		return fmt.Errorf("there is no rank %d among %d", op.peer, info.Size)
	}
	var dst, src core.Ref
	if op.kind != libnccl.Recv {
		if src, err = p.acquire(op.src, core.Read); err != nil {
			return fmt.Errorf("the source: %w", err)
		}
	}
	if op.kind == libnccl.Broadcast && op.peer == info.Rank {
		dst = src // NCCL writes nothing there.
	} else if op.kind != libnccl.Send {
		if dst, err = p.acquire(op.dst, core.Write); err != nil {
			return fmt.Errorf("the destination: %w", err)
		}
	}
	// What is only moved goes as bytes, so that every type can.
	t := libnccl.Transfer{Kind: op.kind, Dst: dst.Addr, Src: src.Addr, Count: max(dst.Size, src.Size), Type: libnccl.Uint8, Peer: op.peer}
	if op.collective() {
		t.Count, err = min(dst.Size, src.Size), p.checkPair(op, dst, src)
	}
	if err == nil && op.reduces() {
		if t.Type, err = p.reductionType(op); err == nil {
			t.Count, t.Op = op.dst.Len(), redOps[op.reduction]
		}
	}
	if err == nil && t.Count > 0 {
		p.transfers = append(p.transfers, t)
	}
	return err
}

func (p *plan) acquire(t gpumem.Tensor, access core.Access) (core.Ref, error) {
	ref, err := core.Handle(t.Buffer()).Buffer().Acquire(p.stream, access)
	if err != nil {
		return ref, err
	}
	if p.refs = append(p.refs, ref); ref.Kind == driver.Host {
		return ref, errors.New("it is host memory, which kernels cannot touch; use GPU or pinned memory")
	}
	return ref, nil
}

// checkPair checks that one side of a collective is a rank's part of the other, or apart from it.
func (p *plan) checkPair(op Op, dst, src core.Ref) error {
	if op.dst.DType() != op.src.DType() {
		return fmt.Errorf("the destination is %v, but the source is %v", op.dst.DType(), op.src.DType())
	}
	parts, index := p.comm.info.Size, p.comm.info.Rank
	whole, part, wholeLen, partLen := dst, src, op.dst.Len(), op.src.Len()
	switch op.kind {
	case libnccl.AllGather:
	case libnccl.ReduceScatter:
		whole, part, wholeLen, partLen = part, whole, partLen, wholeLen
	default:
		parts, index = 1, 0
	}
	overlap := part.Addr < whole.Addr+uintptr(whole.Size) && whole.Addr < part.Addr+uintptr(part.Size)
	switch {
	case wholeLen != parts*partLen:
		return fmt.Errorf("the destination has %d elements and the source %d, but with %d ranks %d go with %d",
			op.dst.Len(), op.src.Len(), p.comm.info.Size, parts*partLen, partLen)
	case whole.Size != parts*part.Size:
		return fmt.Errorf("each rank's %d %v do not fill whole bytes", partLen, op.src.DType())
	case overlap && part.Addr != whole.Addr+uintptr(index*part.Size):
		return errors.New("the source and the destination overlap, but not exactly in this rank's place")
	}
	return nil
}

func (p *plan) reductionType(op Op) (libnccl.DataType, error) {
	elem, known := reducible[op.src.DType()]
	switch version := p.comm.lib.Version; {
	case op.reduction > Average:
		return 0, fmt.Errorf("%v is not a reduction", op.reduction)
	case !known || elem >= libnccl.Float8e4m3 && version < libnccl.SinceFloat8:
		return 0, fmt.Errorf("%w: NCCL %v cannot reduce %v", errors.ErrUnsupported, version, op.src.DType())
	case elem >= libnccl.Float8e4m3 && !p.comm.float8: // NCCL's own refusal would end the communicator.
		return 0, fmt.Errorf("%w: NCCL reduces %v only if every rank's GPU has compute capability 9.0 or more", errors.ErrUnsupported, op.src.DType())
	}
	return elem, nil
}
