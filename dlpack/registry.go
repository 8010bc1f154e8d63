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

const slotsPerBlock = 256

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

// exports belongs to the process, because a deleter is given nothing else to start from.
var exports = &registry{live: map[uintptr]export{}}

// begin has fill write a slot, and returns the address of the struct that fill chose.
func (r *registry) begin(release func(), fill func(*slot) uintptr) (uintptr, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.idle) < slotsPerBlock {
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
	addr, err := hostmem.Alloc(slotsPerBlock * int(unsafe.Sizeof(slot{})))
	if err != nil {
		return err
	}
	block := at[[slotsPerBlock]slot](addr)
	for i := range block {
		r.idle = append(r.idle, &block[i])
	}
	return nil
}

// end is the deleter.
func (r *registry) end(self uintptr) {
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
