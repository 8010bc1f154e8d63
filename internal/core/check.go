package core

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/gpumem/gpumem/internal/sys/invariants"
)

// verify checks the shard in a build with the tag gpumem_invariants. The caller holds the lock.
func (sh *shard) verify() {
	if invariants.Enabled && sh.checks.Due(len(sh.entries)) {
		invariants.Must(cmp.Or(sh.checkEntries(), sh.Check()))
	}
}

// checkEntries returns the first fault that it finds in the shard's entries and counters.
func (sh *shard) checkEntries() error {
	unused := map[*entry]bool{}
	for _, e := range sh.unused {
		if unused[e] || e.live || e.refs != 0 {
			return errors.New("an entry is in the unused list twice, or while it is live or acquired")
		}
		unused[e] = true
	}
	retained := map[*entry]int{}
	for _, e := range sh.entries {
		if e.live && e.base() != e {
			retained[e.base()]++
		}
	}
	// A base that nothing keeps is still counted as in use until its last ref has gone, but not while it is released.
	var least, most struct{ bytes, bases, rounding int }
	for _, e := range sh.entries {
		if unused[e] || e.base() != e {
			continue
		}
		if err := e.check(retained[e]); err != nil {
			return fmt.Errorf("the entry for %#x %w", e.addr(), err)
		}
		delete(retained, e)
		if e.isAnchor() {
			continue
		}
		m := e.memory()
		rounding := sh.alloc.space(&m) - m.size
		most.bytes, most.bases, most.rounding = most.bytes+m.size, most.bases+1, most.rounding+rounding
		if e.kept() {
			least.bytes, least.bases, least.rounding = least.bytes+m.size, least.bases+1, least.rounding+rounding
		}
	}
	switch bases := int(sh.allocs - sh.frees); {
	case len(retained) > 0:
		return errors.New("a retained owner points at a base that has been released")
	case bases > 0 && sh != sh.alloc.shared && !sh.active.Load():
		return errors.New("a shard that has buffers is not active")
	case sh.inUse < least.bytes || sh.inUse > most.bytes:
		return fmt.Errorf("%d bytes are counted as in use, and the entries have %d", sh.inUse, least.bytes)
	case bases < least.bases || bases > most.bases:
		return fmt.Errorf("%d buffers are counted as live, and the entries have %d", bases, least.bases)
	case sh.rounding < least.rounding || sh.rounding > most.rounding:
		return fmt.Errorf("%d bytes are counted as rounding, and the entries have %d", sh.rounding, least.rounding)
	}
	return nil
}

// check takes a base that is not in the unused list, and the number of retained owners that point at it.
func (e *entry) check(retained int) error {
	m := e.memory()
	switch {
	case e.refs < 0:
		return errors.New("was released more often than acquired")
	case !e.kept() && e.refs == 0:
		return errors.New("is kept by nothing, and has not been released")
	case !e.plain && e.detail.keepers != retained+e.detail.holds:
		return fmt.Errorf("counts %d keepers, and has %d", e.detail.keepers, retained+e.detail.holds)
	case e.kept() && m.piece.Arena == &e.shard.Arena && (m.piece.Block.IsFree() || m.piece.Block.Size < m.size):
		return errors.New("owns a block that is free or too short")
	}
	return nil
}
