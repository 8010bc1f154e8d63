package tlsf

import (
	"errors"
	"fmt"
)

// Check returns the first fault that it finds in a heap that has the given ranges.
func (h *Heap) Check(ranges []Range) error {
	free := map[*Block]bool{}
	for _, r := range ranges {
		for b := range r.First.Onward() {
			if err := b.check(); err != nil {
				return fmt.Errorf("the block of %d bytes at %#x %w", b.Size, b.Addr, err)
			}
			if b.IsFree() {
				free[b] = true
			}
		}
	}
	for b := range h.FreeBlocks(Unit) {
		if !free[b] || *b.link != b {
			return fmt.Errorf("a bin has a block at %#x that is not a free one of a range", b.Addr)
		}
		if head := h.bins[binOf(b.Size)]; head == &h.end || b.next != &h.end && binOf(b.next.Size) != binOf(b.Size) {
			return fmt.Errorf("the block of %d bytes at %#x is in the wrong bin", b.Size, b.Addr)
		}
		delete(free, b)
	}
	for b := range free {
		return fmt.Errorf("the free block at %#x is in no bin that a search would visit", b.Addr)
	}
	return nil
}

func (b *Block) check() error {
	switch right := b.right; {
	case b.Size <= 0 || b.Size%Unit != 0 || b.Addr%Unit != 0:
		return errors.New("is not whole units")
	case b.Backed < 0 || b.Backed > b.Size:
		return fmt.Errorf("has %d bytes backed", b.Backed)
	case right.left != b || right.Size > 0 && right.Addr != b.End():
		return errors.New("does not end where its neighbour starts")
	case b.IsFree() && right.IsFree():
		return errors.New("has not merged with its free neighbour")
	}
	return nil
}
