package core

import "github.com/gpumem/gpumem/internal/mem/timeline"

// Kept reports whether a Hold or a retained owner would keep b's memory alive past b's Free.
func (b Buffer) Kept() bool {
	base, err := b.lockOwner()
	if err != nil {
		return false
	}
	defer b.unlock()
	return !base.plain && base.detail.keepers > 0
}

// Marks is the present moment of every stream that has used b's memory. It makes no driver call.
func (b Buffer) Marks() []timeline.Mark {
	base, err := b.lockOwner()
	if err != nil {
		return nil
	}
	defer b.unlock()
	return base.appendMarks(nil)
}

// Fail marks every stream that has used b's memory, or that uses it later.
func (b Buffer) Fail(cause error) {
	if base, err := b.lockOwner(); err == nil {
		defer b.unlock()
		base.fail(cause)
	}
}

// Undo runs steps from the last to the first. It stops at one that fails, and Close goes on from there.
func (d *Device) Undo(steps []func() error) {
	undo := undoList(steps)
	d.releases.Do(undo.run)
}
