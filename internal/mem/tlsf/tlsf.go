// Package tlsf keeps track of free ranges with a two-level segregated fit. It deals in numbers only, and knows no
// device. Every operation that allocates or frees takes a bounded number of steps.
//
// A Heap is not safe for concurrent use.
package tlsf

import (
	"math/bits"

	"github.com/gpumem/gpumem/internal/mem/slab"
)

// Unit is the size that every address and size is a multiple of.
const Unit = 1 << unitBits

// MaxSize bounds a range.
const MaxSize = 1 << 47

const (
	unitBits = 8
	subBits  = 5 // each power of two is cut into 32 bins
	subCount = 1 << subBits
	// Sizes up to MaxSize need 36 levels. A power of two lets a mask stand in for each bounds check.
	levels = 64
)

// Block is a piece of a range, free or taken. It fills one cache line.
type Block struct {
	Addr uintptr
	Size int
	// Backed is how many of a free block's first bytes are known to have memory behind them. Splits and merges keep
	// it true; the owner lowers it before taking memory away, and may raise it.
	Backed int
	// Stamp is the owner's to set. A split copies it, and a merge keeps the greater.
	Stamp uint64

	left, right *Block  // neighbours in the range; the last block's right is the range's end
	next        *Block  // in a bin, or in the list of unused blocks
	link        **Block // what points to this block in its bin; nil unless it is free
}

// IsFree reports whether the block can be taken.
func (b *Block) IsFree() bool { return b.link != nil }

// Left is the previous block of the range, or nil.
func (b *Block) Left() *Block { return b.left }

// Right is the next block of the range, or nil.
func (b *Block) Right() *Block {
	if b.right.Size == 0 {
		return nil
	}
	return b.right
}

// End is the address after the block.
func (b *Block) End() uintptr { return b.Addr + uintptr(b.Size) }

// Heap holds the blocks of any number of ranges. Blocks of different ranges never merge. The zero value is empty; a
// Heap must not be copied once it has a range.
//
// Whether a bin is empty cannot be predicted, so lists end in a block of size 0 rather than in nil, and the maps are
// updated with conditional moves rather than branches.
type Heap struct {
	// Depth is how many blocks of a bin Find compares. 1 is quickest; more comes nearer to an exact best fit.
	Depth int

	levelMap uint64
	unused   *Block
	fresh    slab.Slab[Block]
	end      Block
	binMaps  [levels]uint32
	bins     [levels * subCount]*Block
}

// binOf maps a size to its bin. Up to 64 units, each size has its own.
func binOf(size int) uint {
	units := uint(size) >> unitBits
	shift := uint(bits.Len(units|subCount)-subBits-1) & 63
	return (shift<<subBits + units>>shift) % (levels * subCount)
}

// Find returns a free block of at least size bytes: the smallest that it sees, and of equals the lowest. It can
// miss a fit that lies deep in the size's own bin.
func (h *Heap) Find(size int) *Block {
	if h.levelMap == 0 {
		return nil
	}
	bin := binOf(size)
	if h.Depth <= 1 {
		return h.firstFrom(bin + bit(h.bins[bin].Size < size))
	}
	if b := h.tightest(h.bins[bin], size); b != nil {
		return b
	}
	if b := h.firstFrom(bin + 1); b != nil {
		return h.tightest(b, size)
	}
	return nil
}

// firstFrom is the head of the first bin from this one on that is not empty, or nil.
func (h *Heap) firstFrom(bin uint) *Block {
	level := bin >> subBits
	from := ^uint32(0) << (bin % subCount)
	// The level counts only if one of its bins from this one on does.
	candidates := h.levelMap & (^uint64(0) << ((level + bit(h.binMaps[level%levels]&from == 0)) & 63))
	if candidates == 0 {
		return nil
	}
	found := uint(bits.TrailingZeros64(candidates)) % levels
	from |= -uint32(bit(found != level))
	return h.bins[found<<subBits+uint(bits.TrailingZeros32(h.binMaps[found]&from))%subCount]
}

func (h *Heap) tightest(b *Block, size int) (best *Block) {
	for left := h.Depth; left > 0 && b != &h.end; left, b = left-1, b.next {
		if b.Size >= size && (best == nil || b.Size < best.Size || b.Size == best.Size && b.Addr < best.Addr) {
			best = b
		}
	}
	return best
}

func bit(set bool) uint {
	if set {
		return 1
	}
	return 0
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
	b.right.left = rest
	b.right, b.Size, b.Backed = rest, size, min(b.Backed, size)
	h.insert(rest)
}

// Release frees a taken block and merges it with its free neighbours. It returns the merged block.
func (h *Heap) Release(b *Block) *Block {
	// Both neighbours are read before either is acted on, so that their cache misses overlap.
	left, right := b.left, b.right
	leftFree, rightFree := left != nil && left.IsFree(), right.IsFree()
	if rightFree {
		h.remove(right)
		h.absorb(b, right)
	}
	if leftFree {
		h.remove(left)
		h.absorb(left, b)
		b = left
	}
	h.insert(b)
	return b
}

// Split cuts a taken block after size bytes, and returns the rest, which is taken too.
func (h *Heap) Split(b *Block, size int) *Block {
	rest := h.newBlock()
	*rest = Block{Addr: b.Addr + uintptr(size), Size: b.Size - size, Backed: max(b.Backed-size, 0), Stamp: b.Stamp, left: b, right: b.right}
	b.right.left = rest
	b.right, b.Size, b.Backed = rest, size, min(b.Backed, size)
	return rest
}

// Merge adds to a taken block its right neighbour, which is taken too.
func (h *Heap) Merge(b *Block) { h.absorb(b, b.right) }

// Compact lets go of the descriptors that the heap keeps for later splits.
func (h *Heap) Compact() {
	// Those that share a page with a live one stay, and their stale links would keep the pages of every earlier Compact.
	for h.unused != nil {
		b := h.unused
		h.unused, b.left, b.right, b.next = b.next, nil, nil, nil
	}
	h.fresh = slab.Slab[Block]{}
}

func (h *Heap) absorb(b, right *Block) {
	if b.Backed == b.Size {
		b.Backed += right.Backed
	}
	b.Size += right.Size
	b.Stamp = max(b.Stamp, right.Stamp)
	b.right = right.right
	b.right.left = b
	h.recycle(right)
}

func (h *Heap) insert(b *Block) {
	bin := binOf(b.Size)
	head := &h.bins[bin]
	next := *head
	b.next, b.link, next.link, *head = next, head, &b.next, b
	h.binMaps[bin>>subBits] |= 1 << (bin % subCount)
	h.levelMap |= 1 << (bin >> subBits & 63)
}

func (h *Heap) remove(b *Block) {
	link, next := b.link, b.next
	*link, next.link, b.link = next, link, nil
	bin := binOf(b.Size)
	remaining := h.binMaps[bin>>subBits] &^ (uint32(bit(h.bins[bin] == &h.end)) << (bin % subCount))
	h.binMaps[bin>>subBits] = remaining
	h.levelMap &^= uint64(bit(remaining == 0)) << (bin >> subBits & 63)
}

func (h *Heap) newBlock() *Block {
	b := h.unused
	if b == nil {
		return h.fresh.New()
	}
	h.unused = b.next
	return b
}

func (h *Heap) recycle(b *Block) {
	b.next, h.unused = h.unused, b
}
