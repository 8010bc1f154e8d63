package engine

import (
	"testing"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/testutil/must"
)

// Each of these frees memory that not even its own stream can have again before a drain.
func TestAPoolWithNoLimitDoesNotGrowForEver(t *testing.T) {
	for name, c := range map[string]struct {
		kind  gpumem.Kind
		round func(r *rig, loan, private uintptr)
	}{
		"host memory on a loan":           {gpumem.Host, func(r *rig, loan, _ uintptr) { r.free(r.alloc(loan, large)) }},
		"host memory on a private stream": {gpumem.Host, func(r *rig, _, private uintptr) { r.free(r.alloc(private, large)) }},
		"recorded on a loan": {gpumem.GPU, func(r *rig, loan, _ uintptr) {
			addr := r.alloc(0, large)
			r.OK(r.table.RecordStream(addr, loan), r.table.Free(addr))
		}},
		"of a loan, and recorded on an adopted stream": {gpumem.GPU, func(r *rig, loan, _ uintptr) {
			addr := r.alloc(loan, large)
			r.OK(r.table.RecordStream(addr, 0), r.table.Free(addr))
		}},
		"loaded": {gpumem.GPU, func(r *rig, _, _ uintptr) {
			r.pool.Recover()
			r.free(must.Get(r.pool.Own(must.Get(r.pool.alloc.Alloc((*core.Stream)(r.S), large)))))
		}},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, gpumem.AllocatorConfig{Kind: c.kind})
			loan, _ := r.loan()
			private := r.adopted()
			r.OK(r.dev.Adopt(private, true))
			const drains = 5
			for range drains * minStranded / large {
				c.round(r, loan, private)
			}
			if reserved := r.allocator().Stats().PeakReserved; reserved > 2*minStranded || r.drains.Load() > drains {
				t.Errorf("it has reserved %d MiB, and waited for the device %d times", reserved/mib, r.drains.Load())
			}
		})
	}
}

func TestNoDrainIsSpentOnMemoryThatComesBackWithoutOne(t *testing.T) {
	r := newRig(t, gpumem.AllocatorConfig{})
	host := r.newPool(gpumem.AllocatorConfig{Kind: gpumem.Host})
	loan, _ := r.loan()
	adopted := r.adopted()
	for range 2 * minStranded / large {
		recorded := r.alloc(0, large)
		r.OK(r.table.RecordStream(recorded, adopted))
		r.free(recorded, r.alloc(loan, large), must.Get(host.Alloc(adopted, large, 0)))
	}
	r.wantDrains(false)
}

func TestABusyDeviceDoesNotHoldUpAPoolWithRoom(t *testing.T) {
	r := newRig(t, gpumem.AllocatorConfig{Kind: gpumem.Host, MaxWait: 10 * time.Millisecond})
	loan, _ := r.loan()
	r.stall(loan)
	for range 2 * minStranded / large {
		r.free(r.alloc(loan, large))
	}
	if pending := r.allocator().Stats().Breakdown.Pending; pending != 2*minStranded {
		t.Errorf("%d MiB are pending", pending/mib)
	}
}

func TestALargePoolStrandsMoreBeforeADrain(t *testing.T) {
	r := newRig(t, gpumem.AllocatorConfig{})
	loan, _ := r.loan()
	r.alloc(0, 3*minStranded)
	for range 2 * minStranded / large {
		addr := r.alloc(0, large)
		r.OK(r.table.RecordStream(addr, loan), r.table.Free(addr))
	}
	r.wantDrains(false)
}
