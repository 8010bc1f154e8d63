package share

import (
	"fmt"
	"maps"
	"os"
	"slices"
	"sync"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/ops"
)

// leasesPerFrame keeps a release far below maxFrame.
const leasesPerFrame = 1 << 16

// ledger is a client's account of what it maps and what it owes the owner. It outlives the client for as long as
// any of that memory is in use.
type ledger struct {
	dev     *core.Device
	link    link
	writing sync.Mutex

	mu       sync.Mutex
	mappings map[uint64]*mapping
	loans    map[*loan]struct{}
	released []uint64 // not sent yet
	closed   bool
}

// mapping is a chunk in this process.
type mapping struct {
	chunkInfo
	addr  uintptr
	unmap func()
	refs  int // under ledger.mu
}

// loan is a lease whose memory may be in use.
type loan struct{ buffer gpumem.Buffer }

func newLedger(dev *core.Device, l link) *ledger {
	return &ledger{dev: dev, link: l, mappings: map[uint64]*mapping{}, loans: map[*loan]struct{}{}}
}

// holds is true of a nil mapping only for an empty tensor.
func (m *mapping) holds(t tensorInfo) bool {
	if m == nil {
		return t.Size == 0
	}
	return t.Offset >= 0 && t.Size >= 0 && t.Offset <= m.Size && t.Size <= m.Size-t.Offset && (m.Writable || !t.Writable)
}

// mapChunk returns a reference, for unref. Only the request that has the client's turn calls it.
func (l *ledger) mapChunk(chunk chunkInfo, file *os.File) (*mapping, error) {
	l.mu.Lock()
	if m := l.mappings[chunk.ID]; m != nil {
		defer l.mu.Unlock()
		m.refs++
		return m, nil
	}
	l.mu.Unlock()
	if chunk.Size <= 0 || chunk.Size > core.MaxSize || chunk.Size%l.dev.Info().PageSize != 0 {
		return nil, fmt.Errorf("the owner sent a chunk of %d bytes, which is not a whole number of pages", chunk.Size)
	}
	addr, unmap, err := ops.MapShared(l.dev, file, chunk.Size, chunk.Writable)
	if err != nil {
		return nil, fmt.Errorf("map %s of the owner's memory: %w", bytesize.Format(chunk.Size), err)
	}
	m := &mapping{chunkInfo: chunk, addr: addr, unmap: unmap, refs: 1}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.mappings[chunk.ID] = m
	return m, nil
}

func (l *ledger) unref(m *mapping) {
	if m == nil {
		return
	}
	l.mu.Lock()
	m.refs--
	last := m.refs == 0
	if last {
		delete(l.mappings, m.ID)
	}
	l.mu.Unlock()
	if last {
		m.unmap()
	}
}

// wrap makes the owner of a leased tensor's bytes. It gives the lease back if it fails.
func (l *ledger) wrap(t tensorInfo, m *mapping) (gpumem.Buffer, error) {
	var addr uintptr
	lent, lease := new(loan), t.Lease
	l.mu.Lock()
	l.loans[lent] = struct{}{}
	if m != nil {
		m.refs++
		addr = m.addr + uintptr(t.Offset)
	}
	l.mu.Unlock()
	release := func() {
		l.unref(m)
		l.settle(lent, lease)
	}
	b, err := l.dev.Wrap(addr, t.Size, core.Wrapping{Kind: driver.GPU, KindKnown: true, ReadOnly: !t.Writable, Release: release})
	if err != nil {
		release()
		return gpumem.Buffer{}, err
	}
	lent.buffer = gpumem.Buffer(b.Handle())
	return lent.buffer, nil
}

// giveBack releases a lease that was never used.
func (l *ledger) giveBack(lease uint64) { l.settle(nil, lease) }

// settle leaves the writing to another goroutine, so that a Free does not wait for a stalled owner. The last release
// of a closed client is sent at once, since the process may be about to end.
func (l *ledger) settle(lent *loan, lease uint64) {
	l.mu.Lock()
	delete(l.loans, lent)
	l.released = append(l.released, lease)
	first, last := len(l.released) == 1, l.closed && len(l.loans) == 0
	l.mu.Unlock()
	if last {
		l.hangUp()
	} else if first {
		go l.flush()
	}
}

func (l *ledger) flush() {
	l.writing.Lock()
	defer l.writing.Unlock()
	l.mu.Lock()
	released := l.released
	l.released = nil
	l.mu.Unlock()
	for leases := range slices.Chunk(released, leasesPerFrame) {
		_ = l.write(request{Op: opRelease, Leases: leases}) // The owner retires what it does not hear about.
	}
}

// send follows the releases so far.
func (l *ledger) send(r request) error {
	l.flush()
	l.writing.Lock()
	defer l.writing.Unlock()
	return l.write(r)
}

// write closes a connection that may have half a frame in it.
func (l *ledger) write(r request) error {
	err := l.link.send(r)
	if err != nil {
		l.link.Close()
	}
	return err
}

func (l *ledger) hangUp() {
	l.flush()
	l.link.Close()
}

// close is called when no request is under way or will be.
func (l *ledger) close() {
	l.mu.Lock()
	l.closed = true
	loans := slices.Collect(maps.Keys(l.loans))
	l.mu.Unlock()
	for _, lent := range loans {
		_ = lent.buffer.Free() // Its owner may have been quicker.
	}
	if len(loans) == 0 {
		l.hangUp()
	}
}
