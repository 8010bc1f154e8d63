package core

import (
	"cmp"
	"slices"
)

// Participant is a feature's part in each launch of a graph that holds its work, such as a collective that other ranks
// count on. For a foreign graph the calls come from Use, before the other library launches it.
//
// A launch calls each method on all the graph's participants before the next, in the order in which they joined. Of the
// ranked locks it holds none.
type Participant interface {
	// BeforeLaunch may queue work on s, or refuse the launch. leads is set for the graph's first participant.
	BeforeLaunch(s *Stream, leads bool) error
	// Launched follows each BeforeLaunch that succeeded. err is why the graph was not queued, if it was not.
	Launched(s *Stream, err error)
	// AfterLaunch may wait for other goroutines. It follows every launch that was queued, and no other.
	AfterLaunch() error
	// GraphClosed is the last call. Launches may still be running.
	GraphClosed()
}

type participation struct {
	key any
	Participant
}

// Join returns g's participant for key, which create makes the first time. Call it during a call on a stream that g is capturing.
func Join[P Participant](g *Graph, key any, create func() P) P {
	g.mu.Lock()
	defer g.mu.Unlock()
	if at := slices.IndexFunc(g.participants, func(p participation) bool { return p.key == key }); at >= 0 {
		return g.participants[at].Participant.(P)
	}
	p := create()
	g.participants = append(g.participants, participation{key, p})
	return p
}

// Foreign reports whether another library launches the graph.
func (g *Graph) Foreign() bool { return g.foreign }

// withParticipants calls launch between the participants' calls. The capture has ended, so their list does not change.
func (g *Graph) withParticipants(s *Stream, launch func() error) (err error) {
	ready := 0
	for ; ready < len(g.participants); ready++ {
		if err = g.participants[ready].BeforeLaunch(s, ready == 0); err != nil {
			break
		}
	}
	if err == nil {
		err = launch()
	}
	for _, p := range g.participants[:ready] {
		p.Launched(s, err)
	}
	if err != nil {
		return err
	}
	for _, p := range g.participants {
		err = cmp.Or(err, p.AfterLaunch())
	}
	return err
}

// FollowInCapture orders the later work of s after the present work of other, if both are branches of one capture.
func (s *Stream) FollowInCapture(other *Stream) error {
	on, earlier := s.branch.Load(), other.branch.Load()
	if on == nil || earlier == nil || on.graph != earlier.graph {
		return nil
	}
	return on.follow(earlier, earlier.ticket())
}
