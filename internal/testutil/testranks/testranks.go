// Package testranks runs a test function as several ranks, and fails or kills one of them at a chosen step.
//
// Each collective call that a rank makes on a group after joining is a step, and so is each call of [Rank.Step].
package testranks

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/gpumem/gpumem/group"
	"github.com/gpumem/gpumem/internal/ranks"
	"github.com/gpumem/gpumem/internal/ranks/rankstore"
)

// ErrInjected is the error of the step that a Fault names. Other ranks get only its text.
var ErrInjected = errors.New("injected fault")

// Config describes a job.
type Config struct {
	Size int
	// Processes makes each rank a child process rather than a goroutine. The child runs the same test from its
	// start up to Run or Sweep, and ends it there; so each such call needs a test or subtest of its own.
	Processes bool
	// Env is added to each child's environment.
	Env []string
	// Nodes, if more than 1, has the ranks pose as those of so many machines, taken in turn.
	Nodes int
	// Timeout ends each rank's context; it is 30 seconds by default. A rank that outlives it by much fails the test.
	Timeout time.Duration
	// HeartbeatTimeout is 2 seconds by default, but the library's for the processes of one node, which could otherwise
	// fail each other on a busy machine.
	HeartbeatTimeout time.Duration
	Fault            Fault
	// Stall, if set, holds a goroutine rank at the fault's step until it returns.
	Stall func() `json:"-"`
}

// Fault is what goes wrong, and where.
type Fault struct {
	Rank int
	Step int // from 1; 0 is no fault
	// Kill ends the rank's process. A goroutine is cut off from the others as if it had died, and then gets
	// ErrInjected so that it can clean up. Without Kill, the step fails with ErrInjected.
	Kill bool
}

// Rank is what a rank's function is given. Its group is closed after the cleanups of the rank's test.
type Rank struct {
	*group.Group
	Ctx context.Context
	// Fault is the job's, on every rank.
	Fault Fault

	steps  atomic.Int64
	strike func()
}

// Func is one rank's part. If it fails its t, the group fails, so that the others do not wait.
type Func func(t *testing.T, r *Rank)

// Step counts a step, and returns ErrInjected if it is the one to fail.
func (r *Rank) Step() error {
	if r.Rank() != r.Fault.Rank || r.steps.Add(1) != int64(r.Fault.Step) {
		return nil
	}
	r.strike()
	return ErrInjected
}

// Run runs fn as each rank, and reports whether the fault's step was reached.
func Run(t *testing.T, cfg Config, fn Func) (struck bool) {
	t.Helper()
	if cfg.Processes {
		beChildOrClaim(t, fn)
	}
	return run(t, cfg, fn)
}

// Sweep runs the job with a fault at each step of each rank, of the kind that cfg.Fault.Kill says, and returns how
// many faults struck. For each rank the last run is one whose fault is never reached.
func Sweep(t *testing.T, cfg Config, fn Func) (faults int) {
	t.Helper()
	if cfg.Processes {
		beChildOrClaim(t, fn)
	}
	for cfg.Fault.Rank = range cfg.Size {
		for cfg.Fault.Step = 1; ; cfg.Fault.Step++ {
			struck := run(t, cfg, fn)
			if t.Failed() {
				t.Fatalf("with %+v", cfg.Fault)
			}
			if !struck {
				break
			}
			faults++
		}
	}
	return faults
}

// overtime is how long a rank may take to clean up after its context has ended.
const overtime = 10 * time.Second

func run(t *testing.T, cfg Config, fn Func) bool {
	t.Helper()
	cfg.Timeout = cmp.Or(cfg.Timeout, 30*time.Second)
	if cfg.Processes {
		return runProcesses(t, cfg)
	}
	// A goroutine cannot be stopped, and the panic shows where each one is.
	watchdog := time.AfterFunc(cfg.Timeout+overtime, func() { dumpAndExit(t.Name()) })
	defer watchdog.Stop()
	var struck atomic.Bool
	var all sync.WaitGroup
	store := new(rankstore.Memory)
	for rank := range cfg.Size {
		all.Go(func() {
			t.Run(fmt.Sprintf("rank%d", rank), func(t *testing.T) {
				play(t, cfg, rank, store, fn, func(r *Rank) {
					if cfg.Stall != nil {
						cfg.Stall()
					}
					if struck.Store(true); cfg.Fault.Kill {
						(*ranks.Group)(r.Group).Crash(ErrInjected)
					}
				})
			})
		})
	}
	all.Wait()
	return struck.Load()
}

func play(t *testing.T, cfg Config, rank int, store rankstore.Store, fn Func, strike func(*Rank)) {
	ctx, cancel := context.WithTimeout(context.Background(), cfg.Timeout)
	t.Cleanup(cancel)
	r := &Rank{Ctx: ctx, Fault: cfg.Fault}
	r.strike = func() { strike(r) }
	joining := ranks.Config{
		Rank: rank, Size: cfg.Size, Store: store, Timeout: cfg.Timeout, HeartbeatTimeout: cfg.HeartbeatTimeout,
		Step: func(string) error { return r.Step() },
	}
	if cfg.Nodes > 1 {
		joining.Node = fmt.Sprint("node", rank%cfg.Nodes)
	}
	if cfg.Nodes > 1 || !cfg.Processes {
		joining.HeartbeatTimeout = cmp.Or(cfg.HeartbeatTimeout, 2*time.Second)
	}
	g, err := ranks.Join(ctx, joining)
	if err != nil {
		t.Fatal(err)
	}
	r.Group = (*group.Group)(g)
	t.Cleanup(func() {
		if err := r.Close(); err != nil {
			t.Error(err)
		}
	})
	defer func() {
		if t.Failed() {
			r.Fail(errors.New("its test failed"))
		}
	}()
	fn(t, r)
}
