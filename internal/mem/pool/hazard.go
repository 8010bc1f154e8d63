package pool

import (
	"cmp"
	"iter"

	"github.com/gpumem/gpumem/internal/mem/timeline"
	"github.com/gpumem/gpumem/internal/mem/tlsf"
)

// hazard is addresses that a stream may touch until a mark. The zero value is none.
type hazard struct {
	from, to uintptr
	mark     timeline.Mark
	next     hazardList
}

// stops reports whether the hazard keeps stream, which may be nil, from using its addresses now.
func (z *hazard) stops(stream *timeline.Timeline) bool { return stops(z.mark, stream) }

func stops(lastUse timeline.Mark, stream *timeline.Timeline) bool {
	return lastUse.Timeline != stream && !lastUse.Known()
}

// hazardList is the hazards of one free block of the shared arena, by address, and is kept as that block's stamp. It is
// the index of the last of a ring, so both ends are at hand, or 0 if there are none.
type hazardList = uint64

// hazardTable holds the hazards of all lists.
type hazardTable struct {
	all    []hazard
	unused hazardList
}

func (t *hazardTable) first(list hazardList) *hazard { return &t.all[t.all[list].next] }

// single makes a list of one hazard, or of none if it is over.
func (t *hazardTable) single(z hazard) hazardList {
	if z.mark.Known() {
		return 0
	}
	at := t.unused
	if at != 0 {
		t.unused = t.all[at].next
	} else {
		if len(t.all) == 0 {
			t.all = append(t.all, hazard{})
		}
		at, t.all = hazardList(len(t.all)), append(t.all, hazard{})
	}
	z.next = at
	t.all[at] = z
	return at
}

func (t *hazardTable) dropFirst(list hazardList) hazardList {
	head := t.all[list].next
	t.all[list].next = t.all[head].next
	t.all[head], t.unused = hazard{next: t.unused}, head
	if head == list {
		return 0
	}
	return list
}

func (t *hazardTable) concat(left, right hazardList) hazardList {
	if left == 0 || right == 0 {
		return left | right
	}
	last := &t.all[left]
	if next := t.first(right); last.to == next.from && last.mark == next.mark {
		last.to = next.to
		if right = t.dropFirst(right); right == 0 {
			return left
		}
	}
	last.next, t.all[right].next = t.all[right].next, last.next
	return right
}

func (t *hazardTable) each(list hazardList) iter.Seq[*hazard] {
	return func(yield func(*hazard) bool) {
		for at := list; at != 0; {
			at = t.all[at].next
			if !yield(&t.all[at]) || at == list {
				return
			}
		}
	}
}

// blocker is the first hazard that keeps stream from the first size bytes of a free block, or nil.
func (t *hazardTable) blocker(b *tlsf.Block, size int, stream *timeline.Timeline) *hazard {
	for z := range t.each(b.Stamp) {
		if z.from >= b.Addr+uintptr(size) {
			break
		}
		if z.stops(stream) {
			return z
		}
	}
	return nil
}

// firstGap is the lowest address in a free block from which stream may use size bytes now, or 0.
func (t *hazardTable) firstGap(b *tlsf.Block, size int, stream *timeline.Timeline) uintptr {
	addr := b.Addr
	for z := range t.each(b.Stamp) {
		if z.from >= addr+uintptr(size) {
			break
		}
		if z.stops(stream) {
			addr = z.to
		}
	}
	if addr+uintptr(size) > b.End() {
		return 0
	}
	return addr
}

// dropBelow removes the hazards below addr, of which all but stream's own are over. It returns one hazard that covers
// those.
func (t *hazardTable) dropBelow(list hazardList, addr uintptr, stream *timeline.Timeline) (rest hazardList, own hazard) {
	for list != 0 {
		z := t.first(list)
		if z.from >= addr {
			break
		}
		if z.mark.Timeline == stream && !z.mark.Known() {
			own.from, own.to = cmp.Or(own.from, z.from), min(z.to, addr)
			own.mark = timeline.Mark{Timeline: stream, Ticket: max(own.mark.Ticket, z.mark.Ticket)}
		}
		if z.to > addr {
			z.from = addr
			break
		}
		list = t.dropFirst(list)
	}
	return list, own
}

// splitAt divides a list into the hazards below addr and the rest.
func (t *hazardTable) splitAt(list hazardList, addr uintptr) (below, rest hazardList) {
	for list != 0 && t.first(list).from < addr {
		z := *t.first(list)
		if z.to > addr {
			t.first(list).from, z.to = addr, addr
		} else {
			list = t.dropFirst(list)
		}
		below = t.concat(below, t.single(z))
	}
	return below, list
}
