package tlsf

import (
	"iter"
	"math/bits"
)

// FreeBlocks visits every free block of at least size bytes, from the largest bin down. The caller may change
// Backed and Stamp as it goes, and nothing else.
func (h *Heap) FreeBlocks(size int) iter.Seq[*Block] {
	return func(yield func(*Block) bool) {
		least := binOf(size)
		for level := bits.Len64(h.levelMap) - 1; level >= int(least>>subBits); level-- {
			for occupied := h.binMaps[level]; occupied != 0; {
				sub := bits.Len32(occupied) - 1
				occupied &^= 1 << sub
				for b := h.bins[level<<subBits+sub]; b != &h.end; b = b.next {
					if b.Size >= size && !yield(b) {
						return
					}
				}
			}
		}
	}
}

// Onward visits b and the blocks after it in its range.
func (b *Block) Onward() iter.Seq[*Block] {
	return func(yield func(*Block) bool) {
		for at := b; at != nil && yield(at); {
			at = at.Right()
		}
	}
}

// Fits visits every free block of at least size bytes, from the smallest bin up.
func (h *Heap) Fits(size int) iter.Seq[*Block] {
	return func(yield func(*Block) bool) {
		if h.levelMap == 0 {
			return
		}
		for b := h.firstFrom(binOf(size)); b != nil; {
			bin := binOf(b.Size)
			for ; b != &h.end; b = b.next {
				if b.Size >= size && !yield(b) {
					return
				}
			}
			b = h.firstFrom(bin + 1)
		}
	}
}
