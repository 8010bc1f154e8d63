package ops

import (
	"time"

	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/kernels"
	"github.com/gpumem/gpumem/internal/transfer"
)

const (
	// inBlocks and outBlocks are the grids for rows that cross the link to the GPU and from it. They keep the link busy
	// and leave most of the GPU to other kernels. Writes need fewer, and more of them hold up the reads of a copy the other way.
	inBlocks, outBlocks = 32, 16
	// blocksPerMultiprocessor is the grid for rows that stay in the GPU.
	blocksPerMultiprocessor = 4
	// fullRow is the bytes that a warp has in flight. Shorter rows need more warps to keep the link busy.
	fullRow = 2048
	// leastStack is the layers from which one 2-D copy costs less than a copy for each in a driver's batch.
	leastStack = 4
)

// rowGroup is some layers of an indexed copy, with their part of its tables.
type rowGroup struct {
	kernels.Rows
	layers []*acquiredLayer
	// stacked says that the layers are evenly spaced in one allocation on each side, so a 2-D copy serves them all.
	stacked bool
}

// cut takes off the leading layers that are copied together: alike, and for the engines either one stack or none.
func (g rowGroup) cut(byEngines bool) (first, rest rowGroup) {
	stackAt := func(i int) int {
		if !byEngines {
			return 0
		}
		return stackHeight(g.layers[i:])
	}
	n := stackAt(0)
	first, rest = g, g
	if first.stacked = n > 0; !first.stacked {
		for n = 1; n < g.Layers && compareCopying(g.layers[0], g.layers[n]) == 0 && stackAt(n) == 0; {
			n++
		}
	}
	first.layers, first.Layers, first.Size = g.layers[:n], n, g.layers[0].RowSize
	rest.layers, rest.Layers, rest.Dst, rest.Src = g.layers[n:], g.Layers-n, g.Dst.Skip(n, 0), g.Src.Skip(n, 0)
	return first, rest
}

// stackHeight counts the leading layers that form a stack. It is 0 for fewer than leastStack.
func stackHeight(layers []*acquiredLayer) int {
	if len(layers) < leastStack || layers[0].route != onDevice {
		return 0
	}
	dstPitch, srcPitch := layers[1].dst.Offset()-layers[0].dst.Offset(), layers[1].src.Offset()-layers[0].src.Offset()
	follows := func(a, b *acquiredLayer) bool {
		return compareCopying(a, b) == 0 && a.dst.Len() <= dstPitch && a.src.Len() <= srcPitch &&
			b.dst.Offset() == a.dst.Offset()+dstPitch && b.Dst == a.Dst+uintptr(dstPitch) &&
			b.src.Offset() == a.src.Offset()+srcPitch && b.Src == a.Src+uintptr(srcPitch)
	}
	n := 1
	for n < len(layers) && follows(layers[n-1], layers[n]) {
		n++
	}
	if n < leastStack {
		return 0
	}
	return n
}

// suitsEngines prices a copy for each run of consecutive rows, in each stack and in each other layer.
func (g rowGroup) suitsEngines(s *core.Stream, bytes *traffic) bool {
	if !bytes.mayUseEngines() {
		return false
	}
	allowance, runs := bytes.allowance(), 0
	for i := 0; i < g.Count; i += g.Run(i) {
		if runs++; time.Duration(runs)*batchedCopyTime > allowance {
			return false
		}
	}
	var stacks, others int
	for first, rest := g, g; rest.Layers > 0; {
		if first, rest = rest.cut(true); first.stacked {
			stacks++
		} else {
			others += first.Layers
		}
	}
	return time.Duration(runs*stacks)*loopedCopyTime+bytes.listTime(s, runs*others) <= allowance
}

func (g rowGroup) queue(s *core.Stream, byEngines bool) (err error) {
	for first, rest := g, g; rest.Layers > 0 && err == nil; {
		first, rest = rest.cut(byEngines)
		switch l := first.layers[0]; {
		case first.stacked:
			err = copyStack(s, first.Rows)
		case l.route == onDevice:
			err = copyRowsOnDevice(s, first.Rows, l.way, byEngines)
		case l.route != onCPU:
			err = bounceIndexed(s, first.Rows, l.way, byEngines)
		case s.Capturing():
			err = copyRowsOnDevice(s, first.Rows, l.way, false)
		default:
			err = s.QueueOnCPU(first.CopyOnCPU)
		}
	}
	return err
}

func copyStack(s *core.Stream, r kernels.Rows) (err error) {
	for i, run := 0, 0; i < r.Count && err == nil; i += run {
		top, next := r.At(0, i), r.At(1, i)
		run = r.Run(i)
		err = copyOnDevice(s, driver.Rows{
			Dst: top.Dst, DstPitch: int(next.Dst - top.Dst), Src: top.Src, SrcPitch: int(next.Src - top.Src),
			Width: run * r.Size, Count: r.Layers,
		})
	}
	return err
}

func copyRowsOnDevice(s *core.Stream, r kernels.Rows, way core.Direction, byEngines bool) error {
	if !byEngines {
		args := r.Args()
		return LaunchBuiltin(s, kernels.CopyRows, r.Shape(mostRowBlocks(s, way, r.Size)), args[:]...)
	}
	q := newEngineQueue(s)
	for i, run := 0, 0; i < r.Count; i += run {
		run = r.Run(i)
		for layer := range r.Layers {
			rows := r.At(layer, i)
			rows.Size *= run
			q.add(rows)
		}
	}
	return q.finish()
}

func mostRowBlocks(s *core.Stream, way core.Direction, rowSize int) int {
	whole, forShortRows := blocksPerMultiprocessor*s.Device().Info().Multiprocessors, max(1, fullRow/rowSize)
	switch way {
	case core.DeviceToDevice:
		return whole
	case core.DeviceToHost:
		return min(whole, outBlocks*forShortRows)
	}
	return min(whole, inBlocks*forShortRows)
}

// bounceIndexed copies between Host and GPU memory, packing as many rows at a time as the stream's area holds.
func bounceIndexed(s *core.Stream, r kernels.Rows, way core.Direction, byEngines bool) error {
	return withBounceArea(s, r.Layers*r.Count*r.Size, func(area *transfer.Area) (err error) {
		fit := max(1, area.Size/r.Size)
		rows, layers := min(r.Count, fit), max(1, fit/r.Count)
		for layer := 0; layer < r.Layers; layer += layers {
			for i := 0; i < r.Count && err == nil; i += rows {
				err = bouncePart(s, area, kernels.Rows{
					Dst: r.Dst.Skip(layer, i), Src: r.Src.Skip(layer, i),
					Layers: min(layers, r.Layers-layer), Count: min(rows, r.Count-i), Size: r.Size,
				}, way, byEngines)
			}
		}
		return err
	})
}

// bouncePart takes rows that fit the area, or a single one.
func bouncePart(s *core.Stream, area *transfer.Area, r kernels.Rows, way core.Direction, byEngines bool) error {
	toGPU := way == core.HostToDevice
	if r.Size > area.Size {
		return bounceRows(s, area, oneRow(r.At(0, 0)), toGPU)
	}
	in, out := r, r
	in.Dst, out.Src = kernels.RowSide{Starts: area.Addr}, kernels.RowSide{Starts: area.Addr}
	if toGPU {
		if err := s.QueueOnCPU(in.CopyOnCPU); err != nil {
			return err
		}
		return copyRowsOnDevice(s, out, way, byEngines)
	}
	if err := copyRowsOnDevice(s, in, way, byEngines); err != nil {
		return err
	}
	return s.QueueOnCPU(out.CopyOnCPU)
}
