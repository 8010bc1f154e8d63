// Package ranks is the implementation of package group, with what multicast and nccl need beyond it. A feature
// package converts a handle to reach it: (*ranks.Group)(g).
//
// A job is one rank's connection to all the others, and a Group is some of the job's ranks. Ranks first meet in a store
// (rendezvous.go). After that, those of one node talk over Unix sockets, which also carry descriptors and close when a
// rank dies (links.go, linkbeat.go). The others leave messages and heartbeats in the store (messages.go, heartbeat.go).
// A collective call sends each member's value to the group's first rank, which answers with all of them (exchange.go).
//
// A failure belongs to the job: it reaches every rank and every group, and is final.
//
// Errors from here name their cause. The package that a user called adds the "gpumem: <operation>" in front.
package ranks

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"
	"time"

	"github.com/gpumem/gpumem/internal/ranks/rankstore"
	"github.com/gpumem/gpumem/internal/sys/callargs"
)

const (
	defaultTimeout          = 10 * time.Minute
	defaultHeartbeatTimeout = 30 * time.Second
	// cleanupTimeout bounds what a rank still tries to tell the others when it fails or leaves.
	cleanupTimeout = 2 * time.Second
)

// Config says who a rank is and where it meets the others.
type Config struct {
	Rank, Size int
	Store      rankstore.Store
	// Name keeps jobs apart that use one store at the same time.
	Name string
	// Owned is closed when the rank leaves.
	Owned io.Closer
	// Timeout bounds each collective call, and HeartbeatTimeout the time between heartbeats.
	Timeout, HeartbeatTimeout time.Duration

	// The rest is for tests.

	// Node replaces the machine's identity, so that ranks on one machine can pose as those of several.
	Node string
	// Step is called before each collective call after the join. Its error counts as this rank's failure at that call.
	Step func(call string) error
}

type job struct {
	Config
	epoch     string // in front of every key; new at each rendezvous
	members   []member
	links     []*link // by rank; nil for this rank and for those that only the store reaches
	inbox     inbox
	multiNode bool // some ranks are reached through the store

	running  context.Context // until the rank leaves
	stop     context.CancelFunc
	workers  sync.WaitGroup
	listener io.Closer

	// answering is read-held while a group's first rank sends a result, so that a failure notice never overtakes it.
	answering      sync.RWMutex
	healthy        context.Context // until the job fails
	markFailed     context.CancelFunc
	failureHandled chan struct{} // closed once the others have been told and the callbacks have returned

	mu       sync.Mutex
	failure  *FailureError
	failedAt time.Time
	watchers []*watcher
	left     bool
}

type watcher struct {
	group *Group
	call  func(error)
}

// Join meets the other ranks, and returns the group of them all.
func Join(ctx context.Context, cfg Config) (*Group, error) {
	step := cfg.Step
	cfg.Step = nil
	cfg.Timeout, cfg.HeartbeatTimeout = cmp.Or(cfg.Timeout, defaultTimeout), cmp.Or(cfg.HeartbeatTimeout, defaultHeartbeatTimeout)
	j := &job{Config: cfg, failureHandled: make(chan struct{})}
	j.healthy, j.markFailed = context.WithCancel(context.Background())
	j.running, j.stop = context.WithCancel(context.Background())
	if err := cmp.Or(cfg.check(), callargs.CheckContext(ctx)); err != nil {
		j.disconnect()
		return nil, err
	}
	ctx, cancel := j.withTimeout(ctx)
	defer cancel()
	if err := j.connect(ctx); err != nil {
		j.disconnect()
		return nil, err
	}
	world := newWorld(j)
	err := world.Barrier(ctx, "Join")
	j.forgetRoster()
	if err != nil {
		world.Close()
		return nil, err
	}
	j.Step = step
	return world, nil
}

// MaxSize is the most ranks in a job.
const MaxSize = 1 << 16

// CheckSize refuses an impossible number of ranks.
func CheckSize(size int) error {
	if size < 1 || size > MaxSize {
		return fmt.Errorf("a group cannot have %d ranks; use 1 to %d", size, MaxSize)
	}
	return nil
}

func (c Config) check() error {
	switch err := CheckSize(c.Size); {
	case err != nil:
		return err
	case c.Rank < 0 || c.Rank >= c.Size:
		return errNoSuchRank(c.Rank, c.Size)
	case c.Store == nil:
		return errors.New("the store is nil")
	case c.Timeout < 0 || c.HeartbeatTimeout < 0:
		return fmt.Errorf("the timeout %v is negative", min(c.Timeout, c.HeartbeatTimeout))
	}
	return nil
}

func (j *job) connect(ctx context.Context) error {
	self := newMember(j.Config)
	listener, err := listen(self)
	if err != nil {
		return fmt.Errorf("open a socket for the ranks of this node: %w", err)
	}
	if listener != nil {
		j.listener = listener
	}
	if err := j.rendezvous(ctx, self); err != nil {
		return err
	}
	j.link(ctx, listener)
	j.startLinkBeats(ctx)
	if j.multiNode {
		j.workers.Go(j.runHeartbeat)
	}
	return nil
}

func (j *job) withTimeout(ctx context.Context) (context.Context, context.CancelFunc) {
	cause := fmt.Errorf("the group's timeout of %v has passed: %w", j.Timeout, context.DeadlineExceeded)
	return context.WithTimeoutCause(ctx, j.Timeout, cause)
}

func cleanupContext() (context.Context, context.CancelFunc) {
	return context.WithTimeout(context.Background(), cleanupTimeout)
}

// fail stores the job's first failure, and returns whichever that is. It does not wait.
func (j *job) fail(rank int, cause error) error {
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.failure != nil {
		return j.failure
	}
	failure := &FailureError{Rank: rank, Err: cause}
	if j.left {
		return failure
	}
	j.failure, j.failedAt = failure, time.Now()
	j.markFailed()
	go func() {
		defer close(j.failureHandled)
		var telling sync.WaitGroup
		telling.Go(func() { j.announce(failure) })
		for w := j.nextWatcher(); w != nil; w = j.nextWatcher() {
			w.call(failure)
		}
		telling.Wait()
	}()
	return failure
}

func (j *job) nextWatcher() *watcher {
	j.mu.Lock()
	defer j.mu.Unlock()
	if len(j.watchers) == 0 {
		return nil
	}
	first := j.watchers[0]
	j.watchers = slices.Delete(j.watchers, 0, 1)
	return first
}

func (j *job) err() error {
	select {
	case <-j.healthy.Done():
		return j.failure
	default:
		return nil
	}
}

func (j *job) announce(failure *FailureError) {
	j.answering.Lock()
	defer j.answering.Unlock()
	if j.running.Err() != nil {
		return
	}
	ctx, cancel := cleanupContext()
	defer cancel()
	notice := encode(newRemoteError(failure.Rank, failure.Err))
	j.sendToNode(ctx, frame{kind: frameFailure, body: notice})
	if j.multiNode {
		j.postFailure(ctx, notice)
	}
}

// leave ends the job for this rank, which the others then do not take for dead.
func (j *job) leave() {
	j.mu.Lock()
	j.left = true
	failed := j.failure != nil
	j.mu.Unlock()
	if failed {
		<-j.failureHandled
	}
	crashed := j.running.Err() != nil
	ctx, cancel := cleanupContext()
	defer cancel()
	j.sendToNode(ctx, frame{kind: frameGoodbye})
	j.hangUp()
	if j.multiNode && !crashed {
		j.signOff(ctx)
	}
	j.disconnect()
}

func (j *job) hangUp() {
	j.stop()
	if j.listener != nil {
		j.listener.Close()
	}
	j.workers.Wait()
	for _, l := range j.links {
		l.close()
	}
}

func (j *job) disconnect() {
	j.hangUp()
	j.inbox.clear()
	if j.Owned != nil {
		j.Owned.Close()
	}
}
