package engine

import (
	"errors"
	"fmt"
	"slices"

	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/driver"
)

// user is a stream that has been recorded on a block.
type user struct {
	stream *core.Stream
	loan   *loan // if the stream is one
}

func (u user) outlived() bool { return u.stream.Outlived() }

// RecordStream notes that a stream uses the block at an address, from now until its Free. It does nothing for 0.
func (t *Table) RecordStream(addr, handle uintptr) error {
	if addr == 0 {
		return nil
	}
	err := ErrUnknownAddress
	if b, ok := t.find(addr); ok {
		err = t.recordStream(&b, canonical(handle))
	}
	if err != nil {
		return fmt.Errorf("record stream %#x on %#x: %w", handle, addr, err)
	}
	return nil
}

func (t *Table) recordStream(b *block, handle uintptr) error {
	if b.piece != nil {
		if handle != b.Stream {
			b.piece.usedElsewhere.Store(true)
		}
		return nil
	}
	s, l, err := b.Pool.dev.stream(handle)
	if err != nil {
		return err
	}
	if s.Capturing() {
		_, err = b.owner.Ptr(s)
	} else {
		err = b.owner.NoteUse(s)
	}
	if err != nil || s == b.stream || !t.addUser(b, user{s, l}) {
		l.release()
	}
	return err
}

// addUser reports false if the block lists the stream already, or has been freed.
func (t *Table) addUser(b *block, u user) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	entry := t.blocks.get(b.Addr)
	if entry == nil || entry.owner != b.owner || slices.ContainsFunc(entry.others, func(old user) bool { return old.stream == u.stream }) {
		return false
	}
	// A block that outlives many streams must not collect them all.
	entry.others = slices.DeleteFunc(entry.others, func(old user) bool {
		entry.outlived = entry.outlived || old.outlived()
		return old.stream.Closed()
	})
	entry.others = append(entry.others, u)
	return true
}

// Free gives a block back. It does nothing for 0.
func (t *Table) Free(addr uintptr) error { return t.FreeOn(addr, nil, 0) }

// FreeOn is Free by a thread whose current stream on dev is current. That stream may well have used the block, so the
// block's own is linked to it first. dev may be nil.
func (t *Table) FreeOn(addr uintptr, dev *Device, current uintptr) error {
	if addr == 0 {
		return nil
	}
	var b block
	if !t.remove(addr, &b) {
		return t.errNotAStart(addr)
	}
	if b.piece != nil {
		b.Graphs.free(b.piece)
		return nil
	}
	current = canonical(current)
	// Nearly every free is this one.
	if b.Pool.onGPU && b.loan == nil && b.others == nil && !b.outlived && (current == b.Stream || dev == nil) && !b.stream.Closed() &&
		!b.stream.Outlived() {
		return failFree(addr, b.owner.Free())
	}
	return t.freeShared(&b, dev, current)
}

func failFree(addr uintptr, cause error) error {
	if cause == nil {
		return nil
	}
	return fmt.Errorf("free %#x: %w", addr, cause)
}

// freeShared is FreeOn for a block that has left the table, and may have to wait for more than its own stream.
func (t *Table) freeShared(b *block, dev *Device, current uintptr) error {
	err := b.coverUsers(dev, current)
	if err != nil && !errors.Is(err, driver.ErrDeviceLost) && !errors.Is(err, core.ErrClosed) && t.add(b) == nil {
		return fmt.Errorf("free %#x, which stays live: %w", b.Addr, err)
	}
	if err = b.owner.Free(); b.strands() {
		b.Pool.strand(b.Size)
	}
	b.loan.release()
	for _, u := range b.others {
		u.loan.release()
	}
	return failFree(b.Addr, err)
}

// coverUsers makes the free wait for work that the block's own streams do not show.
func (b *block) coverUsers(dev *Device, current uintptr) error {
	d := b.Pool.dev
	// The handle of a closed stream may be a new stream's by now.
	if dev == d && (current != b.Stream || b.stream.Closed()) && !d.link(b.stream, current) {
		if s := d.askable(current); s == nil || b.owner.NoteUse(s) != nil {
			b.outlived = true
		}
	}
	if b.outlived = b.outlived || b.stream.Outlived() || slices.ContainsFunc(b.others, user.outlived); !b.outlived {
		return nil
	}
	everyone, err := d.anyStream()
	if err != nil {
		return err
	}
	return b.owner.NoteUse(everyone)
}

func (t *Table) errNotAStart(addr uintptr) error {
	if b, ok := t.find(addr); ok {
		return fmt.Errorf("free %#x: %w: it is %d bytes into the block at %#x", addr, ErrInvalid, addr-b.Addr, b.Addr)
	}
	return fmt.Errorf("free %#x: %w", addr, ErrUnknownAddress)
}
