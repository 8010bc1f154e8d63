package multicast

import (
	"cmp"
	"fmt"
	"slices"
	"sync"

	"github.com/gpumem/gpumem/internal/core"
)

// graphWork is the work of one graph on multicast memory. Each launch takes a turn on each region.
type graphWork struct {
	mu       sync.Mutex // held while a call is captured; it comes after the lock of that call's sequence
	replays  []*turn    // in the order of their first calls
	locks    []*sequence
	branches map[*sequence]*core.Stream // that took each sequence's latest work
	broken   error

	stream *core.Stream // of the launch under way, which holds the locks
}

// graphWorkKey finds a graph's graphWork among its participants.
type graphWorkKey struct{}

// capture has queue add work to the stream's capture. The caller holds the lock of st's sequence.
func (w *work) capture(st step, calls []call, queue func() error) error {
	if w.words.Refusal != nil {
		return fmt.Errorf("%w, which cannot hold signals by %s", core.ErrCapturing, w.info.Signals)
	}
	if st.ticks > 0 {
		st.seq.moveToKernels()
	}
	if w.graph == nil || w.graph.Foreign() {
		w.stopTracking()
	}
	if w.graph == nil {
		return queue()
	}
	g := core.Join(w.graph, graphWorkKey{}, func() *graphWork { return &graphWork{branches: map[*sequence]*core.Stream{}} })
	g.mu.Lock()
	defer g.mu.Unlock()
	if earlier := g.branches[st.seq]; earlier != nil {
		if err := w.s.FollowInCapture(earlier); err != nil {
			return err
		}
	}
	g.branches[st.seq] = w.s
	g.add(w.region, st, calls)
	err := queue()
	if err != nil {
		g.broken = fmt.Errorf("a call on multicast memory failed during its capture: %w", err)
	}
	return err
}

func (g *graphWork) add(r *region, st step, calls []call) {
	at := slices.IndexFunc(g.replays, func(p *turn) bool { return p.region == r })
	if at < 0 {
		at, g.replays = len(g.replays), append(g.replays, &turn{region: r})
	}
	p := g.replays[at]
	p.calls = append(p.calls, calls...)
	if at := slices.IndexFunc(p.steps, func(old step) bool { return old.seq == st.seq }); at >= 0 {
		p.steps[at].ticks += st.ticks
		return
	}
	p.steps, g.locks = append(p.steps, st), append(g.locks, st.seq)
	slices.SortFunc(g.locks, func(a, b *sequence) int { return cmp.Compare(a.lockOrder, b.lockOrder) })
}

// stopTracking is for a graph that another library launches. The CPU can then no longer count this rank's calls.
func (r *region) stopTracking() {
	r.untracked.Store(true)
	if r.shared != nil {
		r.shared.untracked().Store(1)
	}
}

func (r *region) anyUntracked() bool { return r.shared != nil && r.shared.untracked().Load() != 0 }

// BeforeLaunch implements core.Participant.
func (g *graphWork) BeforeLaunch(s *core.Stream, leads bool) error {
	if g.broken != nil {
		return g.broken
	}
	for _, p := range g.replays {
		if err := p.checkHealth(s); err != nil {
			return err
		}
	}
	for _, seq := range g.locks {
		seq.mu.Lock()
	}
	g.stream = s
	for i, p := range g.replays {
		if err := p.begin(s, leads && i == 0); err != nil {
			g.abandon(g.replays[:i], err)
			return err
		}
	}
	return nil
}

// Launched implements core.Participant.
func (g *graphWork) Launched(_ *core.Stream, err error) {
	if err != nil {
		g.abandon(g.replays, err)
		return
	}
	for _, p := range g.replays {
		p.announce()
	}
}

// AfterLaunch implements core.Participant.
func (g *graphWork) AfterLaunch() (err error) {
	defer g.unlock()
	for _, p := range g.replays {
		err = cmp.Or(err, p.finish(g.stream))
	}
	return err
}

// GraphClosed implements core.Participant.
func (*graphWork) GraphClosed() {}

func (g *graphWork) abandon(begun []*turn, cause error) {
	for _, p := range begun {
		_ = p.abandon(cause) // The launch returns the cause.
	}
	g.unlock()
}

func (g *graphWork) unlock() {
	g.stream = nil
	for _, seq := range g.locks {
		seq.mu.Unlock()
	}
}
