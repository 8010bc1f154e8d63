package gpumemtest

import (
	"errors"
	"slices"
	"sync/atomic"

	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/mem/timeline"
)

// Poison is the byte that fills new and freed memory on the host device. Any number of them make a NaN as a float16,
// bfloat16, float32 or float64, and -1 as a signed integer.
//
// So that a huge buffer stays sparse, only its first and last 64 KiB are sure to be filled. On Linux, so is every
// page in between that has been touched.
const Poison byte = 0xff

const poisonedEdge = 64 * bytesize.KiB

// poisoner works on the host device, where the CPU can reach memory of every kind. It never makes one of the user's
// streams wait for another.
type poisoner struct{ dev *core.Device }

// onAlloc poisons a new allocation once its earlier users have finished. It is the observer's Prepare.
func (p poisoner) onAlloc(b *core.Allocation, ready timeline.Mark) (queued bool) {
	if b.Size == 0 || !b.Allocator.MayOverwrite() {
		return false
	}
	if ready.Poll() {
		poison(b)
		return false
	}
	return p.queue(ready.Timeline, func() { poison(b) }) == nil
}

// onFree poisons a freed allocation once the last stream that uses it has finished, and returns marks that cover the
// poisoning. It is the observer's Release.
func (p poisoner) onFree(b *core.Allocation, marks []timeline.Mark) []timeline.Mark {
	// GPU memory that no stream has used is poisoned already, and may still be its last owner's.
	if b.Size == 0 || !b.Allocator.MayOverwrite() || len(marks) == 0 && b.Allocator.Kind() == driver.GPU {
		return marks
	}
	busy := slices.DeleteFunc(slices.Clone(marks), timeline.Mark.Poll)
	var awaited atomic.Int64
	awaited.Store(int64(len(busy)) + 1)
	arrive := func() {
		if awaited.Add(-1) == 0 {
			poison(b)
		}
	}
	arrive()
	for _, m := range busy {
		if m.Timeline.IsEngines() {
			continue // Its handle may be gone, and its order does not cover all the work. The memory is left as it is.
		}
		// After a failure the count never ends, and the memory is left as it is.
		if after, err := p.after(m, b.Allocator.Kind(), arrive); err == nil {
			marks = append(marks, after)
		}
	}
	return marks
}

// after queues fn behind m, and returns a mark that covers it.
func (p poisoner) after(m timeline.Mark, kind driver.Kind, fn func()) (timeline.Mark, error) {
	// A capture may reuse GPU memory at once, which work on a helper stream would prevent.
	if err := p.queue(m.Timeline, fn); err == nil || kind == driver.GPU && errors.Is(err, timeline.ErrCapturing) {
		return m.Timeline.Now(), err
	}
	// The stream is closed or capturing.
	helper, err := p.dev.NewStream(0)
	if err != nil {
		return timeline.Mark{}, err
	}
	defer helper.Close()
	line := helper.Timeline()
	if err = m.Precede(line); err == nil {
		err = p.queue(line, fn)
	}
	return line.Now(), err
}

func (p poisoner) queue(line *timeline.Timeline, fn func()) error {
	return line.QueueUncaptured(func(s driver.Stream) error { return p.dev.Driver().Run(s, fn) })
}

func poison(b *core.Allocation) {
	if b.Size <= 2*poisonedEdge {
		fill(b.Addr, b.Size)
		return
	}
	fill(b.Addr, poisonedEdge)
	fill(b.Addr+uintptr(b.Size-poisonedEdge), poisonedEdge)
	forEachResident(b.Addr+poisonedEdge, b.Size-2*poisonedEdge, fill)
}

func fill(addr uintptr, size int) {
	data := driver.Bytes(addr, size)
	data[0] = Poison
	for filled := 1; filled < size; filled *= 2 {
		copy(data[filled:], data[:filled])
	}
}
