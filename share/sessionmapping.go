package share

import (
	"time"

	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/sys/unixsock"
)

// mappings is the chunks that count against the budget and that one client may map. The device has such a chunk back only when the
// last process unmaps it, whatever has become of the connection or the server. A nil mappings counts nothing.
type mappings struct {
	keeper *keeper
	client clientProcess
	leases map[uint64]int // by the chunk's ID
	listed bool           // the keeper has been told of any
}

// newMappings is nil with no budget, or if the end of the client's process could not be seen.
func (c *session) newMappings() *mappings {
	if c.server.keeper == nil || c.process == nil {
		return nil
	}
	pid := unixsock.PeerPID(c.link.UnixConn)
	return &mappings{keeper: c.server.keeper, client: clientProcess{pid, unixsock.BirthOf(pid)}, leases: map[uint64]int{}}
}

func (m *mappings) counts(e *core.Export) bool {
	return m != nil && e.Chunk != nil && e.Allocator.Budget().Shared()
}

// add comes before the client gets the leases. It fails if it is too late to tell the next keeper.
func (m *mappings) add(leased []*publication) error {
	var fresh []*core.Export
	for _, p := range leased {
		if e := p.export; m.counts(e) {
			if m.leases[e.Chunk.ID]++; m.leases[e.Chunk.ID] == 1 {
				fresh = append(fresh, e)
			}
		}
	}
	if len(fresh) == 0 {
		return nil
	}
	m.listed = true
	return m.keeper.noteMapped(m.client, fresh)
}

func (m *mappings) drop(released ...*publication) {
	for _, p := range released {
		if e := p.export; m.counts(e) {
			if m.leases[e.Chunk.ID]--; m.leases[e.Chunk.ID] == 0 {
				delete(m.leases, e.Chunk.ID)
				m.keeper.noteUnmapped(m.client, e.Chunk.ID)
			}
		}
	}
}

func (m *mappings) any() bool { return m != nil && len(m.leases) > 0 }

// end follows the end of the connection. If the client has not let go, it returns only once the process has exited or the server
// has closed. The leases stay open meanwhile, and so their memory stays in its owner's grant.
func (m *mappings) end(process *unixsock.Process) {
	if m == nil || !m.listed {
		return
	}
	for pause := time.Millisecond; m.any() && !process.Exited(); pause = min(2*pause, m.keeper.timing.Poll) {
		select {
		case <-time.After(pause):
		case <-m.keeper.life.Done():
			return
		}
	}
	for chunk := range m.leases {
		m.keeper.noteUnmapped(m.client, chunk)
	}
	m.keeper.change(func(time.Time) { m.keeper.tightenMapped() })
}
