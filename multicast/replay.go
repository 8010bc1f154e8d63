package multicast

import (
	"fmt"
	"slices"

	"github.com/gpumem/gpumem/internal/core"
)

// replay is a region's work in one graph. It takes a turn at each launch.
type replay struct {
	turn
	locks    []*sequence
	branches map[*sequence]*core.Stream // that took each sequence's latest work
	broken   error
	stream   *core.Stream // of the launch under way, which holds the locks
}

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
	r := w.region
	p := core.Join(w.graph, r, func() *replay { return &replay{turn: turn{region: r}, branches: map[*sequence]*core.Stream{}} })
	r.capturing.Lock()
	defer r.capturing.Unlock()
	if earlier := p.branches[st.seq]; earlier != nil {
		if err := w.s.FollowInCapture(earlier); err != nil {
			return err
		}
	}
	p.add(w.s, st, calls)
	err := queue()
	if err != nil {
		p.broken = fmt.Errorf("a call on multicast memory failed during its capture: %w", err)
	}
	return err
}

func (p *replay) add(s *core.Stream, st step, calls []call) {
	p.calls, p.branches[st.seq] = append(p.calls, calls...), s
	if at := slices.IndexFunc(p.steps, func(old step) bool { return old.seq == st.seq }); at >= 0 {
		p.steps[at].ticks += st.ticks
		return
	}
	p.steps = append(p.steps, st)
	p.locks = slices.DeleteFunc(p.all(), func(seq *sequence) bool { return p.branches[seq] == nil })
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
func (p *replay) BeforeLaunch(s *core.Stream, leads bool) error {
	if p.broken != nil {
		return p.broken
	}
	if err := p.checkHealth(s); err != nil {
		return err
	}
	for _, seq := range p.locks {
		seq.mu.Lock()
	}
	p.stream = s
	err := p.begin(s, leads)
	if err != nil {
		p.unlock()
	}
	return err
}

// Launched implements core.Participant.
func (p *replay) Launched(_ *core.Stream, err error) {
	if err == nil {
		p.announce()
		return
	}
	_ = p.abandon(err) // The launch returns the cause.
	p.unlock()
}

// AfterLaunch implements core.Participant.
func (p *replay) AfterLaunch() error {
	defer p.unlock()
	return p.finish(p.stream)
}

// GraphClosed implements core.Participant.
func (*replay) GraphClosed() {}

func (p *replay) unlock() {
	p.stream = nil
	for _, seq := range p.locks {
		seq.mu.Unlock()
	}
}
