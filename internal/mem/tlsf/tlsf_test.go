package tlsf

import (
	"maps"
	"slices"
	"testing"

	"pgregory.net/rapid"
)

// machine holds a heap against what was done to it.
type machine struct {
	heap   Heap
	ranges []span
	taken  []*Block
	next   uintptr
	clock  uint64
	stamps []span // what was released, and under which stamp
}

type span struct {
	Range
	addr         uintptr
	size, backed int
	stamp        uint64
}

func drawSize(t *rapid.T) int {
	return Unit * rapid.IntRange(1, 1<<rapid.SampledFrom([]int{2, 6, 7, 12, 30}).Draw(t, "bits")).Draw(t, "units")
}

// AddRange puts each range right after the last, where a wrong merge would show.
func (m *machine) AddRange(t *rapid.T) {
	size := drawSize(t)
	backed := Unit * rapid.IntRange(0, size/Unit).Draw(t, "backed")
	r := m.heap.AddRange(m.next, size, backed)
	m.heap.Release(r.First)
	m.ranges = append(m.ranges, span{Range: r, addr: m.next, size: size, backed: backed})
	m.next += uintptr(size)
}

func (m *machine) RemoveRange(t *rapid.T) {
	i := slices.IndexFunc(m.ranges, func(r span) bool { return r.Idle() })
	if i < 0 {
		t.Skip()
	}
	m.heap.Cut(m.ranges[i].Range, m.ranges[i].First)
	m.ranges = slices.Delete(m.ranges, i, i+1)
}

func (m *machine) Take(t *rapid.T) {
	size := drawSize(t)
	b := m.heap.Find(size)
	if b != nil && (!b.IsFree() || b.Size < size) {
		t.Fatalf("Find(%d) = %+v", size, b)
	}
	for other := range m.heap.FreeBlocks(size) {
		if binOf(other.Size) > binOf(size) && (b == nil || binOf(other.Size) < binOf(b.Size)) {
			t.Fatalf("Find(%d) = %+v, and missed %+v", size, b, other)
		}
	}
	if b != nil {
		if m.heap.Take(b, size); b.Size != size || b.IsFree() {
			t.Fatalf("Take(%d) left %+v", size, b)
		}
		m.taken = append(m.taken, b)
	}
}

func (m *machine) Release(t *rapid.T) {
	if len(m.taken) == 0 {
		t.Skip()
	}
	i := rapid.IntRange(0, len(m.taken)-1).Draw(t, "block")
	b := m.taken[i]
	m.taken = slices.Delete(m.taken, i, i+1)
	m.clock++
	b.Stamp = m.clock
	m.stamps = append(m.stamps, span{addr: b.Addr, size: b.Size, stamp: b.Stamp})
	m.heap.Release(b)
}

func (m *machine) Check(t *rapid.T) {
	free, taken := map[*Block]bool{}, 0
	for _, r := range m.ranges {
		at, afterFree := r.addr, false
		for b := range r.First.Onward() {
			if b.Addr != at || b.Size <= 0 || b.IsFree() && afterFree || b.IsFree() == slices.Contains(m.taken, b) {
				t.Fatalf("at %#x of %+v: %+v", at, r, b)
			}
			if want := min(max(r.backed-int(at-r.addr), 0), b.Size); b.Backed != want {
				t.Fatalf("%+v should have %d bytes backed", b, want)
			}
			m.checkStamp(t, b)
			if at, afterFree = at+uintptr(b.Size), b.IsFree(); afterFree {
				free[b] = true
			} else {
				taken++
			}
		}
		if at != r.addr+uintptr(r.size) {
			t.Fatalf("the blocks of %+v end at %#x", r, at)
		}
	}
	listed := slices.Collect(m.heap.FreeBlocks(Unit))
	if rising := slices.Collect(m.heap.Fits(Unit)); len(rising) != len(listed) ||
		!slices.IsSortedFunc(rising, func(a, b *Block) int { return int(binOf(a.Size)) - int(binOf(b.Size)) }) {
		t.Fatalf("Fits gave %d of %d blocks, or not by rising size", len(rising), len(listed))
	}
	inBins := map[*Block]bool{}
	for _, b := range listed {
		inBins[b] = true
	}
	if len(listed) != len(free) || !maps.Equal(inBins, free) || taken != len(m.taken) {
		t.Fatalf("the bins hold %d of %d free blocks, and the ranges %d of %d taken ones", len(listed), len(free), taken, len(m.taken))
	}
}

func (m *machine) checkStamp(t *rapid.T, b *Block) {
	for _, s := range m.stamps {
		if s.addr < b.Addr+uintptr(b.Size) && b.Addr < s.addr+uintptr(s.size) && b.Stamp < s.stamp {
			t.Fatalf("%+v has lost the stamp of %+v", b, s)
		}
	}
}

func TestHeapKeepsItsInvariants(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		m := &machine{next: Unit}
		m.heap.Depth = rapid.SampledFrom([]int{0, 1, 16}).Draw(t, "depth")
		t.Repeat(map[string]func(*rapid.T){
			"add": m.AddRange, "remove": m.RemoveRange, "cut": m.CutAndJoin, "split": m.SplitAndMerge,
			"take": m.Take, "take more": m.Take, "release": m.Release, "": m.Check,
		})
	})
}

func TestEveryExtremeSizeFindsItsOwnRange(t *testing.T) {
	for power := 2 * Unit; power <= MaxSize; power *= 2 {
		for _, size := range []int{power - Unit, power, min(power+Unit, MaxSize)} {
			for _, depth := range []int{1, 16} {
				h := Heap{Depth: depth}
				b := addFree(&h, Unit, size)
				if h.Find(size) != b || h.Find(Unit) != b || size < MaxSize && h.Find(size+Unit) != nil {
					t.Fatalf("a range of %d at depth %d", size, depth)
				}
			}
		}
	}
}

func TestDeepSearchTakesTheTightestAndThenTheLowest(t *testing.T) {
	const size = 1 << 20
	h := Heap{Depth: 16}
	addFree(&h, 8*size, size+Unit)
	want := addFree(&h, 4*size, size+Unit)
	addFree(&h, 6*size, size+Unit)
	addFree(&h, 2*size, size+2*Unit)
	addFree(&h, 0, size)
	if got := h.Find(size + Unit); got != want {
		t.Errorf("got %+v, want %+v", got, want)
	}
}

func addFree(h *Heap, addr uintptr, size int) *Block {
	return h.Release(h.AddRange(addr, size, 0).First)
}

// CutAndJoin takes a free block out of a range and puts it back, which must leave all as it was.
func (m *machine) CutAndJoin(t *rapid.T) {
	free := slices.Collect(m.heap.FreeBlocks(Unit))
	if len(free) == 0 {
		t.Skip()
	}
	b := free[rapid.IntRange(0, len(free)-1).Draw(t, "block")]
	was := *b
	r := &m.ranges[slices.IndexFunc(m.ranges, func(r span) bool { return was.Addr-r.addr < uintptr(r.size) })]
	left, right := m.heap.Cut(r.Range, b)
	r.Range = m.heap.AddRange(was.Addr, was.Size, was.Backed)
	b = r.First
	if left.First != nil {
		r.Range = m.heap.Join(left, r.Range)
	}
	if right.First != nil {
		r.Range = m.heap.Join(r.Range, right)
	}
	b.Stamp = was.Stamp
	m.heap.Release(b)
}

func (m *machine) SplitAndMerge(t *rapid.T) {
	i := slices.IndexFunc(m.taken, func(b *Block) bool { return b.Size > Unit })
	if i < 0 {
		t.Skip()
	}
	b := m.taken[i]
	rest := m.heap.Split(b, Unit*rapid.IntRange(1, b.Size/Unit-1).Draw(t, "units"))
	if rapid.Bool().Draw(t, "merge") {
		m.heap.Merge(b)
	} else {
		m.taken = append(m.taken, rest)
	}
}
