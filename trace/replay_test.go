package trace_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/trace"
)

const mib = 1 << 20

var strategies = []gpumem.Strategy{gpumem.Pool, gpumem.DriverPool, gpumem.Direct}

func parse(t *testing.T, rows ...string) *trace.Trace {
	t.Helper()
	log, err := trace.Read(strings.NewReader("Action,Pointer,Size,Stream\n" + strings.Join(rows, "\n")))
	if err != nil {
		t.Fatal(err)
	}
	return log
}

func TestReplayCounts(t *testing.T) {
	dev := testdev.Open(t)
	log := parse(t,
		"free,0xa,64,0", // allocated before the log began
		"allocate,0xa,1000,0",
		"allocate,(nil),0,0",
		"allocate,0xa,0,0", // an empty block may share an address
		"allocate failure,(nil),999999999999999,0",
		"allocate,0xb,5000000,0x10",
		"free,0xa,0,0",
		"free,(nil),0,0",
		"allocate,0xc,1,0",
		"free,0xa,1000,0x20",
		"allocate,0xa,7,0x20",
		"free,0xb,0,0x10",
	)
	for _, strategy := range strategies {
		for _, c := range []struct {
			config trace.ReplayConfig
			warm   int
		}{{trace.ReplayConfig{WarmPasses: 2}, 2}, {trace.ReplayConfig{WarmPasses: -1}, 0}, {trace.ReplayConfig{Verify: true}, 0}} {
			c.config.Allocator.Strategy = strategy
			r, err := trace.Replay(t.Context(), dev, log, c.config)
			if err != nil {
				t.Fatal(err)
			}
			got := []int{r.Replayed, r.UnmatchedFrees, r.Leftovers, r.Streams, r.PeakLive, len(r.Warm)}
			if want := []int{6, 1, 2, 3, 5001001, c.warm}; !slices.Equal(got, want) {
				t.Errorf("%+v: got %v, want %v", c.config, got, want)
			}
			if s := r.Stats; s.Allocs != int64(4*(1+c.warm)) || s.Frees != s.Allocs || s.InUse != 0 || s.PeakReserved < r.PeakLive {
				t.Errorf("%+v: the allocator reports %+v", c.config, s)
			}
		}
	}
}

func TestNsPerEvent(t *testing.T) {
	for want, r := range map[float64]trace.Result{
		0:   {Cold: 100},
		50:  {Replayed: 2, Cold: 100},
		2.5: {Replayed: 2, Cold: 100, Warm: []time.Duration{90, 4, 5}},
		3:   {Replayed: 2, Cold: 100, Warm: []time.Duration{90, 4, 5, 7}},
	} {
		if got := r.NsPerEvent(); got != want {
			t.Errorf("%+v: got %v, want %v", r, got, want)
		}
	}
}

func TestVerifyPassesOnManyStreams(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	var live [40]int
	log := &trace.Trace{}
	for range 2000 {
		i := random.IntN(len(live))
		event := trace.Event{Action: trace.Free, Pointer: uint64(i + 1), Size: live[i], Stream: random.Uint64N(5)}
		if live[i] = 0; event.Size == 0 {
			live[i] = 1 + random.IntN(1<<random.IntN(25))
			event.Action, event.Size = trace.Allocate, live[i]
		}
		log.Events = append(log.Events, event)
	}
	dev := testdev.Open(t)
	for _, strategy := range strategies {
		config := trace.ReplayConfig{Verify: true, Allocator: gpumem.AllocatorConfig{Strategy: strategy}}
		if r, err := trace.Replay(t.Context(), dev, log, config); err != nil || r.Replayed != len(log.Events) {
			t.Errorf("%s: got %+v, %v", strategy, r, err)
		}
	}
}

func TestFailedReplayLeavesNothingBehind(t *testing.T) {
	dev := testdev.Open(t) // which fails the test on a leak
	log := parse(t, "allocate,0xa,3000000,0", "allocate,0xb,30000000,0")
	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	for _, verify := range []bool{false, true} {
		config := trace.ReplayConfig{Verify: verify, Allocator: gpumem.AllocatorConfig{Limit: 16 * mib}}
		if _, err := trace.Replay(t.Context(), dev, log, config); !errors.Is(err, gpumem.ErrOutOfMemory) || !strings.Contains(err.Error(), "line 3") {
			t.Errorf("over the limit: %v", err)
		}
		if _, err := trace.Replay(cancelled, dev, log, config); !errors.Is(err, context.Canceled) {
			t.Errorf("cancelled: %v", err)
		}
		config.Allocator.Limit = -1
		if _, err := trace.Replay(t.Context(), dev, log, config); !strings.Contains(fmt.Sprint(err), "negative") {
			t.Errorf("a negative limit: %v", err)
		}
	}
}

// placed is a Resource that hands out the addresses that it is told to, whether or not they overlap.
type placed struct{ addresses []uintptr }

func (p *placed) Alloc(request gpumem.Request) (gpumem.Region, error) {
	region := gpumem.Region{Ptr: p.addresses[0], Size: request.Size}
	p.addresses = p.addresses[1:]
	return region, nil
}

func (p *placed) Free(gpumem.Region) error { return nil }

func TestVerifyCatchesOverlap(t *testing.T) {
	dev := testdev.Open(t)
	s, err := dev.NewStream()
	if err != nil {
		t.Fatal(err)
	}
	arena, err := s.Alloc(16 * mib)
	if err != nil {
		t.Fatal(err)
	}
	defer arena.Free()
	ptr, err := arena.Ptr(s)
	if err != nil {
		t.Fatal(err)
	}
	page := (ptr + 2*mib - 1) / (2 * mib) * (2 * mib)
	const large = 9*mib + 8
	for _, c := range []struct {
		name         string
		size, second int // the first block's size, and where in it a block of one byte lands
		corrupt      bool
	}{
		{"one byte", 1, 0, true},
		{"head", large, 0, true},
		{"first boundary", large, 2*mib - 256, true},
		{"middle boundary", large, 4*mib - 256, true},
		{"last boundary", large, 8*mib - 256, true},
		{"tail", large, 9 * mib, true},
		{"past the end", large, 9*mib + 256, false},
	} {
		for _, ending := range []string{"", "free,0xa,0,0"} {
			log := parse(t, fmt.Sprintf("allocate,0xa,%d,0", c.size), "allocate,0xb,1,0", ending)
			resource := &placed{[]uintptr{page + 256, page + 256 + uintptr(c.second)}}
			config := trace.ReplayConfig{Verify: true, Allocator: gpumem.AllocatorConfig{Strategy: gpumem.Direct, Resource: resource}}
			_, err := trace.Replay(t.Context(), dev, log, config)
			caught := errors.Is(err, trace.ErrCorrupt) && strings.Contains(err.Error(), "from line 2") &&
				strings.Contains(err.Error(), fmt.Sprintf("at offset %d,", c.second))
			if c.corrupt && !caught || !c.corrupt && err != nil {
				t.Errorf("%s, then %q: got %v", c.name, ending, err)
			}
		}
	}
}
