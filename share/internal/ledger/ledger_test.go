package ledger

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"
)

// script drives a ledger by hand. Its members answer surveys at once unless they are stopped.
type script struct {
	*testing.T
	*Ledger
	now     time.Time
	names   map[*Member]string
	spare   map[*Member]int
	stopped map[*Member]bool
}

func newScript(t *testing.T) *script {
	start := time.Unix(1, 0)
	s := &script{t, New(budget, timing, start), start.Add(timing.Grace), map[*Member]string{}, map[*Member]int{}, map[*Member]bool{}}
	s.expect()
	return s
}

func (s *script) member(name string, m Member) *Member {
	s.now = s.now.Add(ms)
	if err := s.Join(&m, s.now); err != nil {
		s.Fatal(err)
	}
	s.names[&m] = name
	return &m
}

func (s *script) want(m *Member, total int) {
	if err := s.Want(m, 1, total, m.State == Waking, s.now); err != nil {
		s.Fatal(err)
	}
}

func (s *script) giveBack(m *Member, bytes int) {
	if err := s.Return(m, bytes); err != nil {
		s.Fatal(err)
	}
}

func (s *script) after(d time.Duration) *script { s.now = s.now.Add(d); return s }

// expect compares the notices other than those of surveys and room.
func (s *script) expect(want ...string) {
	s.Helper()
	kinds := map[Kind]string{
		Granted: "grant", Taken: "taken", Stalled: "stall", Deadlocked: "refuse", Trim: "trim", Evict: "evict", Sleep: "sleep", Stay: "stay",
		WentSilent: "silent",
	}
	var got []string
	for answered := true; answered; {
		answered = false
		notices, _ := s.Settle(s.now)
		for _, n := range notices {
			if n.Kind == Survey && !s.stopped[n.To] {
				s.Surveyed(n.To, s.spare[n.To], 0)
				answered = true
			} else if kind := kinds[n.Kind]; kind != "" {
				got = append(got, strings.TrimSuffix(fmt.Sprint(kind, " ", s.names[n.To], " ", n.Bytes), " 0"))
			}
		}
	}
	if !slices.Equal(got, want) {
		s.Fatalf("got %q, want %q", got, want)
	}
}

func TestTheResortsComeInOrder(t *testing.T) {
	s := newScript(t)
	plain, models := s.member("plain", Member{Held: 20}), s.member("models", Member{Held: 20, Evicts: true})
	s.member("working", Member{Held: 20, State: InTurn})
	older, newer := s.member("older", Member{Held: 20, State: Idle}), s.member("newer", Member{Held: 20, State: Idle})
	s.SetState(newer, Idle, s.after(ms).now)
	s.spare[plain] = 5
	s.want(s.member("waker", Member{State: Waking}), 30)
	s.expect("trim plain 20")
	s.giveBack(plain, 5)
	s.ErrandDone(plain)
	s.expect("evict models 20")
	s.giveBack(models, 10)
	s.ErrandDone(models)
	s.expect("sleep older", "grant waker 15")
	s.giveBack(older, 8)
	s.expect("grant waker 8")
	s.giveBack(older, 12)
	s.expect("grant waker 7", "stay older")
}

func TestNobodyIsTroubledInVain(t *testing.T) {
	s := newScript(t)
	s.spare[s.member("plain", Member{Held: 60})] = 5
	s.member("idle", Member{Held: 40, Guarantee: 30, State: Idle})
	s.want(s.member("large", Member{}), 20)
	s.expect("stall large")
}

func TestATurnPassesThoseWhoWaitForItsEnd(t *testing.T) {
	s := newScript(t)
	working, small := s.member("working", Member{Held: 60, State: InTurn}), s.member("small", Member{})
	waker := s.member("waker", Member{State: Waking})
	s.want(waker, 60)
	s.expect("sleep working", "stall waker")
	s.want(small, 1)
	s.Take(small, 1, 0)
	s.Take(working, 65, 2)
	s.expect("taken small", "taken working 7")
	s.want(waker, 0)
	s.expect("stay working", "grant small 1")
}

func TestGuarantees(t *testing.T) {
	s := newScript(t)
	hog, sure := s.member("hog", Member{Held: 90}), s.member("sure", Member{Guarantee: 40})
	if err := s.Join(&Member{Guarantee: 61}, s.now); err == nil || s.Ceiling(hog) != 60 {
		t.Errorf("got %v, and a ceiling of %d", err, s.Ceiling(hog))
	}
	s.want(s.member("earlier", Member{}), 40)
	s.want(sure, 40)
	s.giveBack(hog, 30)
	s.expect("grant sure 40", "stall earlier")
	if back := s.member("back", Member{Guarantee: 70, Held: 70}); back.Guarantee != 60 || s.Free() != -70 {
		t.Errorf("a member of an earlier ledger became %+v", back)
	}
}

func TestAStoppedMemberIsPassedOver(t *testing.T) {
	s := newScript(t)
	s.stopped[s.member("stopped", Member{Held: 50, State: Idle})] = true
	s.member("idle", Member{Held: 50, State: Idle})
	s.want(s.member("waiter", Member{}), 50)
	s.expect()
	s.after(timing.Patience).expect("silent stopped", "sleep idle")
}

func TestAWantForAStoppedMembersMemoryHoldsUpNobody(t *testing.T) {
	s := newScript(t)
	stopped, small := s.member("stopped", Member{Held: 60, State: Idle}), s.member("small", Member{})
	s.stopped[stopped] = true
	s.want(s.member("big", Member{}), 50)
	s.expect()
	s.after(timing.Patience).expect("silent stopped", "stall big")
	s.Take(small, 4, 0)
	s.want(small, 8)
	s.expect("taken small 4", "grant small 4")

	s.stopped[stopped] = false
	s.Surveyed(stopped, 0, 0)
	s.want(small, 12)
	s.after(timing.Poll).expect("sleep stopped")
}

func TestASleepThatNeverEndsIsPassedOver(t *testing.T) {
	s := newScript(t)
	s.member("slow", Member{Held: 50, State: Idle})
	s.member("idle", Member{Held: 50, State: Idle})
	s.want(s.member("waiter", Member{}), 50)
	s.expect("sleep slow")
	s.after(timing.Poll).expect()
	s.after(doubt * timing.Patience).expect("sleep idle")
}

func TestDeadlocks(t *testing.T) {
	begin := func(bystander, secondWants int) *script {
		s := newScript(t)
		s.member("bystander", Member{Held: bystander})
		s.want(s.member("first", Member{Held: 45 - bystander}), 75-bystander)
		s.want(s.member("second", Member{Held: 45}), secondWants)
		s.expect("stall first", "stall second")
		return s
	}
	s := begin(0, 75)
	s.after(timing.Deadlock - ms).expect()
	s.after(ms).expect("refuse second")
	s.after(doubt * timing.Deadlock).expect()

	s = begin(25, 75)
	s.after(timing.Deadlock).expect()
	s.after(doubt * timing.Deadlock).expect("refuse second")

	begin(25, 50).after(timing.Patience).expect("grant second 5")
}

// besidePinned has a member that could make room and never does, as with a model that has a client.
func besidePinned(t *testing.T, firstHolds, firstWants, secondHolds, secondWants int) *script {
	s := newScript(t)
	s.member("pinned", Member{Held: 60})
	s.want(s.member("first", Member{Held: firstHolds}), firstWants)
	s.want(s.member("second", Member{Held: secondHolds}), secondWants)
	s.expect("stall first", "stall second")
	return s
}

func TestHoldersBehindAHeadThatTheyCannotSatisfy(t *testing.T) {
	besidePinned(t, 10, 50, 20, 24).after(timing.Patience).expect("grant second 4")

	// Refusing the last to ask would help nobody.
	s := besidePinned(t, 10, 50, 20, 35)
	s.after(timing.Deadlock).expect()
	s.after(doubt * timing.Deadlock).expect("refuse first")

	// Neither waits for the other.
	besidePinned(t, 10, 50, 20, 50).after(2 * doubt * timing.Deadlock).expect()
}

func TestHoldersThatWaitForAStoppedMemberAreNoDeadlock(t *testing.T) {
	s := besidePinned(t, 10, 50, 20, 50)
	s.stopped[s.members[0]] = true
	s.after(timing.Poll).expect()
	s.after(timing.Patience).expect("silent pinned")
	s.after(2 * doubt * timing.Deadlock).expect()
}

func TestAHopelessHeadHoldsUpOthersOnlyForAWhile(t *testing.T) {
	s := besidePinned(t, 0, 50, 0, 30)
	pinned, second := s.members[0], s.members[2]
	s.after(doubt*timing.Deadlock - 2*ms).expect()
	s.after(ms).expect("grant second 30")

	s.SetState(second, Idle, s.now)
	waker := s.member("waker", Member{State: Waking})
	s.want(waker, 30)
	s.expect("sleep second", "grant waker 10")
	s.giveBack(second, 30)
	s.SleepDone(second, s.now)
	s.expect("grant waker 20")

	// It has kept its place.
	s.want(second, 30)
	s.giveBack(pinned, 40)
	s.expect("grant first 50", "stall second")
}

func TestModelsAreStillEvictedForAHopelessWant(t *testing.T) {
	s := newScript(t)
	s.member("plain", Member{Held: 50})
	models := s.member("models", Member{Held: 40, Evicts: true})
	s.want(s.member("huge", Member{}), 90)
	s.want(s.member("large", Member{}), 40)
	s.expect("stall huge", "stall large")
	s.after(doubt * timing.Deadlock).expect("evict models 30")
	s.giveBack(models, 40)
	s.ErrandDone(models)
	s.expect("grant large 40")
}

func TestAWaitForALongTurnKeepsTheQueue(t *testing.T) {
	s := newScript(t)
	s.member("working", Member{Held: 60, State: InTurn})
	s.want(s.member("waker", Member{State: Waking}), 60)
	s.want(s.member("small", Member{}), 1)
	s.expect("sleep working", "stall waker", "stall small")
	s.after(2 * doubt * timing.Deadlock).expect()
}

func TestBadReportsAreErrors(t *testing.T) {
	s := newScript(t)
	m := s.member("m", Member{Held: 5})
	if s.Return(m, 6) == nil || s.Return(m, -1) == nil || m.Held != 5 {
		t.Errorf("bad returns left %+v", m)
	}
	for id := range uint64(MaxWants + 1) {
		if err := s.Want(m, id, 200, false, s.now); (err != nil) != (id == MaxWants) {
			t.Errorf("want %d gave %v", id, err)
		}
	}
}

// A round that asked everybody would make the messages grow with the square of the members.
func TestARoundAsksOnlyThoseWhoCouldGiveAndSettlesOnce(t *testing.T) {
	s := newScript(t)
	holder, waiter := s.member("holder", Member{Held: budget}), s.member("waiter", Member{})
	for range 100 {
		s.member("asleep", Member{State: Asleep})
	}
	s.want(waiter, 1)
	notices, _ := s.Settle(s.now)
	if want := []Notice{{To: holder, Kind: Survey}, {To: waiter, Kind: Survey}}; !slices.Equal(notices, want) {
		t.Fatalf("there are %d notices", len(notices))
	}
	if s.Surveyed(holder, 0, 0) || !s.Surveyed(waiter, 0, 0) {
		t.Error("Settle is due after the last answer, and only then")
	}
}
