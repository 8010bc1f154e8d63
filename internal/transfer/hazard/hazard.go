// Package hazard finds copies whose result would depend on the order in which a batch runs.
//
// Sorting thousands of scattered ranges would take longer than copying them. So addresses are cut into cells about
// the size of the mean range, and only ranges that share a cell's hash are compared. If too many ranges share
// cells, the batch is sorted instead.
package hazard

import (
	"cmp"
	"fmt"
	"math"
	"math/bits"
	"slices"

	"github.com/gpumem/gpumem/internal/kernels"
)

// Conflict is a copy that touches the destination of another, or its own.
type Conflict struct {
	Copy, Writer int  // indexes in the batch
	Reads        bool // it is Copy's source that overlaps
}

func (c *Conflict) Error() string {
	switch {
	case c.Copy == c.Writer:
		return fmt.Sprintf("copy %d: the source and the destination overlap; copy through another buffer", c.Copy)
	case c.Reads:
		return fmt.Sprintf("copy %d reads bytes that copy %d writes, and a batch has no order; put them in separate batches", c.Copy, c.Writer)
	}
	return fmt.Sprintf("copies %d and %d write the same bytes, and a batch has no order; put them in separate batches",
		min(c.Copy, c.Writer), max(c.Copy, c.Writer))
}

// Checker keeps its working memory between checks. The zero value is ready.
type Checker struct {
	ranges    []kernels.Range
	cellShift uint
	hashShift uint
	heads     []int32 // by hash; an index in links, where 0 ends a chain
	links     []link
	budget    int   // comparisons left before hashing is given up
	byDst     []int // indexes in ranges, sorted by destination
}

type link struct{ writer, next int32 }

// Check returns a *Conflict if any destination overlaps another destination or a source. Empty ranges do not count.
func (c *Checker) Check(ranges []kernels.Range) error {
	s := summarize(ranges)
	if s.bytes == 0 || s.ascending && !s.readsNearWrites {
		return nil
	}
	c.ranges = ranges
	conflict := c.hash(s)
	if c.budget < 0 {
		conflict = c.sort()
	}
	if conflict == nil {
		return nil
	}
	return conflict
}

type summary struct {
	bytes           uint64
	ascending       bool // each destination starts at or after the end of the one before
	readsNearWrites bool // the span of all the sources overlaps that of all the destinations
}

func summarize(ranges []kernels.Range) summary {
	var bytes uint64
	var dstEnd, srcEnd, outOfOrder uintptr
	dstStart, srcStart := ^uintptr(0), ^uintptr(0)
	for i := range ranges {
		r := &ranges[i]
		if r.Size == 0 {
			continue
		}
		bytes += uint64(r.Size)
		outOfOrder |= max(dstEnd, r.Dst) - r.Dst
		dstStart, dstEnd = min(dstStart, r.Dst), max(dstEnd, r.Dst+uintptr(r.Size))
		srcStart, srcEnd = min(srcStart, r.Src), max(srcEnd, r.Src+uintptr(r.Size))
	}
	return summary{bytes, outOfOrder == 0, srcStart < dstEnd && dstStart < srcEnd}
}

// hash looks for a conflict among the ranges that share a cell. It leaves c.budget negative if it gave up.
func (c *Checker) hash(s summary) *Conflict {
	count := len(c.ranges)
	if c.budget = -1; count > math.MaxInt32/8 {
		return nil
	}
	// A cell is no smaller than the mean range, so all the ranges together touch at most 3*count cells.
	c.cellShift = uint(bits.Len64((s.bytes - 1) / uint64(count)))
	hashBits := uint(bits.Len(uint(4*count - 1)))
	c.hashShift, c.budget = 64-hashBits, 16*count
	c.heads = slices.Grow(c.heads[:0], 1<<hashBits)[:1<<hashBits]
	clear(c.heads)
	c.links = slices.Grow(c.links[:0], 3*count+1)[:3*count+1]
	if conflict := c.addWrites(); conflict != nil || !s.readsNearWrites {
		return conflict
	}
	return c.checkReads()
}

const fibonacciHash = 0x9e3779b97f4a7c15

// addWrites puts each destination in its cells, and then compares those that share one.
func (c *Checker) addWrites() *Conflict {
	heads, links, used := c.heads, c.links, int32(0)
	cellShift, hashShift := c.cellShift&63, c.hashShift&63
	for i, r := range c.ranges {
		if r.Size == 0 {
			continue
		}
		for cell, last := r.Dst>>cellShift, (r.Dst+uintptr(r.Size)-1)>>cellShift; cell <= last; cell++ {
			head := &heads[uint64(cell)*fibonacciHash>>hashShift]
			used++
			links[used], *head = link{int32(i), *head}, used
		}
	}
	c.links = links[:used+1]
	for _, l := range c.links {
		if l.next != 0 {
			if conflict := c.compare(int(l.writer), false, l.next); conflict != nil || c.budget < 0 {
				return conflict
			}
		}
	}
	return nil
}

func (c *Checker) checkReads() *Conflict {
	for i, r := range c.ranges {
		for cell := r.Src >> c.cellShift; r.Size > 0 && cell <= (r.Src+uintptr(r.Size)-1)>>c.cellShift; cell++ {
			if conflict := c.compare(i, true, c.heads[uint64(cell)*fibonacciHash>>c.hashShift]); conflict != nil || c.budget < 0 {
				return conflict
			}
		}
	}
	return nil
}

// compare checks one side of a range against a chain of destinations.
func (c *Checker) compare(i int, reads bool, chain int32) *Conflict {
	start := c.ranges[i].Dst
	if reads {
		start = c.ranges[i].Src
	}
	for ; chain != 0; chain = c.links[chain].next {
		writer := int(c.links[chain].writer)
		if writesTo(c.ranges[writer], start, start+uintptr(c.ranges[i].Size)) && (reads || writer != i) {
			return &Conflict{i, writer, reads}
		}
		c.budget--
	}
	return nil
}

func writesTo(r kernels.Range, start, end uintptr) bool {
	return max(r.Dst, start) < min(r.Dst+uintptr(r.Size), end)
}

// sort looks for a conflict by sorting the destinations, which takes O(n log n) time whatever the addresses.
func (c *Checker) sort() *Conflict {
	ranges, byDst := c.ranges, c.byDst[:0]
	for i, r := range ranges {
		if r.Size > 0 {
			byDst = append(byDst, i)
		}
	}
	c.byDst = byDst
	slices.SortFunc(byDst, func(a, b int) int { return cmp.Compare(ranges[a].Dst, ranges[b].Dst) })
	for n, i := range byDst[1:] {
		if writesTo(ranges[byDst[n]], ranges[i].Dst, ranges[i].Dst+uintptr(ranges[i].Size)) {
			return &Conflict{i, byDst[n], false}
		}
	}
	for _, i := range byDst {
		end := ranges[i].Src + uintptr(ranges[i].Size)
		after, _ := slices.BinarySearchFunc(byDst, end, func(j int, end uintptr) int { return cmp.Compare(ranges[j].Dst, end) })
		if after > 0 && writesTo(ranges[byDst[after-1]], ranges[i].Src, end) {
			return &Conflict{i, byDst[after-1], true}
		}
	}
	return nil
}
