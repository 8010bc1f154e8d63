package dlpack

import (
	"sync"
	"unsafe"

	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/mem/hostmem"
)

// slot is the C memory of one export, which uses one of the two structs.
type slot struct {
	versioned      cVersioned
	legacy         cLegacy
	shape, strides [core.MaxRank]int64
}

const slotsPerChunk = 256

// registry finds an export from the address that its deleter is given. Slots are never unmapped, and the one that
// has been idle longest is used next, so a consumer that wrongly deletes twice is unlikely to reach another export.
type registry struct {
	mu   sync.Mutex
	idle []*slot
	live map[uintptr]export
}

type export struct {
	slot    *slot
	release func()
}

// exports is global, because a deleter's only argument is the address of the struct.
var exports = &registry{live: map[uintptr]export{}}

// add registers an export. fill writes a slot and returns the address of the struct in it, which add also returns.
func (r *registry) add(release func(), fill func(*slot) uintptr) (uintptr, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.idle) < slotsPerChunk {
		if err := r.grow(); err != nil {
			return 0, err
		}
	}
	s := r.idle[0]
	r.idle = r.idle[1:]
	self := fill(s)
	r.live[self] = export{s, release}
	return self, nil
}

func (r *registry) grow() error {
	addr, err := hostmem.Alloc(slotsPerChunk * int(unsafe.Sizeof(slot{})))
	if err != nil {
		return err
	}
	chunk := at[[slotsPerChunk]slot](addr)
	for i := range chunk {
		r.idle = append(r.idle, &chunk[i])
	}
	return nil
}

// remove is the deleter of every export. It ignores an address that is not a live export.
func (r *registry) remove(self uintptr) {
	r.mu.Lock()
	e, live := r.live[self]
	if live {
		delete(r.live, self)
		r.idle = append(r.idle, e.slot)
	}
	r.mu.Unlock()
	if live {
		e.release()
	}
}
