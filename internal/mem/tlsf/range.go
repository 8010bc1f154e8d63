package tlsf

// Range is a run of blocks with no gap. Its first block stays the same through every Take and Release.
type Range struct {
	First *Block // nil in an empty range
	end   *Block // of size 0 and never free; it leads to the last block
}

// Last is the block at the highest address.
func (r Range) Last() *Block { return r.end.left }

// Idle reports whether the range is one free block.
func (r Range) Idle() bool { return r.First.IsFree() && r.First.right == r.end }

// AddRange adds one taken block, whose first backed bytes have memory behind them.
func (h *Heap) AddRange(addr uintptr, size, backed int) Range {
	if h.bins[0] == nil {
		for bin := range h.bins {
			h.bins[bin] = &h.end
		}
	}
	b := h.newBlock()
	*b = Block{Addr: addr, Size: size, Backed: backed}
	return Range{b, h.endAfter(b)}
}

func (h *Heap) endAfter(last *Block) *Block {
	end := h.newBlock()
	*end = Block{left: last}
	last.right = end
	return end
}

// Cut removes the free block b from r, and returns the ranges on each side of it. Either may be empty.
func (h *Heap) Cut(r Range, b *Block) (left, right Range) {
	if b.left != nil {
		left = Range{r.First, h.endAfter(b.left)}
	}
	if b.right != r.end {
		right, b.right.left = Range{b.right, r.end}, nil
	} else {
		h.recycle(r.end)
	}
	h.remove(b)
	h.recycle(b)
	return left, right
}

// Join makes one range of two, of which right starts where left ends. One of the two blocks that meet is taken.
func (h *Heap) Join(left, right Range) Range {
	last := left.Last()
	last.right, right.First.left = right.First, last
	h.recycle(left.end)
	return Range{left.First, right.end}
}
