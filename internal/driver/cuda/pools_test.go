package cuda

import (
	"testing"

	"github.com/gpumem/gpumem/internal/testutil/must"
)

func TestEventsOfFreesDoNotGrowWithStreams(t *testing.T) {
	onBoth(t, func(t *testing.T, f fixture) {
		pool := must.Get(f.NewPool())
		f.later(func() error { return f.DestroyPool(pool) })
		for range keptFreeEvents + 10 {
			s := f.stream()
			f.ok(f.PoolFree(pool, s, must.Get(f.PoolAlloc(pool, s, 256))))
			f.sync(s)
		}
		if kept := len(f.frees.latest); kept > keptFreeEvents {
			t.Errorf("%d events are kept", kept)
		}
		f.ok(f.TrimPool(pool, 0))
		if usage := must.Get(f.PoolUsage(pool)); usage.Reserved != 0 {
			t.Errorf("%d bytes are reserved after a trim", usage.Reserved)
		}
	})
}
