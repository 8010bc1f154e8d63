package engine

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/tidwall/btree"

	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/sys/spin"
)

// ErrUnknownAddress means that no live block has an address.
var ErrUnknownAddress = errors.New("it is not memory from gpumem, or it has been freed")

// Table holds the live blocks. The zero value is empty.
type Table struct {
	mu     spin.Mutex // also guards the counts of its devices and pools
	blocks byStart
	// ordered has the same blocks, from the first search for an address inside one. Most engines never search.
	ordered *btree.Map[uintptr, *block]
	spare   []*block // so that a warm Alloc makes no garbage
	// starts has, for addresses that CheckRange has found inside blocks, where those blocks started then.
	starts map[uintptr]uintptr
}

// maxSpare bounds what a table keeps after a burst of allocations.
const maxSpare = 1024

// Block describes one allocation.
type Block struct {
	Addr uintptr
	// Requested is the size that was asked for, and Size that rounded up to the alignment.
	Requested, Size int
	Pool            *Pool
	Graphs          *GraphPool // nil for ordinary memory
	Stream          uintptr
}

type block struct {
	Block
	owner  core.Buffer  // of ordinary memory; it may start before Addr
	offset int          // of Addr in owner
	stream *core.Stream // likewise
	loan   *loan        // if that stream is one
	others []user       // that have been recorded
	piece  *piece       // of graph memory
	// outlived is set if it has users that only a drain can show to have finished.
	outlived bool
}

// add fails if the block's pool has closed.
func (t *Table) add(b *block) error {
	t.mu.Lock()
	if b.Pool.closed {
		t.mu.Unlock()
		return errPoolClosed
	}
	var entry *block
	if last := len(t.spare) - 1; last >= 0 {
		entry, t.spare = t.spare[last], t.spare[:last]
	} else {
		entry = new(block)
	}
	*entry = *b
	if t.blocks.put(entry); t.ordered != nil {
		t.ordered.Set(b.Addr, entry)
	}
	b.Pool.count(&b.Block, +1)
	t.mu.Unlock()
	return nil
}

// remove moves the block that starts at addr out of the table.
func (t *Table) remove(addr uintptr, removed *block) bool {
	t.mu.Lock()
	entry := t.blocks.take(addr)
	if entry != nil {
		if t.ordered != nil {
			t.ordered.Delete(addr)
		}
		entry.Pool.count(&entry.Block, -1)
		if *removed, *entry = *entry, (block{}); len(t.spare) < maxSpare {
			t.spare = append(t.spare, entry)
		}
	}
	t.mu.Unlock()
	return entry != nil
}

// find copies the block that has an address anywhere in it.
func (t *Table) find(addr uintptr) (found block, ok bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if entry := t.blocks.get(addr); entry != nil {
		return *entry, true
	}
	if t.ordered == nil {
		t.ordered = new(btree.Map[uintptr, *block])
		for entry := range t.blocks.all {
			t.ordered.Set(entry.Addr, entry)
		}
	}
	t.ordered.Descend(addr, func(start uintptr, entry *block) bool {
		if ok = addr-start < uintptr(entry.Requested); ok {
			found = *entry
		}
		return false
	})
	return found, ok
}

// Find describes the block that has an address anywhere in it.
func (t *Table) Find(addr uintptr) (Block, error) {
	b, ok := t.find(addr)
	if !ok {
		return Block{}, fmt.Errorf("find %#x: %w", addr, ErrUnknownAddress)
	}
	return b.Block, nil
}

// Buffer is a view of ordinary memory, from an address to the end of its block.
func (t *Table) Buffer(addr uintptr) (core.Buffer, error) {
	b, ok := t.find(addr)
	if !ok || b.piece != nil {
		return core.Buffer{}, fmt.Errorf("find %#x: %w", addr, ErrUnknownAddress)
	}
	inside := int(addr - b.Addr)
	return b.owner.Slice(b.offset+inside, b.Requested-inside)
}

// Blocks lists those that keep chooses, by address. keep must not call the table.
func (t *Table) Blocks(keep func(*Block) bool) (blocks []Block) {
	t.mu.Lock()
	for entry := range t.blocks.all {
		if keep(&entry.Block) {
			blocks = append(blocks, entry.Block)
		}
	}
	t.mu.Unlock()
	slices.SortFunc(blocks, byAddress)
	return blocks
}

func byAddress(a, b Block) int { return cmp.Compare(a.Addr, b.Addr) }
