package observe_test

import (
	"runtime"
	"testing"
	"weak"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/observe"
)

// A server's weights outlive any number of profiles.
func TestLiveBuffersDoNotKeepClosedObservers(t *testing.T) {
	r := testdev.NewRig(t)
	r.Alloc(gpumem.GPU, 100)
	open := must.Get(observe.StartProfile(r.Dev, observe.ProfileConfig{SampleRate: 1}))
	defer open.Close()
	history, profile := must.Get(observe.StartHistory(r.Dev, observe.HistoryConfig{})), must.Get(observe.StartProfile(r.Dev, observe.ProfileConfig{}))
	later := r.Alloc(gpumem.GPU, 3<<20)
	r.OK(history.Close(), profile.Close())
	weakHistory, weakProfile := weak.Make(history), weak.Make(profile)
	if runtime.GC(); weakHistory.Value() != nil || weakProfile.Value() != nil {
		t.Errorf("the history is kept: %v; the profile: %v", weakHistory.Value() != nil, weakProfile.Value() != nil)
	}

	r.Free(later)
	for _, site := range open.Sites() {
		if site.InUseBytes >= 3<<20 {
			t.Errorf("the profile that is still open missed a free: %+v", site)
		}
	}
}
