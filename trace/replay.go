package trace

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"time"

	"github.com/gpumem/gpumem/internal/sys/callargs"

	"github.com/gpumem/gpumem"
)

// Warm passes stop at whichever of these comes first.
const (
	defaultWarmPasses = 9
	defaultWarmTime   = 2 * time.Second
)

// manyBlocks is how many live ones take a few hundred megabytes to keep track of.
const manyBlocks = 1 << 20

// ReplayConfig holds the settings of [Replay]. The zero value times a GPU pool with no limit.
type ReplayConfig struct {
	// Allocator describes the allocator that the replay makes, measures and closes. Its name defaults to "replay".
	Allocator gpumem.AllocatorConfig
	// Verify writes marks unique to each block at its start, at its end and in every 2 MiB page between, and checks
	// them when it is freed. There are then no warm passes.
	Verify bool
	// WarmPasses is how many passes follow the cold one. Zero means from one to nine, until they have taken two
	// seconds; a negative number means none.
	WarmPasses int
	// MaxStreams, if positive, bounds the streams that the replay makes, each of which takes about 30 KiB. The trace's
	// streams are dealt to them in the order of their first use.
	MaxStreams int
	// GrantRefusals allocates each request that the recorded program was refused, and frees it at once. Watch is then
	// called twice for it. By default they are left out.
	GrantRefusals bool
	// Watch, if set, is called after each event of the cold pass that reaches the allocator, with its index in the trace.
	// It may read the allocator's Stats and Segments. It adds to that pass's time, and nothing to the warm ones'.
	Watch func(event int, allocator *gpumem.Allocator)

	_ struct{}
}

// Result is what a replay measured.
type Result struct {
	Replayed       int // events that reach the allocator: not failures, empty blocks, or UnmatchedFrees
	UnmatchedFrees int // frees of blocks from before the trace began
	Leftovers      int // blocks that the trace never frees; they are freed after each pass, outside its time
	Streams        int // that the replayed events use
	PeakLive       int // the most bytes that the trace holds at once, as requested

	// Stats are the allocator's after the last pass, so its peak and counts cover all passes.
	Stats gpumem.AllocatorStats

	Cold time.Duration   // the first pass, with its checks if there were any
	Warm []time.Duration // each later pass

	_ struct{}
}

// NsPerEvent is the time for each replayed event in the median warm pass or, if there was none, in the cold pass.
func (r *Result) NsPerEvent() float64 {
	if r == nil || r.Replayed == 0 {
		return 0
	}
	pass := r.Cold
	if n := len(r.Warm); n > 0 {
		sorted := slices.Sorted(slices.Values(r.Warm))
		pass = (sorted[(n-1)/2] + sorted[n/2]) / 2
	}
	return float64(pass) / float64(r.Replayed)
}

// Replay runs t through a new allocator on dev, in order, from one goroutine, with a stream for each of the trace's
// unless config bounds them. A block that is freed on another stream than its own is used on that stream first.
//
// If the trace does not fit, the error wraps [gpumem.ErrOutOfMemory]; if a check fails, it wraps [ErrCorrupt].
// Replay releases all that it took, whatever happens.
func Replay(ctx context.Context, dev *gpumem.Device, t *Trace, config ReplayConfig) (*Result, error) {
	var result *Result
	p, err := planFor(t, config)
	if err == nil {
		result, err = replay(ctx, dev, t, p, config)
	}
	if err != nil {
		return nil, fmt.Errorf("trace: replay: %w", err)
	}
	return result, nil
}

func replay(ctx context.Context, dev *gpumem.Device, t *Trace, p *plan, config ReplayConfig) (result *Result, err error) {
	if err := callargs.CheckContext(ctx); err != nil {
		return nil, err
	}
	if dev == nil {
		return nil, errors.New("the device is nil")
	}
	if p.slots > manyBlocks {
		runtime.GC() // The handles come in one piece, which must not land on top of the planner's or an earlier replay's garbage.
	}
	run := &player{plan: p, trace: t, blocks: make([]gpumem.Buffer, p.slots), watch: config.Watch}
	defer func() { err = errors.Join(err, run.close()) }()
	if err := run.open(dev, config); err != nil {
		return nil, err
	}
	result = &Result{
		Replayed: p.steps.Len(), UnmatchedFrees: p.unmatchedFrees,
		Leftovers: len(p.leftovers), Streams: p.streams, PeakLive: p.peakLive,
	}
	if result.Cold, err = run.pass(ctx); err != nil {
		return nil, err
	}
	run.watch = nil
	for start := time.Now(); config.wantsMore(len(result.Warm), time.Since(start)); {
		took, err := run.pass(ctx)
		if err != nil {
			return nil, fmt.Errorf("warm pass %d: %w", len(result.Warm)+1, err)
		}
		result.Warm = append(result.Warm, took)
	}
	result.Stats = run.allocator.Stats()
	return result, nil
}

func (c *ReplayConfig) wantsMore(warmPasses int, spent time.Duration) bool {
	switch {
	case c.Verify:
		return false
	case c.WarmPasses != 0:
		return warmPasses < c.WarmPasses
	}
	return warmPasses == 0 || warmPasses < defaultWarmPasses && spent < defaultWarmTime
}
