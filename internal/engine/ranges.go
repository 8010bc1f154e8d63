package engine

import (
	"fmt"
	"iter"

	"github.com/gpumem/gpumem/internal/core"
)

// maxStarts bounds Table.starts.
const maxStarts = 4096

// CheckRange is for memory that may be of any origin. It refuses a range that touches the addresses of one of the pools,
// unless it lies in one live block that is awake. The driver cannot tell, since it sees only pages.
//
// With replayed, any memory that graphs keep passes too. PyTorch makes tensors of a replay's results without blocks.
func (t *Table) CheckRange(pools iter.Seq[*Pool], addr uintptr, size int, replayed bool) error {
	if size == 0 {
		return nil
	}
	b, live := t.around(addr, false)
	if live && size <= b.roomFrom(addr) {
		return b.Pool.errIfAsleep()
	}
	for p := range pools {
		touches, inGraphs := p.alloc.Locate(addr, size)
		if !touches {
			continue
		}
		if replayed && inGraphs {
			return p.errIfAsleep()
		}
		if b, live = t.around(addr, true); !live {
			return fmt.Errorf("the %d bytes at %#x touch %v outside its live blocks: %w", size, addr, p.alloc, ErrUnknownAddress)
		}
		if room := b.roomFrom(addr); room < size {
			return fmt.Errorf("it needs %d bytes, and the block has %d bytes from %#x on; as for the rest, %w", size, room, addr, ErrUnknownAddress)
		}
		return p.errIfAsleep()
	}
	return nil
}

func (b *Block) roomFrom(addr uintptr) int { return b.Requested - int(addr-b.Addr) }

func (p *Pool) errIfAsleep() error {
	if p.alloc.Asleep() {
		return core.ErrAsleep
	}
	return nil
}

// around is find without its tree, which would slow every later allocation. Unless search is set, it knows only the starts
// of blocks and what earlier searches found.
func (t *Table) around(addr uintptr, search bool) (Block, bool) {
	holds := func(b *block) bool { return b != nil && addr-b.Addr < uintptr(b.Requested) }
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, start := range [...]uintptr{addr, t.starts[addr]} {
		if b := t.blocks.get(start); holds(b) {
			return b.Block, true
		}
	}
	if !search {
		return Block{}, false
	}
	for b := range t.blocks.all {
		if holds(b) {
			if t.starts == nil || len(t.starts) >= maxStarts {
				t.starts = map[uintptr]uintptr{}
			}
			t.starts[addr] = b.Addr
			return b.Block, true
		}
	}
	return Block{}, false
}
