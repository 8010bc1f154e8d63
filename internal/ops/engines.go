package ops

import (
	"fmt"
	"sync"
	"time"

	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/kernels"
)

// A kernel makes any number of copies for the price of one launch, but waits for a free multiprocessor. The copy
// engines do not wait, but have a price for each copy. These constants weigh the two.
const (
	// loopedCopyTime is the price of a copy that has a driver call, or a graph's node, of its own.
	loopedCopyTime = 2700 * time.Nanosecond
	// batchedCopyTime is that of a copy in a driver's batch, which is no cheaper than a loop below leastBatchedSize.
	batchedCopyTime  = 1000 * time.Nanosecond
	leastBatchedSize = 32 * bytesize.KiB
	// payoffSize is the bytes on the link that make up for one loopedCopyTime: an idle GPU then loses a little to the
	// kernel, and a busy one gains many times that.
	payoffSize = 256 * bytesize.KiB
	// mostEngineTime is the most CPU time that a call spends on the engines unless it is told to. That also keeps it from
	// filling the driver's queue, where it would wait for a stream that may be waiting for its caller.
	mostEngineTime = 200 * time.Microsecond
)

// longestList bounds a driver's batch. Tens of thousands of copies in one have been reported to crash it.
const longestList = 1024

var errPinnedInGraph = fmt.Errorf("%w, where only a kernel can copy from Pinned to Pinned memory; leave out WithCopyEngines", core.ErrCapturing)

// traffic is the bytes that a call copies in each direction.
type traffic [core.DirectionCount]int

func (t *traffic) overLink() int { return t[core.HostToDevice] + t[core.DeviceToHost] }

// mayUseEngines is false with any copy within the GPU: the driver would use a kernel too, or an engine that is far slower.
func (t *traffic) mayUseEngines() bool { return t[core.DeviceToDevice] == 0 && t.overLink() > 0 }

// listTime is the price of making the copies over the link as that many entries of lists.
func (t *traffic) listTime(s *core.Stream, copies int) time.Duration {
	if copies <= t.overLink()/leastBatchedSize && s.Device().Info().BatchedCopies && !s.Capturing() && !driver.Stream(s.Handle()).IsDefault() {
		return time.Duration(copies) * batchedCopyTime
	}
	return time.Duration(copies) * loopedCopyTime
}

// allowance is the highest price at which the engines are preferred. It starts from the price of a launch.
func (t *traffic) allowance() time.Duration {
	return min(mostEngineTime, time.Duration((fewRanges+float64(t.overLink())/payoffSize)*float64(loopedCopyTime)))
}

// count adds the bytes to the device's counters unless the call failed, and returns err.
func (t *traffic) count(d *core.Device, err error) error {
	for way := range core.DirectionCount {
		err = d.CountCopy(way, t[way], err)
	}
	return err
}

// engineQueue passes copies to the driver in lists. After a failure it drops the rest.
type engineQueue struct {
	s    *core.Stream
	list driver.Copies
	err  error
}

var engineQueues = sync.Pool{New: func() any { return new(engineQueue) }}

func newEngineQueue(s *core.Stream) *engineQueue {
	q := engineQueues.Get().(*engineQueue)
	q.s, q.err = s, nil
	return q
}

func (q *engineQueue) add(r kernels.Range) {
	if q.list.Add(r.Dst, r.Src, r.Size); len(q.list.Sizes) == longestList {
		q.flush()
	}
}

func (q *engineQueue) flush() {
	if q.err == nil && len(q.list.Sizes) > 0 {
		q.err = q.s.Timeline().Queue(func(handle driver.Stream) error { return q.s.Device().Driver().CopyBatch(handle, &q.list) })
	}
	q.list.Reset()
}

// finish queues what is left, and recycles q.
func (q *engineQueue) finish() error {
	defer engineQueues.Put(q)
	q.flush()
	q.s = nil
	return q.err
}

// rangeCopier is CopyRanges or copyRangesByEngines.
type rangeCopier func(*core.Stream, []kernels.Range) error

// copyRangesByEngines is CopyRanges with no kernel.
func copyRangesByEngines(s *core.Stream, ranges []kernels.Range) error {
	q := newEngineQueue(s)
	for _, r := range ranges {
		if r.Size > 0 {
			q.add(r)
		}
	}
	return q.finish()
}
