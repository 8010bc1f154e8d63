package share

import (
	"context"
	"log/slog"
	"regexp"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/internal/testutil/testkit"
)

// budgetRig is a keeper, whose members in this process have a device each.
type budgetRig struct {
	testdev.Rig
	path   string
	server *Server
	events *eventLog
}

type eventLog struct {
	mu   sync.Mutex
	text strings.Builder
}

func (l *eventLog) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.Write(p)
}

func (l *eventLog) String() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.String()
}

// withTestBudget has no grace, and never takes a member on a busy machine for stopped, unless an edit says so.
func withTestBudget(bytes int, edits ...func(*budgetSettings)) ListenOption {
	return func(s *listenSettings) {
		WithBudget(bytes)(s)
		s.budget.timing.Grace, s.budget.timing.Patience, s.budget.absence = 0, timeout, timeout
		for _, edit := range edits {
			edit(s.budget)
		}
	}
}

func impatient(s *budgetSettings) {
	s.timing.Patience, s.timing.Heartbeat, s.timing.Deadlock = 100*time.Millisecond, 20*time.Millisecond, 200*time.Millisecond
}

// inParallelOnHost is for tests that mostly wait. On a GPU one test's stalled stream could hold up another's frees.
func inParallelOnHost(t *testing.T) {
	if !testdev.OnGPU {
		t.Parallel()
	}
}

func newBudgetRig(t *testing.T, bytes int, edits ...func(*budgetSettings)) *budgetRig {
	r := newIdleBudgetRig(t)
	r.listen(bytes, edits...)
	return r
}

func newIdleBudgetRig(t *testing.T) *budgetRig {
	r := &budgetRig{path: socketPath(t), events: new(eventLog)}
	r.Rig = testdev.RigOn(t, testdev.Open(t, gpumem.WithLogger(slog.New(slog.NewTextHandler(r.events, nil))))).Within(timeout)
	t.Cleanup(func() {
		if t.Failed() {
			t.Logf("%+v\n%s", r.server.BudgetStatus(), r.events)
		}
	})
	return r
}

func (r *budgetRig) listen(bytes int, edits ...func(*budgetSettings)) {
	r.server = must.Get(Listen(r.Dev, r.path, withTestBudget(bytes, edits...)))
}

func (r *budgetRig) statusOf(name string) MemberStatus {
	for _, m := range r.server.BudgetStatus().Members {
		if m.Name == name {
			return m
		}
	}
	return MemberStatus{}
}

func (r *budgetRig) awaitState(name, state string) {
	r.Helper()
	testkit.Eventually(r, name+" is "+state, func() bool { return r.statusOf(name).State == state })
}

func (r *budgetRig) awaitWaiting(name string) {
	r.Helper()
	testkit.Eventually(r, name+" waits", func() bool { return r.statusOf(name).Wanted > 0 })
}

func (r *budgetRig) awaitEvent(pattern string) {
	r.Helper()
	testkit.Eventually(r, "the log has "+pattern, func() bool { return regexp.MustCompile(pattern).MatchString(r.events.String()) })
}

// tenant is a member with a pool.
type tenant struct {
	testdev.Rig
	*Member
	pool *gpumem.Allocator
}

func (r *budgetRig) tenant(config MemberConfig) *tenant {
	return r.tenantOn(testdev.Open(r.TB), config)
}

func (r *budgetRig) tenantOn(dev *gpumem.Device, config MemberConfig) *tenant {
	r.Helper()
	m, err := Join(r.Ctx, dev, r.path, config)
	r.OK(err)
	t := &tenant{Rig: testdev.RigOn(r.TB, dev).Within(timeout), Member: m}
	t.setPatience(timeout)
	t.pool = t.newPool(timeout)
	return t
}

func (t *tenant) setPatience(d time.Duration) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.patience = d
}

func (t *tenant) newPool(maxWait time.Duration) *gpumem.Allocator {
	return t.NewAllocator(gpumem.AllocatorConfig{Budget: t.Budget(), MaxWait: maxWait})
}

func (t *tenant) alloc(size int) gpumem.Buffer { t.Helper(); return t.Own(t.pool.Alloc(t.S, size)) }

func (t *tenant) begin() (end func()) {
	t.Helper()
	_, end, err := t.BeginTurn(t.Ctx)
	t.OK(err)
	return end
}

// load makes a buffer of noise in a turn.
func (t *tenant) load(size, seed int) gpumem.Buffer {
	t.Helper()
	defer t.begin()()
	b := t.alloc(size)
	t.Write(b, testkit.Noise(size, seed))
	return b
}

func (t *tenant) checkInTurn(b gpumem.Buffer, seed int) {
	t.Helper()
	defer t.begin()()
	t.Holds(b, testkit.Noise(b.Len(), seed))
}

// allocLater frees the buffer at once.
func (t *tenant) allocLater(ctx context.Context, size int) <-chan error {
	return outcomeOf(func() error {
		b, err := t.pool.AllocWait(ctx, t.S, size)
		must.Do(b.Free())
		return err
	})
}

func (t *tenant) turnLater(ctx context.Context) <-chan error {
	return outcomeOf(func() error {
		_, end, err := t.BeginTurn(ctx)
		end()
		return err
	})
}

func outcomeOf(work func() error) <-chan error {
	outcome := make(chan error, 1)
	go func() { outcome <- work() }()
	return outcome
}

func (r *budgetRig) stillWaiting(outcome <-chan error) {
	r.Helper()
	select {
	case err := <-outcome:
		r.Fatalf("it did not wait, and gave %v", err)
	case <-time.After(grace):
	}
}
