package hostmap

import (
	"fmt"
	"io"
	"sync"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/driver"
)

// Block is one allocation.
type Block struct {
	_            [0]func()
	allocator    *Allocator
	owner, view  core.Buffer
	chunk        *chunk // nil if the block is empty
	device, host uintptr
	size         int

	mu   sync.RWMutex // read-held through the CPU's copies, so that the memory outlasts them
	gone error
}

// Len is the length in bytes.
func (b *Block) Len() int {
	if b == nil {
		return 0
	}
	return b.size
}

// Buffer is the device's side, for launches, copies and tensors. It is a view, so it cannot be freed or resized, and
// it expires with the block. Its Kind depends on the path.
func (b *Block) Buffer() gpumem.Buffer {
	if b == nil {
		return gpumem.Buffer{}
	}
	return gpumem.Buffer(b.view.Handle())
}

// rlock read-locks a live block, which keeps its memory in place. If it succeeds, the caller calls b.mu.RUnlock.
func (b *Block) rlock() error {
	if b == nil || b.allocator == nil {
		return errNoBlock
	}
	b.mu.RLock()
	err := b.gone
	if err == nil {
		err = b.allocator.check()
	}
	if err != nil {
		b.mu.RUnlock()
	}
	return err
}

// Bytes is the CPU's side. The slice is unchecked, and expires at Free. Under [GDRCopy], reading it is far slower
// than [Block.ReadAt].
func (b *Block) Bytes() ([]byte, error) {
	if err := b.rlock(); err != nil {
		return nil, fail("bytes", err)
	}
	defer b.mu.RUnlock()
	return driver.Bytes(b.host, b.size), nil
}

// WriteAt copies p into the CPU's side, for a later [Allocator.Flush]. A write that would pass the end writes nothing.
func (b *Block) WriteAt(p []byte, offset int64) (n int, err error) {
	if err := b.rlock(); err != nil {
		return 0, fail("write", err)
	}
	defer b.mu.RUnlock()
	if err = b.checkBounds(offset, len(p)); err == nil && len(p) > 0 {
		err = b.chunk.write(b.host+uintptr(offset), p)
	}
	if err != nil {
		return 0, fail("write", err)
	}
	return len(p), nil
}

// ReadAt copies from the CPU's side, as of the last [Allocator.Fetch] at least. As [io.ReaderAt] asks, a read that
// would pass the end gives the bytes up to it, and [io.EOF].
func (b *Block) ReadAt(p []byte, offset int64) (n int, err error) {
	if err := b.rlock(); err != nil {
		return 0, fail("read", err)
	}
	defer b.mu.RUnlock()
	if offset < 0 {
		return 0, fail("read", b.checkBounds(offset, len(p)))
	}
	if n = int(min(int64(len(p)), max(int64(b.size)-offset, 0))); n > 0 {
		if err := b.chunk.read(p[:n], b.host+uintptr(offset)); err != nil {
			return 0, fail("read", err)
		}
	}
	if n < len(p) {
		return n, io.EOF
	}
	return n, nil
}

func (b *Block) checkBounds(offset int64, size int) error {
	switch {
	case offset < 0:
		return fmt.Errorf("the offset %d is negative", offset)
	case size < 0:
		return fmt.Errorf("the size %d is negative", size)
	case int64(size) > int64(b.size)-offset:
		return fmt.Errorf("%d bytes at offset %d are past the end of a block of %d", size, offset, b.size)
	}
	return nil
}

// Free does not wait for any stream: the memory is reused only once the work queued on its Buffer has finished.
// Afterwards the block and its Buffer fail with [gpumem.ErrFreed]. Freeing nil does nothing.
func (b *Block) Free() error {
	if b == nil || b.allocator == nil {
		return nil
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.gone != nil {
		return fail("free", b.gone)
	}
	b.gone = gpumem.ErrFreed
	b.allocator.unindex(b)
	return fail("free", b.owner.Free())
}

// revoke waits for the CPU's copies that are under way, and refuses later ones.
func (b *Block) revoke() {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.gone == nil {
		b.gone = errClosed
	}
}
