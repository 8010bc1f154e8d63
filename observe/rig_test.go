package observe_test

import (
	"bytes"
	"io"
	"strings"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/observe"
	"github.com/gpumem/gpumem/trace"
)

const (
	kib = 1 << 10
	mib = 1 << 20
)

func wantText(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("%q is missing from:\n%s", part, text)
		}
	}
}

// workload adds to the rig a pool, and functions that allocate from it under names that profiles show.
type workload struct {
	testdev.Rig
	pool *gpumem.Allocator
}

// newWorkload has a pool named "kv" with a limit of 256 MiB.
func newWorkload(t *testing.T) workload {
	r := testdev.NewRig(t)
	return workload{r, r.NewAllocator(gpumem.AllocatorConfig{Name: "kv", Limit: 256 * mib})}
}

// keep frees b when the test ends.
func keep(t *testing.T, b gpumem.Buffer) gpumem.Buffer {
	t.Cleanup(func() { _ = b.Free() })
	return b
}

func (r workload) loadWeights(size int) gpumem.Buffer { return must.Get(r.pool.Alloc(r.S, size)) }

func (r workload) serveRequest(size int) gpumem.Buffer { return must.Get(r.pool.Alloc(r.S, size)) }

// work leaves 64 MiB of weights and a request of 1000 bytes live, after ten requests of 1 MiB and a failure.
func (r workload) work(t *testing.T) {
	keep(t, r.loadWeights(64*mib))
	for range 10 {
		must.Pass(t, r.serveRequest(mib).Free())
	}
	if _, err := r.pool.Alloc(r.S, 512*mib); err == nil {
		t.Fatal("the limit did not hold")
	}
	keep(t, r.serveRequest(1000))
}

func (r workload) profile(rate int) *observe.Profile {
	return must.Get(observe.StartProfile(r.Dev, observe.ProfileConfig{SampleRate: rate}))
}

func written(t *testing.T, write func(io.Writer) error) []byte {
	t.Helper()
	var out bytes.Buffer
	must.Pass(t, write(&out))
	return out.Bytes()
}

// summary is what a trace comes to. Reading one checks the order of each address's events.
type summary struct{ allocs, frees, failures, live int }

var workSummary = summary{allocs: 12, frees: 10, failures: 1, live: 64*mib + 1000}

func summarize(t *testing.T, data []byte) (s summary) {
	t.Helper()
	log, err := trace.Read(bytes.NewReader(data))
	must.Pass(t, err)
	for _, e := range log.Events {
		switch e.Action {
		case trace.Allocate:
			s.allocs, s.live = s.allocs+1, s.live+e.Size
		case trace.Free:
			s.frees, s.live = s.frees+1, s.live-e.Size
		case trace.AllocateFailure:
			s.failures++
		}
	}
	return s
}
