package trace_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/trace"
)

func TestFit(t *testing.T) {
	testdev.NeedLinux(t, "pools that move pages")
	dev := testdev.Open(t)
	// Half of each of ten pages stays live, and then five whole pages are needed: 20 MiB live in 30 MiB of pages.
	var scattered []string
	for i := 1; i <= 20; i++ {
		scattered = append(scattered, fmt.Sprintf("allocate,%x,%d,0", i, mib))
	}
	for i := 1; i <= 20; i += 2 {
		scattered = append(scattered, fmt.Sprintf("free,%x,0,0", i))
	}
	scattered = append(scattered, fmt.Sprintf("allocate,ff,%d,0", 10*mib))
	for want, rows := range map[int][]string{0: nil, 2 * mib: {"allocate,a,1,0"}, 4 * mib: {"allocate,a,2097153,0"}, 30 * mib: scattered} {
		log := parse(t, rows...)
		config := trace.ReplayConfig{Allocator: gpumem.AllocatorConfig{Limit: 1}, WarmPasses: 1}
		fit, err := trace.Fit(t.Context(), dev, log, config)
		if err != nil || fit.Stats.Limit != want {
			t.Fatalf("got %+v, %v; want %d", fit, err, want)
		}
		if config.Allocator.Limit = want - 2*mib; config.Allocator.Limit > 0 {
			if _, err := trace.Replay(t.Context(), dev, log, config); !errors.Is(err, gpumem.ErrOutOfMemory) {
				t.Errorf("a step below %d gave %v", want, err)
			}
		}
	}
}

func TestFitFailures(t *testing.T) {
	dev := testdev.Open(t)
	huge := parse(t, fmt.Sprintf("allocate,a,%d,0", 2*dev.Info().Memory))
	if _, err := trace.Fit(t.Context(), dev, huge, trace.ReplayConfig{}); !errors.Is(err, gpumem.ErrOutOfMemory) {
		t.Errorf("twice the device gave %v", err)
	}
	var none context.Context
	if _, err := trace.Fit(none, dev, huge, trace.ReplayConfig{}); err == nil || !strings.Contains(err.Error(), "context is nil") {
		t.Errorf("no context gave %v", err)
	}
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	if _, err := trace.Fit(ctx, dev, parse(t, "allocate,a,1,0"), trace.ReplayConfig{}); !errors.Is(err, context.Canceled) {
		t.Errorf("a cancelled search gave %v", err)
	}
}

func TestWatchSeesOnlyTheColdPass(t *testing.T) {
	var seen [][2]int
	watch := func(event int, a *gpumem.Allocator) { seen = append(seen, [2]int{event, a.Stats().InUse}) }
	log := parse(t, "allocate,a,5,0", "free,c,1,0", "allocate,b,7,0", "free,a,5,0")
	_, err := trace.Replay(t.Context(), testdev.Open(t), log, trace.ReplayConfig{WarmPasses: 2, Watch: watch})
	if want := [][2]int{{0, 5}, {2, 12}, {3, 7}}; err != nil || !slices.Equal(seen, want) {
		t.Errorf("saw %v, %v", seen, err)
	}
}
