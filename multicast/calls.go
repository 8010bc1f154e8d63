package multicast

import (
	"fmt"

	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/internal/ranks"
)

type operation uint8

const (
	opBarrier operation = iota
	opAllReduce
	opBroadcast
	opAllGather
	opNorm
	opGatherResidual
	opEnd
)

func (o operation) String() string {
	return [...]string{"barrier", "all-reduce", "broadcast", "all-gather", "all-reduce and norm", "gather of the residual", "Close or Resize"}[o]
}

// call is what the ranks must agree on in a barrier or a collective.
type call struct {
	op                  operation
	elem                dtype.Type
	offset, size, count int
	root                int
	rest                uint32 // a hash of anything else
}

func (c call) String() string {
	if c.op == opBarrier || c.op == opEnd {
		return c.op.String()
	}
	text := fmt.Sprintf("%v of %d %v at byte %d", c.op, c.count, c.elem, c.offset)
	if c.op == opBroadcast {
		text += fmt.Sprintf(" from rank %d", c.root)
	}
	return text
}

// digest hashes the call together with history, the digest of the earlier calls.
func (c call) digest(history uint32) uint32 {
	return hash(history, int(c.op)+1, int(c.elem), c.offset, c.count, c.root, int(c.rest))
}

func hash(start uint32, fields ...int) uint32 {
	const golden = 0x9e3779b97f4a7c15
	h := uint64(start)
	for _, field := range fields {
		h = (h ^ uint64(field)) * golden
		h ^= h >> 32
	}
	return uint32(h)
}

// countCall numbers the call, and compares it with those of the other ranks that have come this far. The caller holds
// barriers.mu.
func (r *region) countCall(c call) error {
	earlier := r.history
	r.calls, r.history = r.calls+1, c.digest(earlier)
	if r.shared == nil || r.untracked.Load() {
		return nil
	}
	other, differs := r.shared.compare(r.rank, r.calls, r.history)
	if !differs {
		return nil
	}
	theirs := "something else"
	if r.shared.digest(other, r.calls).Load() == packDigest(r.calls, call{op: opEnd}.digest(earlier)) {
		theirs = opEnd.String()
	}
	return fmt.Errorf("%w: call %d on the memory is %v on rank %d, and %s on rank %d", ranks.ErrMismatch, r.calls, c, r.rank, theirs, other)
}

// announceEnd counts a Close or Resize as a call. A rank that returns early through a deferred Close would otherwise
// wait for the others to close, while they wait for its part in a collective.
func (r *region) announceEnd() {
	if r.err() != nil {
		return // A rank that does not know of the failure yet would report a mismatch in its place.
	}
	r.barriers.mu.Lock()
	defer r.barriers.mu.Unlock()
	var err error
	r.withWords(func() { err = r.countCall(call{op: opEnd}) })
	_ = r.failIf(err) // The caller's next call of the group reports it.
}
