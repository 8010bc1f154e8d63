package observe_test

import (
	"bytes"
	"io"
	"strings"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/testdev"
	"github.com/gpumem/gpumem/observe"
	"github.com/gpumem/gpumem/trace"
)

const (
	kib = 1 << 10
	mib = 1 << 20
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// must is for calls whose failure is not what a test is about.
func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func wantText(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("%q is missing from:\n%s", part, text)
		}
	}
}

type rig struct {
	dev  *gpumem.Device
	s    *gpumem.Stream
	pool *gpumem.Allocator
}

// newRig has a pool named "kv" with a limit of 256 MiB.
func newRig(t *testing.T) rig {
	dev := testdev.Open(t)
	return rig{dev, testdev.NewStream(t, dev), must(dev.NewAllocator(gpumem.AllocatorConfig{Name: "kv", Limit: 256 * mib}))}
}

// keep frees b when the test ends.
func keep(t *testing.T, b gpumem.Buffer) gpumem.Buffer {
	t.Cleanup(func() { _ = b.Free() })
	return b
}

func (r rig) loadWeights(size int) gpumem.Buffer { return must(r.pool.Alloc(r.s, size)) }

func (r rig) serveRequest(size int) gpumem.Buffer { return must(r.pool.Alloc(r.s, size)) }

// work leaves 64 MiB of weights and a request of 1000 bytes live, after ten requests of 1 MiB and a failure.
func (r rig) work(t *testing.T) {
	keep(t, r.loadWeights(64*mib))
	for range 10 {
		check(t, r.serveRequest(mib).Free())
	}
	if _, err := r.pool.Alloc(r.s, 512*mib); err == nil {
		t.Fatal("the limit did not hold")
	}
	keep(t, r.serveRequest(1000))
}

func (r rig) profile(rate int) *observe.Profile {
	return must(observe.StartProfile(r.dev, observe.ProfileConfig{SampleRate: rate}))
}

func written(t *testing.T, write func(io.Writer) error) []byte {
	t.Helper()
	var out bytes.Buffer
	check(t, write(&out))
	return out.Bytes()
}

// summary is what a trace comes to. Reading one checks the order of each address's events.
type summary struct{ allocs, frees, failures, live int }

var workSummary = summary{allocs: 12, frees: 10, failures: 1, live: 64*mib + 1000}

func summarize(t *testing.T, data []byte) (s summary) {
	t.Helper()
	log, err := trace.Read(bytes.NewReader(data))
	check(t, err)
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
