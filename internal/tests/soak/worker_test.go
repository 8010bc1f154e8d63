package soak

import (
	"context"
	"errors"
	"fmt"
	"math/bits"
	"math/rand/v2"
	"os"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/gpumem/gpumem"
)

const remembered = 40

// worker is one goroutine, with its stream and its buffers. All the work on those is ordered before the end of s.
type worker struct {
	*world
	name  string
	ctx   context.Context
	rng   *rand.Rand
	s     *gpumem.Stream
	items []*item
	// leaving has the sources of the items that this operation has freed, which a graph or an export may still use.
	leaving []*source

	mu     sync.Mutex // for the watchdog
	recent []string
	since  time.Time
}

func (w *world) newWorker(name string, sequence uint64) *worker {
	return &worker{world: w, name: name, ctx: w.t.Context(), rng: rand.New(rand.NewPCG(w.seed, sequence))}
}

// guard runs work under the watchdog, and reports its failure.
func (w *worker) guard(work func()) (err error) {
	w.note("start")
	defer w.dog.watch(w)()
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("%s: %v", w.name, cause)
			// The test's log would be lost if other workers now hung.
			fmt.Fprintf(os.Stderr, "-soak.seed %d: %v\n%s\n%s\n", w.seed, err, w.history(), debug.Stack())
			w.t.Error(err)
		}
	}()
	work()
	return nil
}

func (w *worker) perform(op *tally) {
	w.note("%s", op.name)
	start := time.Now()
	if op.tried.Add(1); op.run(w) {
		op.done.Add(1)
	} else {
		time.Sleep(time.Millisecond) // Those who wait for their turn would keep the processors from the one who has it.
	}
	w.tidy(mostItems)
	op.nanoseconds.Add(int64(time.Since(start)))
}

func (w *worker) leave() {
	w.note("leave")
	w.tidy(0)
	w.ok(w.s.Sync(w.ctx))
	w.ok(w.s.Close())
}

func (w *worker) note(format string, args ...any) {
	line := fmt.Sprintf(format, args...)
	w.mu.Lock()
	defer w.mu.Unlock()
	w.recent, w.since = append(w.recent[max(0, len(w.recent)-remembered):], line), time.Now()
}

func (w *worker) history() string {
	w.mu.Lock()
	defer w.mu.Unlock()
	return fmt.Sprintf("%s, until %v ago:\n\t%s", w.name, time.Since(w.since), strings.Join(w.recent, "\n\t"))
}

func (w *worker) expect(holds bool, format string, args ...any) {
	if !holds {
		panic(fmt.Sprintf(format, args...))
	}
}

// ok reports whether err is nil, and fails unless it is that or one of the excuses.
func (w *worker) ok(err error, excuses ...error) bool {
	if err == nil {
		return true
	}
	w.expect(slices.ContainsFunc(excuses, func(excuse error) bool { return errors.Is(err, excuse) }), "%v", err)
	w.note("  excused: %.120s", err)
	return false
}

// do is ok for a call that is repeated while another worker has put its memory to sleep.
func (w *worker) do(call func() error, excuses ...error) bool {
	return w.ok(repeatWhile(gpumem.ErrAsleep, call), excuses...)
}

func (w *worker) refuses(call func() error, want error) {
	err := repeatWhile(gpumem.ErrAsleep, call)
	w.expect(errors.Is(err, want), "got %v, want %v", err, want)
}

func repeatWhile(passing error, call func() error) error {
	for {
		if err := call(); !errors.Is(err, passing) {
			return err
		}
		time.Sleep(time.Millisecond)
	}
}

func pick[T any](w *worker, from []T) T { return from[w.rng.IntN(len(from))] }

// chance is true one time in n.
func (w *worker) chance(n int) bool { return w.rng.IntN(n) == 0 }

// upTo is from 1 to most, with every order of magnitude as likely.
func (w *worker) upTo(most int) int {
	return 1 + w.rng.IntN(min(most, 2<<w.rng.IntN(bits.Len(uint(most)))))
}

// soon ends after a few milliseconds at most, and sometimes has ended already.
func (w *worker) soon() (context.Context, context.CancelFunc) {
	return context.WithTimeout(w.ctx, time.Duration(w.upTo(8000)-1)*time.Microsecond)
}
