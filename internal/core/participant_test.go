package core

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/gpumem/gpumem/internal/testutil/must"
)

// loggedPart notes its calls in a log that it shares with the graph's other participants.
type loggedPart struct {
	name          string
	log           *[]string
	before, after error
}

func (p *loggedPart) note(format string, args ...any) {
	*p.log = append(*p.log, p.name+"."+fmt.Sprintf(format, args...))
}

func (p *loggedPart) BeforeLaunch(_ *Stream, leads bool) error {
	p.note("before(%t)", leads)
	return p.before
}

func (p *loggedPart) Launched(_ *Stream, err error) { p.note("launched(%v)", err) }

func (p *loggedPart) AfterLaunch() error {
	p.note("after")
	return p.after
}

func (p *loggedPart) GraphClosed() { p.note("closed") }

func TestParticipantsAreCalledInOrder(t *testing.T) {
	for _, foreign := range []bool{false, true} {
		t.Run(fmt.Sprint("foreign=", foreign), func(t *testing.T) {
			s := must.Get(openHost(t, 8*page).NewStream(0))
			var log []string
			expect := func(want string) {
				t.Helper()
				if got := strings.Join(log, " "); got != want {
					t.Errorf("got  %s\nwant %s", got, want)
				}
				log = nil
			}
			var parts []*loggedPart
			join := func() error {
				g := must.Get(s.BeginCall())
				defer s.EndCall()
				for _, name := range []string{"a", "b", "a"} {
					parts = append(parts, Join(g, name, func() *loggedPart { return &loggedPart{name: name, log: &log} }))
				}
				return nil
			}
			var g *Graph
			if foreign {
				g = must.Get(s.BeginForeignCapture())
				must.Pass(t, errors.Join(join(), g.EndForeignCapture()))
			} else {
				g = must.Get(s.Capture(join))
			}
			if parts[0] != parts[2] || g.Foreign() != foreign {
				t.Error("a key has two participants, or Foreign is wrong")
			}
			expect("")

			must.Pass(t, g.Launch(s))
			expect("a.before(true) b.before(false) a.launched(<nil>) b.launched(<nil>) a.after b.after")

			parts[0].after = errors.New("late")
			must.Fail(t, g.Launch(s), parts[0].after)
			expect("a.before(true) b.before(false) a.launched(<nil>) b.launched(<nil>) a.after b.after")

			parts[1].before = errors.New("refused")
			must.Fail(t, g.Launch(s), parts[1].before)
			expect("a.before(true) b.before(false) a.launched(refused)")

			must.Pass(t, errors.Join(g.Close(), g.Close()))
			must.Fail(t, g.Launch(s), ErrClosed)
			expect("a.closed b.closed")
		})
	}
}

func TestFollowInCaptureJoinsBranches(t *testing.T) {
	d := openHost(t, 8*page)
	s, side, outside := must.Get(d.NewStream(0)), must.Get(d.NewStream(0)), must.Get(d.NewStream(0))
	forked := must.Get(d.NewEvent(false))
	g := must.Get(s.Capture(func() error {
		must.Pass(t, errors.Join(s.Record(forked), side.Wait(forked), s.FollowInCapture(outside), outside.FollowInCapture(s)))
		origin, branch := s.branch.Load(), side.branch.Load()
		ticket := branch.ticket()
		if outside.Capturing() || origin.follows.of(branch.index) >= ticket {
			t.Error("streams were joined too soon")
		}
		err := s.FollowInCapture(side)
		if origin.follows.of(branch.index) < ticket {
			t.Error("the stream does not follow its branch")
		}
		return err
	}))
	must.Pass(t, g.Close())
}
