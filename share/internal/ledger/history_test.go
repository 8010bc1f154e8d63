package ledger

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"
)

const (
	budget = 100
	ms     = time.Millisecond
)

var timing = Timing{Grace: 50 * ms, Poll: 20 * ms, Heartbeat: 1000 * ms, Patience: 1000 * ms, Deadlock: 3000 * ms}

// process is an honest member. It has weights, and needs scratch memory during each job.
type process struct {
	*Member
	weights, scratch int
	takesTurns       bool

	used        int // the bytes that it could not spare
	working     bool
	busyUntil   time.Time
	stopped     time.Time // until then
	orders      []Notice
	sleep, fell bool // it has the order; it has begun to carry it out

	want, total int // the ID of its want or 0, and its total
	asked       time.Time
	jobs        int
	heldBefore  int       // the last Settle
	blameless   time.Time // when it last had no want, or one that had a reason to wait
}

// world runs processes against a ledger, on a clock of its own.
type world struct {
	*testing.T
	*Ledger
	random    *rand.Rand
	now       time.Time
	start     time.Time
	processes []*process
	lastWant  int
	faults    bool
	seen      map[Kind]int
}

func (w *world) must(err error) {
	if err != nil {
		w.Helper()
		w.Fatal(err)
	}
}

func (w *world) spawn() {
	p := &process{Member: &Member{}, takesTurns: w.random.IntN(4) > 0, scratch: 1 + w.random.IntN(15), blameless: w.now}
	if p.takesTurns {
		p.weights = 10 + w.random.IntN(45)
	}
	if w.random.IntN(4) == 0 {
		p.Guarantee = 5
	}
	w.must(w.Join(p.Member, w.now))
	w.processes = append(w.processes, p)
}

func (w *world) ask(p *process, total int, gradual bool) {
	w.lastWant++
	p.want, p.total, p.asked = w.lastWant, total, w.now
	w.must(w.Want(p.Member, uint64(p.want), total, gradual, w.now))
}

func (w *world) giveBack(p *process, bytes int) {
	w.must(w.Return(p.Member, max(min(bytes, p.Held-max(p.used, p.Guarantee, p.total)), 0)))
}

func (w *world) obey(p *process, n Notice) {
	switch n.Kind {
	case Survey:
		w.Surveyed(p.Member, max(p.Held-max(p.used, p.total), 0), 0)
	case Trim:
		w.giveBack(p, n.Bytes)
		w.ErrandDone(p.Member)
	case Sleep:
		p.sleep = true
	case Stay:
		if p.sleep && !p.fell {
			p.sleep = false
			w.SleepDone(p.Member, w.now)
		}
	case Stalled:
		if p.State == Waking && uint64(p.want) == n.Want && p.Held < p.total { // It drops the pieces that it has had.
			w.must(w.Return(p.Member, p.above()))
		}
	case Deadlocked:
		p.want, p.total, p.working = 0, 0, true
	}
}

func (w *world) advance(p *process) {
	if w.now.Before(p.stopped) {
		return
	}
	for len(p.orders) > 0 && w.random.IntN(3) > 0 {
		n := p.orders[0]
		p.orders = p.orders[1:]
		w.obey(p, n)
	}
	switch {
	case p.want != 0 && p.Held < p.total:
	case p.want != 0:
		w.must(w.Want(p.Member, uint64(p.want), 0, false, w.now))
		p.used, p.want, p.total = p.total, 0, 0
		if p.working = p.State != Waking; !p.working {
			w.SetState(p.Member, InTurn, w.now)
		}
		p.busyUntil = w.now.Add(time.Duration(w.random.IntN(60)) * ms)
	case p.sleep && p.State != InTurn:
		p.fell, p.used = true, max(p.used-1-w.random.IntN(10), 0)
		if w.giveBack(p, budget); p.used == 0 {
			p.sleep, p.fell = false, false
			w.SetState(p.Member, Asleep, w.now)
			w.SleepDone(p.Member, w.now)
		}
	case w.now.Before(p.busyUntil):
	case p.working:
		p.working, p.used, p.jobs = false, p.weights, p.jobs+1
		p.busyUntil = w.now.Add(time.Duration(w.random.IntN(2)*w.random.IntN(200)) * ms)
		if p.takesTurns {
			w.SetState(p.Member, Idle, w.now)
		}
	case p.takesTurns && p.State != InTurn && p.used < p.weights:
		w.SetState(p.Member, Waking, w.now)
		w.ask(p, p.weights, true)
	case p.takesTurns && p.State != InTurn:
		w.SetState(p.Member, InTurn, w.now)
	default:
		w.Take(p.Member, p.used+p.scratch, 2)
		w.ask(p, p.used+p.scratch, false)
	}
}

func (w *world) injectFault() {
	at := w.random.IntN(len(w.processes))
	switch p := w.processes[at]; w.random.IntN(600) {
	case 0:
		p.stopped = w.now.Add(time.Duration(w.random.IntN(2500)) * ms)
	case 1:
		w.Lose(p.Member)
		p.stopped = w.now.Add(time.Hour)
	}
	if p := w.processes[at]; p.Lost {
		w.Remove(p.Member)
		w.processes = slices.Delete(w.processes, at, at+1)
		w.spawn()
	}
}

func (w *world) processOf(m *Member) *process {
	if at := slices.IndexFunc(w.processes, func(p *process) bool { return p.Member == m }); at >= 0 {
		return w.processes[at]
	}
	return nil
}

func (w *world) check(p *process, n Notice, notices []Notice) {
	switch n.Kind {
	case Granted, Taken:
		if n.Bytes > 0 && w.now.Sub(w.start) < timing.Grace {
			w.Fatal("a grant came within the grace")
		}
		if n.Kind == Granted && n.Bytes > 0 && p.State == Waking && p.heldBefore <= p.Guarantee {
			w.checkOrderOfArrival(p)
		}
	case Trim, Evict:
		if n.Bytes > p.Held-p.Guarantee {
			w.Fatalf("%d bytes were asked of a member that holds %d, with a guarantee of %d", n.Bytes, p.Held, p.Guarantee)
		}
	case Sleep:
		if !p.takesTurns || p.Held <= p.Guarantee {
			w.Fatalf("%+v was to sleep", p.Member)
		}
	}
	if n.Kind == Granted && !n.Last {
		// The memory of a member in a turn is never counted on, and only one want at a time gets pieces.
		if !slices.ContainsFunc(w.members, func(m *Member) bool { return m.sleepOrdered && m.State != InTurn }) {
			w.Fatal("a piece was granted with no sleep under way")
		}
		if slices.ContainsFunc(notices, func(o Notice) bool { return o.Kind == Granted && !o.Last && o.To != n.To }) {
			w.Fatal("two members got pieces")
		}
	}
}

// checkOrderOfArrival is for a wake that had no memory before this grant.
func (w *world) checkOrderOfArrival(served *process) {
	for _, p := range w.processes {
		needsSilent := p.total > w.Ceiling(p.Member)-w.withheld()
		overdue := w.now.Sub(p.asked) >= doubt*timing.Deadlock
		if p.State == Waking && p.want < served.want && p.Held < p.total && p.responsive() && !needsSilent && !overdue {
			w.Fatalf("want %d has passed want %d", served.want, p.want)
		}
	}
}

// checkLiveness fails if p is kept for too long from memory that is free, or that only another waiter holds.
func (w *world) checkLiveness(p *process) {
	const slack = 3 * time.Second
	need, limit := p.total-p.Held, doubt*timing.Deadlock
	holdsAndWaits := func(o *process) bool { return o.want != 0 && o.Held < o.total && o.used > o.Guarantee }
	switch {
	case p.want == 0 || need <= 0 || p.total > w.Ceiling(p.Member):
		p.blameless = w.now
	case need <= w.Free() && holdsAndWaits(p):
		limit = timing.Patience
	case need <= w.Free():
	case !holdsAndWaits(p) || !slices.ContainsFunc(w.processes, func(o *process) bool {
		return o != p && holdsAndWaits(o) && need <= w.Free()+o.above()
	}):
		p.blameless = w.now
	default:
		limit *= 2 // Another may be refused first.
	}
	if w.now.Sub(p.blameless) > limit+slack {
		w.Fatalf("%+v has lacked %d since %v, and %d is free", p.Member, need, p.blameless.Sub(w.start), w.Free())
	}
}

func (w *world) run(length, longestWait time.Duration) {
	for ; w.now.Sub(w.start) < length; w.now = w.now.Add(5 * ms) {
		for _, at := range w.random.Perm(len(w.processes)) {
			w.advance(w.processes[at])
		}
		if w.faults {
			w.injectFault()
		}
		for _, p := range w.processes {
			p.heldBefore = p.Held
		}
		notices, next := w.Settle(w.now)
		if !next.After(w.now) || next.Sub(w.now) > timing.Heartbeat {
			w.Fatalf("the next call is due in %v", next.Sub(w.now))
		}
		for _, n := range notices {
			if p := w.processOf(n.To); p != nil {
				w.check(p, n, notices)
				w.seen[n.Kind]++
				p.orders = append(p.orders, n)
			} else if n.Kind == Survey && !n.To.Lost {
				w.Surveyed(n.To, 0, 0)
			}
		}
		held := 0
		for _, m := range w.members {
			held += m.Held
		}
		if held > budget || held != budget-w.Free() {
			w.Fatalf("the members hold %d, and %d is free", held, w.Free())
		}
		for _, p := range w.processes {
			if p.used > p.Held {
				w.Fatalf("a member uses %d, and holds %d", p.used, p.Held)
			}
			if !w.faults {
				w.checkLiveness(p)
			}
			if p.want != 0 && w.now.Sub(p.asked) > longestWait {
				w.Fatalf("%+v has waited since %v", p.Member, p.asked.Sub(w.start))
			}
			if p.responsive() && !p.surveyed.IsZero() && w.now.Sub(p.surveyed) >= timing.Patience {
				w.Fatal("a member is waited for past the deadline")
			}
		}
	}
}

func newWorld(t *testing.T, seed int, seen map[Kind]int) *world {
	start := time.Unix(1, 0)
	w := &world{T: t, Ledger: New(budget, timing, start), random: rand.New(rand.NewPCG(uint64(seed), 0)), now: start, start: start, seen: seen}
	for range 2 + seed%5 {
		w.spawn()
	}
	return w
}

// Some wants can never be met here, so only checkLiveness bounds a wait.
func TestRandomHistoriesBesideAMemberThatKeepsItsMemory(t *testing.T) {
	for seed := range 20 {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			w := newWorld(t, seed, map[Kind]int{})
			w.must(w.Join(&Member{Held: 45 + seed%20}, w.now))
			w.run(80*time.Second, time.Hour)
		})
	}
}

func TestRandomHistories(t *testing.T) {
	seen := map[Kind]int{}
	for seed := range 40 {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			w := newWorld(t, seed, seen)
			w.faults = seed%2 == 1
			w.run(60*time.Second, 25*time.Second)
			for _, p := range w.processes {
				if !w.faults && p.jobs < 3 {
					t.Errorf("%+v has done %d jobs", p.Member, p.jobs)
				}
			}
		})
	}
	for _, kind := range []Kind{Granted, Taken, Room, Stalled, Deadlocked, Trim, Sleep, Stay, WentSilent} {
		if seen[kind] == 0 {
			t.Errorf("no history had a notice of kind %d", kind)
		}
	}
}
