package cuda

import (
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/driver/cuda/cu"
	"github.com/gpumem/gpumem/internal/sys/ffi"
)

// CopyBatch implements driver.Work. Its list is on the heap, as is whatever comes through an interface.
func (d *Device) CopyBatch(s driver.Stream, list *driver.Copies) error {
	return d.submit(func(c cu.Caller) cu.Status {
		// The driver takes no batch on a default stream or in a capture, which may be another library's.
		if !d.info.BatchedCopies || s.IsDefault() {
			return d.copyEach(c, s, list, 0, len(list.Sizes))
		}
		capturing, status := isCapturing(c, s)
		switch {
		case !status.OK():
			return status
		case capturing:
			return d.copyEach(c, s, list, 0, len(list.Sizes))
		}
		return d.copyInBatches(c, s, list)
	})
}

func (d *Device) copyEach(c cu.Caller, s driver.Stream, list *driver.Copies, start, end int) (status cu.Status) {
	for i := start; i < end && status.OK(); i++ {
		status = d.copy(c, s, list.Dsts[i], list.Srcs[i], list.Sizes[i])
	}
	return status
}

// copyInBatches makes one batch of the list, unless some copy must be split between two registrations.
func (d *Device) copyInBatches(c cu.Caller, s driver.Stream, list *driver.Copies) (status cu.Status) {
	attributes := ffi.Put(c.Frame, cu.MemcpyAttributes{
		SrcAccessOrder: cu.MEMCPY_SRC_ACCESS_ORDER_STREAM, Flags: cu.MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE,
	})
	first, failed := ffi.New[int](c.Frame), ffi.New[int](c.Frame)
	for start, end := 0, 0; start < len(list.Sizes) && status.OK(); start = end {
		for end < len(list.Sizes) && list.Sizes[end] <= min(d.bytesToBoundary(list.Dsts[end]), d.bytesToBoundary(list.Srcs[end])) {
			end++
		}
		if end == start {
			end++
			status = d.copyEach(c, s, list, start, end)
			continue
		}
		status = c.MemcpyBatchAsyncOf(list.Dsts[start:end], list.Srcs[start:end], list.Sizes[start:end], attributes, first, failed, uintptr(s))
		// A driver may have the call and refuse it for some memory. Making a copy of the batch twice does no harm.
		if status.Result == cu.ERROR_INVALID_VALUE || status.Result == cu.ERROR_NOT_SUPPORTED {
			status = d.copyEach(c, s, list, start, end)
		}
	}
	return status
}
