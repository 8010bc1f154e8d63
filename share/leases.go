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

// leaseTable tracks the chunks that a client has mapped and the leases that it has yet to release. It outlives the
// client for as long as any of that memory is in use.
type leaseTable struct {
	dev     *core.Device
	link    link
	writing sync.Mutex

	mu       sync.Mutex
	mappings map[uint64]*mapping
	active   map[*activeLease]struct{}
	released []uint64 // not sent yet
	closed   bool
}

// mapping is a chunk in this process.
type mapping struct {
	chunkInfo
	addr  uintptr
	unmap func()
	refs  int // under leaseTable.mu
}

// activeLease is a lease whose memory may be in use.
type activeLease struct{ buffer gpumem.Buffer }

func newLeaseTable(dev *core.Device, l link) *leaseTable {
	return &leaseTable{dev: dev, link: l, mappings: map[uint64]*mapping{}, active: map[*activeLease]struct{}{}}
}

// holds reports whether t lies inside m, with no more access than m has. A nil mapping holds only an empty tensor.
func (m *mapping) holds(t tensorInfo) bool {
	if m == nil {
		return t.Size == 0
	}
	return t.Offset >= 0 && t.Size >= 0 && t.Offset <= m.Size && t.Size <= m.Size-t.Offset && (m.Writable || !t.Writable)
}

// mapChunk maps a chunk, or finds its mapping, and returns a reference for unref. The caller holds Client.sem.
func (l *leaseTable) mapChunk(chunk chunkInfo, file *os.File) (*mapping, error) {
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

func (l *leaseTable) unref(m *mapping) {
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

// wrap makes a buffer for a leased tensor, whose Free releases the lease. If it fails, it releases the lease itself.
func (l *leaseTable) wrap(t tensorInfo, m *mapping) (gpumem.Buffer, error) {
	var addr uintptr
	active, lease := new(activeLease), t.Lease
	l.mu.Lock()
	l.active[active] = struct{}{}
	if m != nil {
		m.refs++
		addr = m.addr + uintptr(t.Offset)
	}
	l.mu.Unlock()
	release := func() {
		l.unref(m)
		l.queueRelease(active, lease)
	}
	b, err := l.dev.Wrap(addr, t.Size, core.Wrapping{Kind: driver.GPU, KindKnown: true, ReadOnly: !t.Writable, Release: release})
	if err != nil {
		release()
		return gpumem.Buffer{}, err
	}
	active.buffer = gpumem.Buffer(b.Handle())
	return active.buffer, nil
}

// releaseUnused releases a lease that was never used.
func (l *leaseTable) releaseUnused(lease uint64) { l.queueRelease(nil, lease) }

// queueRelease has another goroutine tell the owner, so that a Free does not wait for a stalled owner. The last release
// of a closed client is sent at once, since the process may be about to end.
func (l *leaseTable) queueRelease(active *activeLease, lease uint64) {
	l.mu.Lock()
	delete(l.active, active)
	l.released = append(l.released, lease)
	first, last := len(l.released) == 1, l.closed && len(l.active) == 0
	l.mu.Unlock()
	if last {
		l.hangUp()
	} else if first {
		go l.flush()
	}
}

func (l *leaseTable) flush() {
	l.writing.Lock()
	defer l.writing.Unlock()
	l.mu.Lock()
	released := l.released
	l.released = nil
	l.mu.Unlock()
	for leases := range slices.Chunk(released, leasesPerFrame) {
		_ = l.write(request{Op: opRelease, Leases: leases}) // If this is lost, the owner retires that memory.
	}
}

// send writes the pending releases, and then r.
func (l *leaseTable) send(r request) error {
	l.flush()
	l.writing.Lock()
	defer l.writing.Unlock()
	return l.write(r)
}

// write sends r. After an error it closes the connection, which may have half a frame in it.
func (l *leaseTable) write(r request) error {
	err := l.link.send(r)
	if err != nil {
		l.link.Close()
	}
	return err
}

func (l *leaseTable) hangUp() {
	l.flush()
	l.link.Close()
}

// close is called when no request is under way or will be.
func (l *leaseTable) close() {
	l.mu.Lock()
	l.closed = true
	active := slices.Collect(maps.Keys(l.active))
	l.mu.Unlock()
	for _, lease := range active {
		_ = lease.buffer.Free() // The user may have freed it already.
	}
	if len(active) == 0 {
		l.hangUp()
	}
}
