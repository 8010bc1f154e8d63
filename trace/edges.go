package trace

import (
	"cmp"
	"slices"

	"github.com/tidwall/btree"

	"github.com/gpumem/gpumem/internal/format/inttable"
)

// An edge is one end of a buffer's life.
type edge struct {
	time, size, line int
	action           Action
}

// compareEdges puts the frees at each time before its allocations, since lifetimes are half-open.
func compareEdges(a, b edge) int {
	if a.time != b.time {
		return cmp.Compare(a.time, b.time)
	}
	return cmp.Or(cmp.Compare(b.action, a.action), cmp.Compare(a.line, b.line))
}

const edgesPerRun = 1 << 18

// An edgeSorter sorts more edges than would fit in a slice, by packing sorted runs of them and merging those.
type edgeSorter struct {
	perRun   int
	unsorted []edge
	runs     []*edgeRun
}

type edgeRun struct {
	rows inttable.Table
	next int
	head edge
}

func (s *edgeSorter) add(e edge) {
	if s.unsorted = append(s.unsorted, e); len(s.unsorted) == s.perRun {
		s.endRun()
	}
}

func (s *edgeSorter) endRun() {
	slices.SortFunc(s.unsorted, compareEdges)
	run := new(edgeRun)
	for _, e := range s.unsorted {
		run.rows.Append(uint64(e.time), uint64(e.size), uint64(e.line), uint64(e.action))
	}
	s.runs, s.unsorted = append(s.runs, run), s.unsorted[:0]
}

func (r *edgeRun) advance() bool {
	i := r.next
	if i == r.rows.Len() {
		return false
	}
	r.head = edge{int(r.rows.At(i, 0)), int(r.rows.At(i, 1)), int(r.rows.At(i, 2)), Action(r.rows.At(i, 3))}
	r.rows.Release(i)
	r.next++
	return true
}

// drain yields the edges in order, and lets go of them.
func (s *edgeSorter) drain(yield func(edge) bool) {
	s.endRun()
	before := func(a, b *edgeRun) bool { return compareEdges(a.head, b.head) < 0 }
	waiting := btree.NewBTreeGOptions(before, btree.Options{NoLocks: true})
	for _, run := range s.runs {
		if run.advance() {
			waiting.Set(run)
		}
	}
	for waiting.Len() > 0 {
		run, _ := waiting.PopMin()
		rival, contested := waiting.Min()
		more := true
		for ; more && (!contested || before(run, rival)); more = run.advance() {
			if !yield(run.head) {
				return
			}
		}
		if more {
			waiting.Set(run)
		}
	}
}
