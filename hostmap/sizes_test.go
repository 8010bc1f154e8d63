package hostmap_test

import (
	"bytes"
	"testing"

	"github.com/gpumem/gpumem/hostmap"
)

// The sizes lie on both sides of GDRCopy's page. Every block is written before any is read, so an overlap shows.
func TestAwkwardSizesMapWithoutOverlap(t *testing.T) {
	everyPath(t, func(r *mapper) {
		contents := map[*hostmap.Block][]byte{}
		for i, size := range []int{1, 40, 60000, 65537, 65537, 60000, 40, 1} {
			b := r.alloc(size)
			contents[b] = bytes.Repeat([]byte{byte(i + 1)}, size)
			r.put(b, 0, contents[b])
		}
		for b, want := range contents {
			r.deviceHas(b, want)
			r.hostHas(b, want)
		}
	})
}
