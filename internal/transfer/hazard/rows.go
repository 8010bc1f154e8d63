package hazard

import (
	"cmp"
	"errors"
	"fmt"
	"math/bits"
	"slices"

	"github.com/gpumem/gpumem/internal/kernels"
)

// Layer is a destination and a source that are made of rows of one size.
type Layer struct {
	Dst, Src         uintptr
	DstRows, SrcRows int
	RowSize          int
}

func (l Layer) inPlace() bool { return l.Dst == l.Src }

// RowChecker checks copies of the same rows in many layers. It looks at each index once and at each layer once, and at
// single rows only in layers that share memory with others. The zero value is ready.
type RowChecker struct {
	written  []uint64 // a bit for each row
	extents  []extent
	suspects []int // the layers whose rows must be compared one by one
	ranges   []kernels.Range
	checker  Checker
}

// extent is the memory of one side of a layer, or of both if they are the same.
type extent struct {
	start, end uintptr
	layer      int
	written    bool
}

// Check returns an error if an index is out of range in some layer, or if a destination row overlaps another or a
// source row. The lists have one length, which is not zero.
func (c *RowChecker) Check(layers []Layer, dstRows, srcRows []int) error {
	lastDst, lastSrc := highest(dstRows, srcRows)
	typical := -1 // a layer that has a conflict if the indices alone give any layer one
	for i, l := range layers {
		switch {
		case lastDst >= uint(l.DstRows):
			return errOutOfRange("destination", dstRows, i, l.DstRows)
		case lastSrc >= uint(l.SrcRows):
			return errOutOfRange("source", srcRows, i, l.SrcRows)
		case l.RowSize > 0 && (typical < 0 || l.inPlace() && !layers[typical].inPlace()):
			typical = i
		}
	}
	if typical < 0 {
		return nil
	}
	c.suspectAliases(layers)
	if !c.markWritten(dstRows, lastDst) || layers[typical].inPlace() && c.anyWritten(srcRows) {
		c.suspects = append(c.suspects, typical)
	}
	return c.compareSuspects(layers, dstRows, srcRows)
}

// highest counts a negative index as higher than any other.
func highest(dstRows, srcRows []int) (lastDst, lastSrc uint) {
	srcRows = srcRows[:len(dstRows)]
	for i, row := range dstRows {
		lastDst, lastSrc = max(lastDst, uint(row)), max(lastSrc, uint(srcRows[i]))
	}
	return lastDst, lastSrc
}

func errOutOfRange(side string, rows []int, layer, count int) error {
	at := slices.IndexFunc(rows, func(row int) bool { return row < 0 || row >= count })
	return fmt.Errorf("%s row %d, at position %d of its list, is out of range: layer %d's %[1]s has %[5]d rows",
		side, rows[at], at, layer, count)
}

// markWritten returns false if a row is named twice, or if the rows are too sparse to be worth a bit each.
func (c *RowChecker) markWritten(rows []int, last uint) bool {
	const freeWords, wordsPerRow = 4096, 16 // clearing these takes as long as hashing would
	words := int(last/64) + 1
	if words > freeWords+wordsPerRow*len(rows) {
		return false
	}
	written := slices.Grow(c.written[:0], words)[:words]
	c.written = written
	clear(written)
	for _, row := range rows {
		written[uint(row)/64] |= 1 << (uint(row) % 64)
	}
	distinct := 0
	for _, word := range written {
		distinct += bits.OnesCount64(word)
	}
	return distinct == len(rows)
}

func (c *RowChecker) anyWritten(rows []int) bool {
	return slices.ContainsFunc(rows, func(row int) bool {
		return row/64 < len(c.written) && c.written[row/64]>>(uint(row)%64)&1 != 0
	})
}

// suspectAliases starts the suspects with the layers of each chain of overlapping extents that has a destination in it.
func (c *RowChecker) suspectAliases(layers []Layer) {
	c.extents, c.suspects = c.extents[:0], c.suspects[:0]
	for i, l := range layers {
		switch {
		case l.RowSize == 0:
		case l.inPlace():
			c.extents = append(c.extents, extent{l.Dst, l.Dst + uintptr(max(l.DstRows, l.SrcRows)*l.RowSize), i, true})
		default:
			c.extents = append(c.extents,
				extent{l.Dst, l.Dst + uintptr(l.DstRows*l.RowSize), i, true}, extent{l.Src, l.Src + uintptr(l.SrcRows*l.RowSize), i, false})
		}
	}
	slices.SortFunc(c.extents, func(a, b extent) int { return cmp.Compare(a.start, b.start) })
	for rest := c.extents; len(rest) > 0; {
		n, end, written := 1, rest[0].end, rest[0].written
		for ; n < len(rest) && rest[n].start < end; n++ {
			end, written = max(end, rest[n].end), written || rest[n].written
		}
		if n > 1 && written {
			for _, e := range rest[:n] {
				c.suspects = append(c.suspects, e.layer)
			}
		}
		rest = rest[n:]
	}
}

func (c *RowChecker) compareSuspects(layers []Layer, dstRows, srcRows []int) error {
	slices.Sort(c.suspects)
	c.suspects, c.ranges = slices.Compact(c.suspects), c.ranges[:0]
	for _, suspect := range c.suspects {
		l := layers[suspect]
		for i, row := range dstRows {
			c.ranges = append(c.ranges, kernels.Range{
				Dst: l.Dst + uintptr(row*l.RowSize), Src: l.Src + uintptr(srcRows[i]*l.RowSize), Size: l.RowSize,
			})
		}
	}
	err := c.checker.Check(c.ranges)
	if err == nil {
		return nil
	}
	conflict, _ := errors.AsType[*Conflict](err) // Check has no other error.
	name := func(rows []int, index int) string {
		at := index % len(rows)
		return fmt.Sprintf("row %d of layer %d, at position %d", rows[at], c.suspects[index/len(rows)], at)
	}
	switch {
	case conflict.Copy == conflict.Writer:
		return fmt.Errorf("source %s, overlaps its own destination; leave it out, or copy through another tensor", name(srcRows, conflict.Copy))
	case conflict.Reads:
		return fmt.Errorf("source %s, is overwritten by destination %s, and the rows have no order; put them in separate calls",
			name(srcRows, conflict.Copy), name(dstRows, conflict.Writer))
	}
	return fmt.Errorf("a destination is named twice: %s, has the same bytes as %s",
		name(dstRows, min(conflict.Copy, conflict.Writer)), name(dstRows, max(conflict.Copy, conflict.Writer)))
}
