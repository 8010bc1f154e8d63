package share

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/format/display"
	"github.com/gpumem/gpumem/internal/sys/unixsock"
)

// This file has the roll's entries for shared memory that clients map. While this server lives, that memory is in the grant of the
// member that allocated it. The next keeper holds each entry as a lost share, until its clients have exited.

type clientProcess struct {
	PID   int    `json:"pid"`
	Birth string `json:"birth"`
}

func (c clientProcess) exited() bool {
	process := unixsock.FindProcess(c.PID, c.Birth)
	return process == nil || process.Exited()
}

// mappedChunk is a chunk of this server's.
type mappedChunk struct {
	pool        string
	size        int
	connections map[clientProcess]int // that have leases in it; 0 until the roll is tightened
}

// noteMapped returns once the roll lists the chunks for the client.
func (k *keeper) noteMapped(client clientProcess, exports []*core.Export) error {
	if client.Birth == "" {
		return nil // The next keeper could not find the process.
	}
	err := errServerClosed
	k.settleIf(func(time.Time) bool {
		for _, e := range exports {
			chunk := k.mapped[e.Chunk.ID]
			if chunk == nil {
				chunk = &mappedChunk{e.Allocator.Name(), e.Chunk.Size, map[clientProcess]int{}}
				k.mapped[e.Chunk.ID] = chunk
			}
			count, listed := chunk.connections[client]
			chunk.connections[client], k.roll.stale = count+1, k.roll.stale || !listed
		}
		err = nil
		return k.roll.stale
	})
	return err
}

// noteUnmapped leaves the file to tightenMapped, so that a client that takes and releases in a loop does not write it each time.
func (k *keeper) noteUnmapped(client clientProcess, id uint64) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if chunk := k.mapped[id]; chunk != nil && chunk.connections[client] > 0 && k.life.Err() == nil {
		chunk.connections[client]--
	}
}

func (k *keeper) tightenMapped() {
	for id, chunk := range k.mapped {
		before := len(chunk.connections)
		maps.DeleteFunc(chunk.connections, func(_ clientProcess, count int) bool { return count == 0 })
		if k.roll.stale = k.roll.stale || len(chunk.connections) < before; len(chunk.connections) == 0 {
			delete(k.mapped, id)
		}
	}
}

// mappedEntries makes one entry of a pool's chunks that have the same clients.
func (k *keeper) mappedEntries() (entries []rollEntry) {
	places := map[string]int{}
	for _, id := range slices.Sorted(maps.Keys(k.mapped)) {
		chunk := k.mapped[id]
		clients := slices.SortedFunc(maps.Keys(chunk.connections), func(a, b clientProcess) int { return cmp.Compare(a.PID, b.PID) })
		key := fmt.Sprint(clients, chunk.pool)
		if _, found := places[key]; !found {
			places[key] = len(entries)
			entries = append(entries, rollEntry{Name: "clients of " + display.Short(chunk.pool, maxMemberName-32), Clients: clients})
		}
		entries[places[key]].Bytes += chunk.size
	}
	return entries
}

// keepsClient reports whether a client of an earlier server's memory is left, and gives the account its PID.
func (a *account) keepsClient() bool {
	for ; len(a.clients) > 0; a.clients = a.clients[1:] {
		if !a.clients[0].exited() {
			a.pid = a.clients[0].PID
			return true
		}
	}
	return false
}
