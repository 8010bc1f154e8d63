package ranks

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"
)

// Group is this rank's handle on some of the job's ranks.
type Group struct {
	job     *job
	parent  *Group
	name    string // the same on every member, and no other group's
	members []int  // their ranks in the job
	rank    int

	sem   chan struct{} // a lock, held through a collective call
	calls uint64        // under sem

	open         context.Context
	markClosed   context.CancelCauseFunc
	usable       context.Context // until it is closed or the job fails
	markUnusable context.CancelFunc
	closing      sync.Once
	children     []*Group  // under job.mu
	onEnding     []*func() // under job.mu; see OnEnding

	attached sync.Map
}

// Attached is where a feature lists what it has made on the group, so that one such thing can find another.
func (g *Group) Attached() *sync.Map { return &g.attached }

func newGroup(j *job, parent *Group, name string, members []int) *Group {
	g := &Group{job: j, parent: parent, name: name, members: members, rank: slices.Index(members, j.Rank), sem: make(chan struct{}, 1)}
	g.open, g.markClosed = context.WithCancelCause(context.Background())
	g.usable, g.markUnusable = context.WithCancel(j.healthy)
	return g
}

func newWorld(j *job) *Group {
	members := make([]int, j.Size)
	for i := range members {
		members[i] = i
	}
	return newGroup(j, nil, "world", members)
}

func (g *Group) valid() bool { return g != nil && g.job != nil }

// Rank is -1 for a nil group.
func (g *Group) Rank() int {
	if !g.valid() {
		return -1
	}
	return g.rank
}

// Size is 0 for a nil group.
func (g *Group) Size() int {
	if !g.valid() {
		return 0
	}
	return len(g.members)
}

// JobRanks is each member's rank in the whole job.
func (g *Group) JobRanks() []int {
	if !g.valid() {
		return nil
	}
	return slices.Clone(g.members)
}

// LocalRank counts this rank among the job's ranks on its node. It is -1 for a nil group.
func (g *Group) LocalRank() (local int) {
	if !g.valid() {
		return -1
	}
	for _, m := range g.job.members[:g.job.Rank] {
		if m.Node == g.job.members[g.job.Rank].Node {
			local++
		}
	}
	return local
}

// OneNode reports whether all members are on one node, where descriptors can be passed. All get the same answer.
func (g *Group) OneNode() bool {
	return g.valid() && !slices.ContainsFunc(g.members, func(rank int) bool {
		return g.job.members[rank].Node != g.job.members[g.job.Rank].Node
	})
}

// Process is equal for members that are goroutines of one process.
func (g *Group) Process(rank int) string { return g.job.members[g.members[rank]].Process }

// Timeout is the most that one collective step should take.
func (g *Group) Timeout() time.Duration { return g.job.Timeout }

// Err is nil while the group is open and the job has not failed. It takes no lock and allocates nothing.
func (g *Group) Err() error {
	switch {
	case !g.valid():
		return errNoGroup
	case g.open.Err() != nil && g.job.err() == nil:
		return errClosed
	}
	return g.job.err()
}

// Done is closed once Err is not nil, before any OnFailure callback runs.
func (g *Group) Done() <-chan struct{} {
	if !g.valid() {
		done := make(chan struct{})
		close(done)
		return done
	}
	return g.usable.Done()
}

// Fail fails the job on every rank in this rank's name, unless it has failed already. It returns the job's failure,
// and does not wait for callbacks.
func (g *Group) Fail(cause error) error {
	if !g.valid() {
		return errNoGroup
	}
	if cause == nil {
		cause = errors.New("it gave up")
	}
	return g.job.fail(g.job.Rank, cause)
}

// OnFailure has call run when the job fails. Callbacks run one at a time, oldest first, on a goroutine of the
// job's, and must not close the job's first group. If Err is not nil, nothing is registered and that is returned.
//
// forget does not wait for a callback that has begun. Closing the group before forget fails the job, because peers
// may be waiting on a stream for this rank.
func (g *Group) OnFailure(call func(error)) (forget func(), err error) {
	if !g.valid() {
		return nil, errNoGroup
	}
	j, w := g.job, &watcher{g, call}
	j.mu.Lock()
	defer j.mu.Unlock()
	if err := g.Err(); err != nil {
		return nil, err
	}
	j.watchers = append(j.watchers, w)
	return func() {
		j.mu.Lock()
		defer j.mu.Unlock()
		j.watchers = slices.DeleteFunc(j.watchers, func(other *watcher) bool { return other == w })
	}, nil
}

// OnEnding has call run by Ending. It is for what was made from the group, such as a pool's multicast memory.
func (g *Group) OnEnding(call func()) (forget func()) {
	g.job.mu.Lock()
	defer g.job.mu.Unlock()
	g.onEnding = append(g.onEnding, &call)
	return func() {
		g.job.mu.Lock()
		defer g.job.mu.Unlock()
		g.onEnding = slices.DeleteFunc(g.onEnding, func(other *func()) bool { return other == &call })
	}
}

// Ending runs the OnEnding callbacks. The group's owner calls it before it waits for the other ranks in a Close.
func (g *Group) Ending() {
	g.job.mu.Lock()
	parts := slices.Clone(g.onEnding)
	g.job.mu.Unlock()
	for _, call := range parts {
		(*call)()
	}
}

// AwaitFailurePropagation sleeps until the other ranks should know of the job's failure, if there is one. Call it
// before releasing work that would then hand them wrong data.
func (g *Group) AwaitFailurePropagation() {
	if g.job.err() == nil || g.Size() == 1 {
		return
	}
	delay := 100 * time.Millisecond
	if g.job.multiNode {
		delay += 2 * g.job.heartbeatInterval()
	}
	time.Sleep(time.Until(g.job.failedAt.Add(delay)))
}

// Crash is for tests: to the others, this rank's process has died. Its own job fails with cause.
func (g *Group) Crash(cause error) {
	g.job.hangUp()
	_ = g.Fail(cause)
}

// Close leaves the group and those split from it, without waiting for the other members.
func (g *Group) Close() (err error) {
	if !g.valid() {
		return nil
	}
	g.closing.Do(func() {
		children, watched := g.detach()
		if watched && g.job.err() == nil {
			err = g.Fail(errors.New("it closed the group before the communicators and buffers that were made from it"))
		}
		g.sem <- struct{}{}
		defer func() { <-g.sem }()
		for _, child := range children {
			err = errors.Join(err, child.Close())
		}
		g.sayGoodbye()
		if g.parent == nil {
			g.job.leave()
		}
	})
	return err
}

func (g *Group) detach() (children []*Group, watched bool) {
	g.job.mu.Lock()
	defer g.job.mu.Unlock()
	g.markClosed(errClosed)
	g.markUnusable()
	if g.parent != nil {
		g.parent.children = slices.DeleteFunc(g.parent.children, func(other *Group) bool { return other == g })
	}
	return slices.Clone(g.children), slices.ContainsFunc(g.job.watchers, func(w *watcher) bool { return w.group == g })
}
