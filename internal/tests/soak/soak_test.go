package soak

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"regexp"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/testutil/standin"
)

const goroutines = 64

var (
	seedFlag = flag.Uint64("soak.seed", 0, "the seed of every goroutine's choices; 0 draws one")
	duration = flag.Duration("soak.duration", 2*time.Second, "how long to go on at least")
	patience = flag.Duration("soak.patience", 90*time.Second, "how long one operation may take before that is a hang")
	skip     = flag.String("soak.skip", "", "a regexp of operations to leave out, such as '^ranks/'")
	only     = flag.String("soak.only", "", "a regexp of the operations to run, such as '^(turns|graph)/'")
)

// operation is one step of a worker. run reports false if it got nowhere, for want of memory or of its turn.
type operation struct {
	name   string
	weight int
	run    func(*worker) bool
	// require says why the device cannot do it. Nil means that all can.
	require func(*world) error
}

var operations = slices.Concat(allocatorOps, pressureOps, ownershipOps, streamOps, transferOps, copyOps, computeOps,
	graphOps, foreignOps, safetensorsOps, shareOps, servedOps, turnOps, hostmapOps, rankOps, observeOps)

func feature(f gpumem.Feature) func(*world) error {
	return func(w *world) error { return w.dev.Require(f) }
}

// tally counts how often an operation was tried, and how often it got somewhere.
type tally struct {
	operation
	tried, done, nanoseconds atomic.Int64
}

func TestSoak(t *testing.T) { rehearseAndSoak(t, target{}) }

// The stand-in is no GPU. It runs the CUDA back end, kernels and NCCL, and checks the rules of their calls.
func TestSoakOnTheStandIn(t *testing.T) {
	if testing.Short() || strings.HasPrefix(os.Getenv("GPUMEM_DEVICE"), "cuda") {
		t.Skip("it is left out under -short, and where there is a GPU")
	}
	cuda := standin.New(t, standin.Config{})
	rehearseAndSoak(t, target{"cuda:0", cuda.Path, standin.NewNCCL(t, cuda, standin.NCCLConfig{}).Path})
}

func rehearseAndSoak(t *testing.T, on target) {
	seed := *seedFlag
	for seed == 0 {
		seed = rand.Uint64N(1e9)
	}
	t.Logf("-soak.seed %d", seed)
	dog := startWatchdog(seed)
	defer dog.stop()

	// A rehearsal starts whatever a process starts only once, so that it does not count as a leak.
	soak(t, on, seed, dog, func(w *world) {
		w.together(1, func(one *worker) {
			for _, op := range w.tallies {
				one.perform(op)
			}
		})
	})
	before := takeCensus()
	soak(t, on, seed, dog, (*world).mix)
	before.expectReturn(t)
}

func soak(t *testing.T, on target, seed uint64, dog *watchdog, use func(*world)) {
	w := &world{t: t, seed: seed, dog: dog, target: on}
	// After a failure the device stays open, since closing it could hang and would only report the same again.
	for _, phase := range []func(){
		func() { w.alone("set up", w.open) },
		func() { use(w) },
		func() { w.alone("close", w.close) },
	} {
		if phase(); t.Failed() {
			t.FailNow()
		}
	}
}

func skipped(name string) bool {
	return *skip != "" && regexp.MustCompile(*skip).MatchString(name) || !regexp.MustCompile(*only).MatchString(name)
}

// choose lists the operations that the device can do.
func (w *world) choose() {
	for _, op := range operations {
		switch {
		case skipped(op.name):
		case op.require != nil && op.require(w) != nil:
			w.leftOut = append(w.leftOut, fmt.Sprintf("%s: %v", op.name, op.require(w)))
		default:
			w.tallies = append(w.tallies, &tally{operation: op})
		}
	}
}

// mix goes on past the duration, on a slow machine, until everything has happened.
func (w *world) mix() {
	var deck []*tally
	for _, op := range w.tallies {
		deck = append(deck, slices.Repeat([]*tally{op}, op.weight)...)
	}
	start := time.Now()
	w.halfTime = start.Add(*duration / 2)
	w.together(goroutines, func(one *worker) {
		for !w.t.Failed() && time.Since(start) < *duration {
			one.perform(pick(one, deck))
		}
		for !w.t.Failed() && time.Since(start) < *duration+*patience {
			missing := w.neverDone()
			if len(missing) == 0 && !w.neverShort() {
				break
			}
			if len(missing) == 0 {
				missing = slices.DeleteFunc(slices.Clone(w.tallies), func(op *tally) bool { return op.name != "pressure/wait" })
			}
			one.perform(pick(one, missing))
			time.Sleep(10 * time.Millisecond) // Leave the processors to the worker whose turn it is.
		}
	})
	w.report(time.Since(start))
	if w.t.Failed() {
		return
	}
	for _, op := range w.neverDone() {
		w.t.Errorf("%s never got anywhere in %d tries", op.name, op.tried.Load())
	}
	if w.neverShort() {
		w.t.Error("no request waited, so memory was never short")
	}
}

func (w *world) neverDone() []*tally {
	return slices.DeleteFunc(slices.Clone(w.tallies), func(op *tally) bool { return op.done.Load() > 0 })
}

func (w *world) neverShort() bool {
	return *skip+*only == "" && w.dev.Stats().Kinds[gpumem.GPU].Waits == 0
}

// together runs count workers, each of which ends by checking and freeing what it has.
func (w *world) together(count int, work func(*worker)) {
	var all sync.WaitGroup
	for id := range count {
		one := w.newWorker(fmt.Sprint("goroutine ", id), uint64(id))
		all.Go(func() {
			_ = one.guard(func() { // It has been reported.
				one.s = one.newStream()
				work(one)
				one.leave()
			})
		})
	}
	all.Wait()
}

func (w *world) alone(name string, work func(*worker)) {
	one := w.newWorker(name, goroutines)
	_ = one.guard(func() { work(one) }) // It has been reported.
}

func (w *world) report(took time.Duration) {
	var lines strings.Builder
	var total int64
	for _, op := range w.tallies {
		total += op.done.Load()
		mean := time.Duration(op.nanoseconds.Load() / max(op.tried.Load(), 1)).Round(time.Microsecond)
		fmt.Fprintf(&lines, "\n%-24s %8d of %8d tries, %v each", op.name, op.done.Load(), op.tried.Load(), mean)
	}
	for _, line := range w.leftOut {
		lines.WriteString("\nleft out " + line)
	}
	gpu := w.dev.Stats().Kinds[gpumem.GPU]
	w.t.Logf("%v, %v: %d operations, %s verified, %d page moves, %d waits, %d refusals, %d evictions, at most %s reserved%s",
		w.dev, took.Round(time.Millisecond), total, bytesize.Format(int(w.verified.Load())), gpu.PageMoves, gpu.Waits,
		gpu.Failures, w.evictions.Load(), bytesize.Format(gpu.PeakReserved), &lines)
}
