package share

import (
	"slices"
	"time"

	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/sys/unixsock"
)

// slowestPoll is the longest that the end of a lost client's process goes unnoticed.
const slowestPoll = 200 * time.Millisecond

// retireLeases keeps a lost client's memory from being reused, since the client may be alive. What it could only read
// comes back once its process has gone. What it could write never does: a child with the mapping, or work that an MPS
// server still runs for it, could damage the next owner's data.
func (c *session) retireLeases() {
	var lifts []func()
	var allocators []*core.Allocator
	for _, p := range c.leases {
		switch e := p.export; {
		case e.Chunk == nil:
		case p.info.Writable:
			e.Retire(core.MayWrite)
		default:
			if lifts = append(lifts, e.Retire(core.MayRead)); !slices.Contains(allocators, e.Allocator) {
				allocators = append(allocators, e.Allocator)
			}
		}
		p.unref()
	}
	if c.process == nil || len(lifts) == 0 {
		c.process.Close()
		return
	}
	go liftAtExit(c.process, lifts, allocators)
}

// liftAtExit outlives the server, as the memory does, and ends with the allocators at the latest.
func liftAtExit(process *unixsock.Process, lifts []func(), allocators []*core.Allocator) {
	defer process.Close()
	for pause := time.Millisecond; !process.Exited(); pause = min(2*pause, slowestPoll) {
		if allocators = slices.DeleteFunc(allocators, (*core.Allocator).Closed); len(allocators) == 0 {
			return
		}
		time.Sleep(pause)
	}
	for _, lift := range lifts {
		lift()
	}
}
