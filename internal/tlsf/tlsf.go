// Package tlsf keeps track of free ranges with a two-level segregated fit. It deals in numbers only, and knows no
// device. Every operation that allocates or frees takes a bounded number of steps.
//
// A Heap is not safe for concurrent use.
package tlsf

import "math/bits"

// Unit is the size that every address and size is a multiple of.
const Unit = 1 << unitBits

// MaxSize bounds a range.
const MaxSize = 1 << 47

const (
	unitBits = 8
	subBits  = 5 // each power of two is cut into 32 bins
	subCount = 1 << subBits
	levels   = 47 - unitBits - subBits + 2
)

// Block is a piece of a range, free or taken. It fills one cache line.
type Block struct {
	Addr uintptr
	Size int
	// Backed is how many of a free block's first bytes are known to have memory behind them. Splits and merges keep
	// it true; the owner lowers it before taking memory away, and may raise it.
	Backed int
	// Stamp is the greatest stamp under which any part of the block was released.
	Stamp uint64

	left, right *Block  // neighbours in the range
	next        *Block  // in a bin, or in the list of unused blocks
	link        **Block // what points to this block in its bin; nil unless it is free
}

// IsFree reports whether the block can be taken.
func (b *Block) IsFree() bool { return b.link != nil }

// Right is the next block of the range, or nil.
func (b *Block) Right() *Block { return b.right }

// Whole reports whether the block is all of its range.
func (b *Block) Whole() bool { return b.left == nil && b.right == nil }

// Heap holds the blocks of any number of ranges. Blocks of different ranges never merge.
type Heap struct {
	// Depth is how many blocks of a bin Find compares. 1 is quickest; more comes nearer to an exact best fit.
	Depth int

	levelMap uint64
	unused   *Block
	binMaps  [levels]uint32
	bins     [levels * subCount]*Block
}

// binOf maps a size to its bin. Up to 64 units, each size has its own.
func binOf(size int) uint {
	units := uint(size) >> unitBits
	shift := uint(bits.Len(units|subCount)-subBits-1) & 63
	return shift<<subBits + units>>shift
}

// AddRange adds free space, whose first backed bytes have memory behind them. The block that it returns stays the
// first of the range until RemoveRange.
func (h *Heap) AddRange(addr uintptr, size, backed int) *Block {
	b := h.newBlock()
	*b = Block{Addr: addr, Size: size, Backed: backed}
	h.insert(b)
	return b
}

// RemoveRange forgets a range, given as one free, whole block.
func (h *Heap) RemoveRange(b *Block) {
	h.remove(b)
	h.recycle(b)
}

// Find returns a free block of at least size bytes: the smallest that it sees, and of equals the lowest. It can
// miss a fit that lies deep in the size's own bin.
func (h *Heap) Find(size int) *Block {
	bin := binOf(size)
	if b := h.bins[bin]; b != nil {
		if b = h.tightest(b, size); b != nil {
			return b
		}
	}
	level := bin >> subBits
	above := h.binMaps[level] & (^uint32(1) << (bin % subCount))
	if above == 0 {
		higher := h.levelMap & (^uint64(1) << (level & 63))
		if higher == 0 {
			return nil
		}
		level = uint(bits.TrailingZeros64(higher))
		above = h.binMaps[level]
	}
	return h.tightest(h.bins[level<<subBits+uint(bits.TrailingZeros32(above))], size)
}

func (h *Heap) tightest(b *Block, size int) (best *Block) {
	for left := h.Depth; ; {
		if b.Size >= size && (best == nil || b.Size < best.Size || b.Size == best.Size && b.Addr < best.Addr) {
			best = b
		}
		if left--; left <= 0 || b.next == nil {
			return best
		}
		b = b.next
	}
}

// Take marks the first size bytes of the free block b as taken. The rest becomes a new free block.
func (h *Heap) Take(b *Block, size int) {
	h.remove(b)
	if b.Size == size {
		return
	}
	rest := h.newBlock()
	rest.Addr, rest.Size = b.Addr+uintptr(size), b.Size-size
	rest.Backed, rest.Stamp = max(b.Backed-size, 0), b.Stamp
	rest.left, rest.right = b, b.right
	if b.right != nil {
		b.right.left = rest
	}
	b.right, b.Size, b.Backed = rest, size, min(b.Backed, size)
	h.insert(rest)
}

// Release frees a taken block and merges it with its free neighbours.
func (h *Heap) Release(b *Block) {
	if right := b.right; right != nil && right.IsFree() {
		h.remove(right)
		h.absorb(b, right)
	}
	if left := b.left; left != nil && left.IsFree() {
		h.remove(left)
		h.absorb(left, b)
		b = left
	}
	h.insert(b)
}

func (h *Heap) absorb(b, right *Block) {
	if b.Backed == b.Size {
		b.Backed += right.Backed
	}
	b.Size += right.Size
	b.Stamp = max(b.Stamp, right.Stamp)
	if b.right = right.right; b.right != nil {
		b.right.left = b
	}
	h.recycle(right)
}

func (h *Heap) insert(b *Block) {
	bin := binOf(b.Size)
	head := &h.bins[bin]
	if b.next = *head; b.next != nil {
		b.next.link = &b.next
	}
	*head, b.link = b, head
	h.binMaps[bin>>subBits] |= 1 << (bin % subCount)
	h.levelMap |= 1 << (bin >> subBits & 63)
}

func (h *Heap) remove(b *Block) {
	if *b.link = b.next; b.next != nil {
		b.next.link, b.link = b.link, nil
		return
	}
	b.link = nil
	// Written so that it compiles to conditional moves: whether a bin empties is unpredictable.
	bin := binOf(b.Size)
	var binBit uint32
	if h.bins[bin] == nil {
		binBit = 1
	}
	remaining := h.binMaps[bin>>subBits] &^ (binBit << (bin % subCount))
	h.binMaps[bin>>subBits] = remaining
	var levelBit uint64
	if remaining == 0 {
		levelBit = 1
	}
	h.levelMap &^= levelBit << (bin >> subBits & 63)
}

func (h *Heap) newBlock() *Block {
	b := h.unused
	if b == nil {
		return new(Block)
	}
	h.unused = b.next
	return b
}

func (h *Heap) recycle(b *Block) {
	b.next, h.unused = h.unused, b
}
