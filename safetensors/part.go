package safetensors

import (
	"fmt"
	"io"

	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/ops"
	"github.com/gpumem/gpumem/internal/transfer"
)

// Part is what to load of one tensor. The zero Part is all of it.
type Part struct {
	_            [0]func()
	kind         partKind
	dim          int
	start, count int // for a split: the rank, and the number of ranks
}

type partKind uint8

const (
	partWhole partKind = iota
	partRange
	partSplit
)

// Range is count indexes of a dimension from start, with all of the other dimensions. Dimension -1 is the last.
func Range(dim, start, count int) Part {
	return Part{kind: partRange, dim: dim, start: start, count: count}
}

// Split is one rank's share when a dimension is divided among ranks. If it does not divide evenly, the first ranks get
// one index more, as with numpy.array_split and torch.tensor_split. Dimension -1 is the last.
func Split(dim, rank, ranks int) Part {
	return Part{kind: partSplit, dim: dim, start: rank, count: ranks}
}

// resolve gives the part as a range of a dimension of shape.
func (p Part) resolve(shape []int) (dim, start, count int, err error) {
	if p.dim < -len(shape) || p.dim >= len(shape) {
		return 0, 0, 0, fmt.Errorf("its shape %v has no dimension %d", shape, p.dim)
	}
	dim = (p.dim + len(shape)) % len(shape)
	extent := shape[dim]
	if p.kind == partRange {
		if p.start < 0 || p.count < 0 || p.count > extent-p.start {
			return 0, 0, 0, fmt.Errorf("%d from index %d is outside dimension %d of its shape %v", p.count, p.start, dim, shape)
		}
		return dim, p.start, p.count, nil
	}
	rank, ranks := p.start, p.count
	if rank < 0 || rank >= ranks {
		return 0, 0, 0, fmt.Errorf("there is no rank %d among %d; ranks count from 0", rank, ranks)
	}
	count, longer := extent/ranks, extent%ranks
	start = rank*count + min(rank, longer)
	if rank < longer {
		count++
	}
	return dim, start, count, nil
}

// runs are count stretches of a tensor's data, each width bits long. The first starts at bit first, and each of the
// others pitch bits after the one before.
type runs struct{ first, width, pitch, count int }

// locate gives the shape of a part, and where its bits are.
func (p Part) locate(e *entry) ([]int, runs, error) {
	shape, bits := e.shape(), 8*e.size()
	if p.kind == partWhole {
		return shape, runs{width: bits, pitch: bits, count: 1}, nil
	}
	dim, start, count, err := p.resolve(shape)
	if err != nil {
		return nil, runs{}, err
	}
	var r runs
	if bits > 0 {
		r.count = 1
		for _, extent := range shape[:dim] {
			r.count *= extent
		}
		r.pitch = bits / r.count
		step := r.pitch / shape[dim]
		r.first, r.width = start*step, count*step
	}
	if r.width == r.pitch {
		r = runs{width: bits, pitch: bits, count: 1}
	}
	shape[dim] = count
	return shape, r, nil
}

func (r runs) size() int { return (r.width*r.count + 7) / 8 }

func (r runs) splitsBytes() bool { return (r.first|r.width|r.pitch)%8 != 0 }

// load reads the runs of a tensor that starts at offset. It reads from file if that is not nil and the runs are whole
// bytes, and otherwise from src.
func (r runs) load(dst core.Buffer, src io.ReaderAt, file *transfer.File, offset int64) ops.LoadItem {
	switch {
	case r.splitsBytes():
		return ops.LoadItem{Dst: dst, Src: repacker{r, src, offset}}
	case r.count == 1:
		return ops.LoadItem{Dst: dst, Src: src, File: file, Offset: offset + int64(r.first/8)}
	}
	return ops.LoadItem{Dst: dst, Src: src, File: file, Offset: offset + int64(r.first/8), Width: r.width / 8, Pitch: r.pitch / 8}
}
