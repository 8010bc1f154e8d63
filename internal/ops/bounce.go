package ops

import (
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/kernels"
	"github.com/gpumem/gpumem/internal/transfer"
)

// vectorSize is the kernel's widest unit, which it can use when both sides are equally misaligned.
const vectorSize = 16

// bounce copies between Host and GPU memory in stream order, which the driver's own staging does not keep.
func bounce(s *core.Stream, r driver.Rows, toGPU bool) error {
	return withBounceArea(s, r.Width*r.Count, func(area *transfer.Area) error { return bounceRows(s, area, r, toGPU) })
}

// withBounceArea calls queue with the stream's pinned memory, of which there may be less than size.
func withBounceArea(s *core.Stream, size int, queue func(*transfer.Area) error) error {
	if err := s.Enter(); err != nil {
		return err
	}
	defer s.Device().Exit()
	area, err := stateOf(s.Device()).transfers.Bounce(s.Timeline(), size)
	if err != nil {
		return err
	}
	defer area.Release()
	return queue(area)
}

func bounceRows(s *core.Stream, area *transfer.Area, r driver.Rows, toGPU bool) error {
	width := min(r.Width, area.Size)
	count := min(r.Count, area.Size/width)
	first, second := copyOnDevice, copyOnCPU
	if toGPU {
		first, second = second, first
	}
	for row := 0; row < r.Count; row += count {
		for column := 0; column < r.Width; column += width {
			in := driver.Rows{Width: min(width, r.Width-column), Count: min(count, r.Count-row)}
			out := in
			in.Src, in.SrcPitch, in.Dst, in.DstPitch = r.Src+uintptr(row*r.SrcPitch+column), r.SrcPitch, area.Addr, in.Width
			out.Dst, out.DstPitch, out.Src, out.SrcPitch = r.Dst+uintptr(row*r.DstPitch+column), r.DstPitch, area.Addr, in.Width
			if err := first(s, in); err != nil {
				return err
			}
			if err := second(s, out); err != nil {
				return err
			}
		}
	}
	return nil
}

// bounceRanges copies between Host and GPU memory, packing the small copies together. It overwrites the slice.
func bounceRanges(s *core.Stream, ranges []kernels.Range, toGPU bool, copier rangeCopier) error {
	if len(ranges) == 0 {
		return nil
	}
	total := 0
	for _, r := range ranges {
		total += r.Size + vectorSize
	}
	return withBounceArea(s, total, func(area *transfer.Area) error {
		small := ranges[:0]
		for _, r := range ranges {
			if r.Size < engineSize && r.Size+vectorSize <= area.Size {
				small = append(small, r)
			} else if err := bounceRows(s, area, oneRow(r), toGPU); err != nil {
				return err
			}
		}
		return bouncePacked(s, area, small, toGPU, copier)
	})
}

// bouncePacked takes ranges that each fit the area, however they are aligned.
func bouncePacked(s *core.Stream, area *transfer.Area, ranges []kernels.Range, toGPU bool, copier rangeCopier) error {
	first, second := copier, copyRangesOnCPU
	if toGPU {
		first, second = second, first
	}
	for len(ranges) > 0 {
		in, out := pack(ranges, area, toGPU)
		if err := first(s, in); err != nil {
			return err
		}
		if err := second(s, out); err != nil {
			return err
		}
		ranges = ranges[len(in):]
	}
	return nil
}

// pack splits as many of the ranges as fit into copies into the area and copies out of it.
func pack(ranges []kernels.Range, area *transfer.Area, toGPU bool) (in, out []kernels.Range) {
	at, end := area.Addr, area.Addr+uintptr(area.Size)
	for _, r := range ranges {
		gpuSide := r.Src
		if toGPU {
			gpuSide = r.Dst
		}
		if at += (gpuSide - at) % vectorSize; at+uintptr(r.Size) > end {
			break
		}
		in = append(in, kernels.Range{Dst: at, Src: r.Src, Size: r.Size})
		out = append(out, kernels.Range{Dst: r.Dst, Src: at, Size: r.Size})
		at += uintptr(r.Size)
	}
	return in, out
}
