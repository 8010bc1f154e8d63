package host

import "github.com/tidwall/btree"

// span is a piece of a pool's segment. It is in use, idle, or pending: freed on a stream that has not got that far.
type span struct {
	extent
	segment     *region
	left, right *span // neighbours in the segment
	inUse       bool
	freedOn     *stream // nil unless pending
	freedAt     uint64  // the stream's position just after the free
}

// freeSpans holds the pending spans of each stream, and the idle ones under nil, each set in order of size.
type freeSpans map[*stream]*btree.BTreeG[*span]

func smaller(a, b *span) bool { return a.size < b.size || a.size == b.size && a.addr < b.addr }

func (f freeSpans) remove(s *span) {
	set := f[s.freedOn]
	set.Delete(s)
	if set.Len() == 0 && s.freedOn != nil {
		delete(f, s.freedOn)
	}
}

// add joins s with its free neighbours in the same state.
func (f freeSpans) add(s *span) {
	for s.joins(s.left) {
		f.remove(s.left)
		s = s.left.mergeRight()
	}
	for s.joins(s.right) {
		f.remove(s.right)
		s.mergeRight()
	}
	if f[s.freedOn] == nil {
		f[s.freedOn] = btree.NewBTreeGOptions(smaller, btree.Options{NoLocks: true})
	}
	f[s.freedOn].Set(s)
}

// joins keeps idle and pending spans apart, or a stream that lags would soak up all the idle memory.
func (s *span) joins(other *span) bool {
	return other != nil && !other.inUse && other.freedOn == s.freedOn
}

func (s *span) mergeRight() *span {
	right := s.right
	s.size += right.size
	s.freedAt = max(s.freedAt, right.freedAt)
	if s.right = right.right; s.right != nil {
		s.right.left = s
	}
	return s
}

// bestFit returns the smallest span of at least size bytes that work on the stream may use, or nil. The stream's
// pending spans come first, since nobody else can use them.
func (f freeSpans) bestFit(on *stream, size int) (best *span) {
	for _, set := range [...]*btree.BTreeG[*span]{f[on], f[nil]} {
		if set != nil && best == nil {
			set.Ascend(&span{extent: extent{size: size}}, func(s *span) bool {
				best = s
				return false
			})
		}
	}
	return best
}

// take puts the first size bytes of a free span in use.
func (f freeSpans) take(s *span, size int) {
	f.remove(s)
	rest := *s
	s.inUse = true
	if s.size == size {
		return
	}
	rest.extent, rest.left = extent{s.addr + uintptr(size), s.size - size}, s
	if rest.right != nil {
		rest.right.left = &rest
	}
	s.size, s.right = size, &rest
	f.add(&rest)
}

// reclaim makes idle the pending spans whose frees have run.
func (f freeSpans) reclaim() {
	for on, set := range f {
		if on == nil {
			continue
		}
		for _, s := range set.Items() {
			if s.freedAt <= on.finished {
				f.remove(s)
				s.freedOn, s.freedAt = nil, 0
				f.add(s)
			}
		}
	}
}

// wholeSegments returns the idle spans that fill their segment, smallest first.
func (f freeSpans) wholeSegments() []*span {
	var whole []*span
	if idle := f[nil]; idle != nil {
		idle.Scan(func(s *span) bool {
			if s.size == s.segment.size {
				whole = append(whole, s)
			}
			return true
		})
	}
	return whole
}
