package ops

import (
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/kernels"
)

// Outside a capture the CPU fills pinned memory and copies within it. A graph has the copy kernel do so.

// copyByKernel takes ranges of any size, in any memory but Host.
func copyByKernel(s *core.Stream, ranges []kernels.Range) error {
	var table []kernels.Range
	for _, r := range ranges {
		for done := 0; done < r.Size; done += kernels.MaxRange {
			table = append(table, kernels.Range{Dst: r.Dst + uintptr(done), Src: r.Src + uintptr(done), Size: min(r.Size-done, kernels.MaxRange)})
		}
	}
	if len(table) == 0 {
		return nil
	}
	return launchCopies(s, table, len(table), kernels.MaxRange)
}

func copyRowsByKernel(s *core.Stream, r driver.Rows) error {
	ranges := make([]kernels.Range, r.Count)
	for i := range ranges {
		ranges[i] = kernels.Range{Dst: r.Dst + uintptr(i*r.DstPitch), Src: r.Src + uintptr(i*r.SrcPitch), Size: r.Width}
	}
	return copyByKernel(s, ranges)
}

// fillByKernel copies a pattern, which the graph keeps, all over dst.
func fillByKernel(s *core.Stream, dst core.Ref, value uint64, width int) error {
	pattern, err := acquireStaging(s, min(dst.Size, kernels.MaxRange))
	if err != nil {
		return err
	}
	defer pattern.Release()
	fillBytes(pattern.Bytes(), value, width)
	var ranges []kernels.Range
	for done := 0; done < dst.Size; done += pattern.Size {
		ranges = append(ranges, kernels.Range{Dst: dst.Addr + uintptr(done), Src: pattern.Addr, Size: min(dst.Size-done, pattern.Size)})
	}
	return copyByKernel(s, ranges)
}
