package nccl

import (
	"context"
	"fmt"
	"slices"

	"github.com/gpumem/gpumem/internal/ranks"
)

// ncclCommRegister accepts any address. A collective then exports the one allocation or page that holds it, and a
// buffer that does not suit that is ignored, mapped in part, or hangs the ranks. So such buffers never reach NCCL.

// eligibility is what NCCL can do with one rank's buffer.
type eligibility struct {
	Obstacle    string // why it must not be registered
	NetworkOnly bool   // it is from cuMemAlloc, which NCCL does not map between the GPUs of a node
}

func (r *Registration) eligibility() (eligibility, error) {
	if _, ours := r.comm.lib.PlacementOf(r.addr, r.size); ours {
		return eligibility{}, nil
	}
	backing, err := r.comm.dev.Driver().Optional().BackingOf(r.addr)
	switch {
	case err != nil:
		return eligibility{}, err
	case backing.Pooled:
		return eligibility{Obstacle: "is from the driver's pool, which NCCL cannot export"}, nil
	case backing.Mapped && !backing.Exportable:
		return eligibility{Obstacle: "is in pages that NCCL cannot export, as a pool's are"}, nil
	case r.addr+uintptr(r.size) > backing.End:
		return eligibility{Obstacle: "spans several pages or allocations, of which NCCL would see only the first"}, nil
	}
	return eligibility{NetworkOnly: !backing.Mapped}, nil
}

// agreeToRegister reports whether all ranks register their buffers, since they must all or none, and notes any reason.
func (r *Registration) agreeToRegister(ctx context.Context) (bool, error) {
	const advice = "; allocate it from nccl.NewResource"
	own, err := r.eligibility()
	all, err := ranks.Gather(ctx, r.comm.group, "NCCL buffer checked", own, err)
	if err != nil {
		return false, err
	}
	unfit := slices.IndexFunc(all, func(e eligibility) bool { return e.Obstacle != "" })
	limited := slices.IndexFunc(all, func(e eligibility) bool { return e.NetworkOnly })
	switch {
	case unfit >= 0:
		r.addReason(fmt.Sprintf("not registered: the buffer of rank %d %s", unfit, all[unfit].Obstacle) + advice)
		return false, nil
	case limited >= 0 && slices.Contains(all, eligibility{}):
		r.addReason(fmt.Sprintf("not registered: the buffer of rank %d is from cuMemAlloc and another rank's is not, which NCCL forbids", limited) + advice)
		return false, nil
	case limited >= 0:
		r.addReason("the buffer is from cuMemAlloc, which by default NCCL uses in place only on the network" + advice)
	}
	return true, nil
}
