package kernels

import (
	"bytes"
	"fmt"
	"testing"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/testutil/testkit"
)

func TestCopyBatch(t *testing.T) {
	const guard = 48
	var layout []Range // as offsets
	end := 0
	for _, size := range []int{1, 2, 15, 16, 17, 31, 33, 511, 512, 2049, MaxRange - 1, MaxRange} {
		for skews := range 16 * 16 {
			layout = append(layout, Range{Dst: uintptr(end + skews%16), Src: uintptr(end + skews/16), Size: size})
			end += (size + guard) &^ 15
		}
	}
	layout = layout[:len(layout)-3] // The last block is not full.
	source, want := testkit.Noise(end, 0), make([]byte, end)
	for _, r := range layout {
		copy(want[r.Dst:][:r.Size], source[r.Src:])
	}
	for _, kinds := range [][2]driver.Kind{{driver.GPU, driver.Pinned}, {driver.Pinned, driver.GPU}, {driver.GPU, driver.GPU}} {
		got := onKernelAndTwin(t, func(f *fixture) results {
			dst, src := f.place(kinds[0], make([]byte, end)), f.place(kinds[1], source)
			table := f.place(driver.Pinned, make([]byte, len(layout)*RangeSize))
			for i, r := range layout {
				Table(table, len(layout))[i] = Range{dst + r.Dst, src + r.Src, r.Size}
			}
			f.call(copyCall(table, len(layout)))
			if kinds[0] == driver.Pinned {
				return results{"dst": {bytes.Clone(driver.Bytes(dst, end))}}
			}
			return results{"dst": {f.get(dst, end)}}
		})
		expect(t, fmt.Sprintf("to %v from %v", kinds[0], kinds[1]), got["dst"][0], want)
	}
}

func copyCall(table uintptr, count int) Call {
	call := Call{Kernel: CopyBatch, Shape: CopyBatchShape(count)}
	call.add(uint64(table), uint64(count))
	return call
}
