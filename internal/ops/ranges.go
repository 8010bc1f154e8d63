package ops

import (
	"fmt"

	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/kernels"
)

const (
	// engineSize is where a copy takes so much longer than the call to queue it that a kernel gains nothing.
	engineSize = 2 * bytesize.MiB
	// fewRanges is as many copies as the driver queues in the time of a table and a launch.
	fewRanges = 2
)

// CopyRanges queues copies of GPU, Pinned or Managed memory in no particular order, and does not keep the slice.
// The caller has acquired or held the memory, and has seen to it that no copy has two Pinned sides and that no
// destination overlaps another range. See LoadBuiltin about the first use of kernels.CopyBatch.
func CopyRanges(s *core.Stream, ranges []kernels.Range) error {
	if err := s.Check(); err != nil {
		return err
	}
	threshold := engineSize
	if len(ranges) <= fewRanges {
		threshold = 0
	}
	entries, largest := 0, 0
	for i := range ranges {
		size := ranges[i].Size
		if largest = max(largest, size); size < threshold {
			entries += int(uint(size+kernels.MaxRange-1) / kernels.MaxRange)
		}
	}
	if entries > 0 {
		if err := launchCopies(s, ranges, entries, largest); err != nil || largest < threshold {
			return err
		}
	}
	for _, r := range ranges {
		if r.Size >= threshold && r.Size > 0 {
			if err := copyOnDevice(s, oneRow(r)); err != nil {
				return err
			}
		}
	}
	return nil
}

func oneRow(r kernels.Range) driver.Rows {
	return driver.Rows{Dst: r.Dst, Src: r.Src, Width: r.Size, Count: 1}
}

// launchCopies makes the copies below engineSize, which fill a table of that many entries.
func launchCopies(s *core.Stream, ranges []kernels.Range, entries, largest int) error {
	ref, err := acquireTable(s, entries*kernels.RangeSize)
	if err != nil {
		return err
	}
	defer ref.Release()
	if table := kernels.Table(ref.Addr, entries); entries == len(ranges) && largest <= kernels.MaxRange {
		copy(table, ranges)
	} else {
		cutRanges(table, ranges)
	}
	return LaunchBuiltin(s, kernels.CopyBatch, kernels.CopyBatchShape(entries), uint64(ref.Addr), uint64(entries))
}

func cutRanges(table, ranges []kernels.Range) {
	next := 0
	for _, r := range ranges {
		if r.Size >= engineSize {
			continue
		}
		for ; r.Size > 0; next++ {
			n := min(r.Size, kernels.MaxRange)
			table[next] = kernels.Range{Dst: r.Dst, Src: r.Src, Size: n}
			r = kernels.Range{Dst: r.Dst + uintptr(n), Src: r.Src + uintptr(n), Size: r.Size - n}
		}
	}
}

// acquireTable is acquireStaging for memory that a kernel reads.
func acquireTable(s *core.Stream, size int) (core.Ref, error) {
	ref, err := acquireStaging(s, size)
	if err != nil || s.Capturing() {
		return ref, err
	}
	// If another library is capturing the stream without telling us, its graph would read the table after its Free.
	if err := s.Timeline().RefuseCapture(); err != nil {
		ref.Release()
		return core.Ref{}, err
	}
	return ref, nil
}

// acquireStaging returns pinned memory for the CPU to fill now. It is
// reused once the work queued on s before Release has finished.
func acquireStaging(s *core.Stream, size int) (core.Ref, error) {
	stage, err := stateOf(s.Device()).staging.Alloc(s, size)
	if err != nil {
		return core.Ref{}, fmt.Errorf("pinned staging memory: %w", err)
	}
	defer stage.Free() //nolint:errcheck // Fails only once the device has closed.
	return stage.Acquire(s, core.Write)
}

// copyRangesOnCPU keeps ranges until the copies have run, so the caller must not reuse the slice.
func copyRangesOnCPU(s *core.Stream, ranges []kernels.Range) error {
	if len(ranges) == 0 {
		return nil
	}
	return s.QueueOnCPU(func() { kernels.CopyOnCPU(ranges) })
}
