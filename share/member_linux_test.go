package share

import (
	"context"
	"errors"
	"net"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/internal/testutil/testkit"
)

func TestIdlePagesGoToTheMemberThatNeedsThem(t *testing.T) {
	inParallelOnHost(t)
	r := newBudgetRig(t, 64*mib)
	a, b := r.tenant(MemberConfig{Name: "a"}), r.tenant(MemberConfig{Name: "b"})
	kept := a.alloc(2 * mib)
	a.Write(kept, testkit.Noise(2*mib, 1))
	for range 2 {
		for _, m := range []*tenant{a, b} {
			peak := m.alloc(50 * mib)
			if sum := a.Budget().Reserved() + b.Budget().Reserved(); sum > 64*mib {
				t.Fatalf("%d bytes are reserved", sum)
			}
			r.OK(m.View(peak, 0, mib).Fill(m.S, 1), peak.Free())
		}
	}
	a.Holds(kept, testkit.Noise(2*mib, 1))
	if a.pool.Stats().Asleep || a.Budget().Limit() != 64*mib {
		t.Errorf("a has %v, under %v", a.pool.Stats(), a.Budget())
	}
}

func TestAMemberGrowsWhileThereIsRoomAndMovesPagesWhenThereIsNone(t *testing.T) {
	for budget, moves := range map[int]bool{512 * mib: false, 50 * mib: true} {
		a := newBudgetRig(t, budget).tenant(MemberConfig{})
		first, second := a.alloc(16*mib), a.alloc(16*mib)
		a.alloc(2 * mib)
		a.Free(first)
		a.alloc(30 * mib)
		a.Free(second)
		if got := a.pool.Stats(); (got.PageMoves > 0) != moves {
			t.Errorf("under %d MiB it moved %d pages: %v", budget/mib, got.PageMoves, got)
		}
	}
}

func TestErrorsSayWhoHoldsTheBudget(t *testing.T) {
	inParallelOnHost(t)
	r := newBudgetRig(t, 64*mib)
	r.tenant(MemberConfig{Name: "hog\x1b[2J"}).alloc(48 * mib)
	b := r.tenant(MemberConfig{Name: "b"})
	evicted := false
	brief := b.newPool(grace)
	r.OK(brief.SetEvictor(func(gpumem.Shortfall) bool { evicted = true; return false }))
	_, err := brief.Alloc(b.S, 32*mib)
	r.Fails(err, gpumem.ErrOutOfMemory, `"hog\x1b[2J" holds`, "running", "shared budget of 64.0 MiB")
	if oom, _ := errors.AsType[*gpumem.OutOfMemoryError](err); oom.Bound != gpumem.BoundBudget || !evicted || strings.Contains(err.Error(), "ahead") {
		t.Errorf("got %+v, and the evictor ran: %v", oom, evicted)
	}
	_, err = b.pool.AllocWait(r.Ctx, b.S, 66*mib)
	r.Fails(err, gpumem.ErrOutOfMemory, "never fit")
	r.Fails(<-b.allocLater(r.Within(grace).Ctx, 32*mib), context.DeadlineExceeded)
	testkit.Eventually(t, "the wants are withdrawn", func() bool { return r.statusOf("b").Wanted == 0 })
	if strings.Contains(r.events.String(), "\x1b") {
		t.Error("a name reached the log as it was")
	}
}

func TestMembersAreServedInOrderOfArrival(t *testing.T) {
	inParallelOnHost(t)
	r := newBudgetRig(t, 64*mib)
	held := r.tenant(MemberConfig{Name: "holder"}).alloc(48 * mib)
	large := r.tenant(MemberConfig{Name: "large"}).allocLater(r.Ctx, 60*mib)
	r.awaitWaiting("large")
	small := r.tenant(MemberConfig{Name: "small"}).allocLater(r.Ctx, 2*mib)
	r.awaitWaiting("small")
	r.stillWaiting(small)
	late := r.tenant(MemberConfig{Name: "late"})
	_, err := late.newPool(grace).Alloc(late.S, 2*mib)
	r.Fails(err, gpumem.ErrOutOfMemory, `is free, and "large" waits ahead for 60.0 MiB`)
	r.Free(held)
	r.OK(<-large, <-small)
}

func TestAGuaranteeIsNeverTaken(t *testing.T) {
	inParallelOnHost(t)
	r := newBudgetRig(t, 64*mib)
	early := r.tenant(MemberConfig{Name: "early"})
	held := early.alloc(60 * mib)
	_, err := Join(r.Within(grace).Ctx, r.Dev, r.path, MemberConfig{Guarantee: 24 * mib})
	r.Fails(err, context.DeadlineExceeded)
	r.Free(held)
	sure := r.tenant(MemberConfig{Name: "sure", Guarantee: 24 * mib})
	weights := sure.load(20*mib, 1)
	_, err = Join(r.Ctx, r.Dev, r.path, MemberConfig{Guarantee: 42 * mib})
	r.Fails(err, nil, "guarantee of 42.0 MiB does not fit")

	testkit.Eventually(t, "the limit is known", func() bool { return early.Budget().Limit() == 40*mib })
	early.alloc(40 * mib)
	_, err = early.pool.Alloc(early.S, 2*mib)
	r.Fails(err, gpumem.ErrOutOfMemory, `"sure" holds 24.0 MiB`)
	sure.Holds(weights, testkit.Noise(20*mib, 1))
	sure.Own(sure.newPool(-1).Alloc(sure.S, 4*mib))
}

func TestTwoMembersThatWaitForEachOtherDoNotHang(t *testing.T) {
	inParallelOnHost(t)
	r := newBudgetRig(t, 64*mib, impatient)
	outcomes := make(chan error)
	tenants := []*tenant{r.tenant(MemberConfig{Name: "a"}), r.tenant(MemberConfig{Name: "b"})}
	held := []gpumem.Buffer{tenants[0].alloc(24 * mib), tenants[1].alloc(24 * mib)}
	for i, m := range tenants {
		go func() { outcomes <- errors.Join(<-m.allocLater(r.Ctx, 24*mib), held[i].Free()) }()
	}
	errs := slices.DeleteFunc([]error{<-outcomes, <-outcomes}, func(err error) bool { return err == nil })
	if len(errs) != 1 {
		t.Fatalf("got %v, want one refusal", errs)
	}
	r.Fails(errs[0], gpumem.ErrOutOfMemory, "each hold memory and wait for more", `"a" holds`, `"b" holds`)
}

func TestTheServersOwnMemberEvictsBeforeAnybodySleeps(t *testing.T) {
	inParallelOnHost(t)
	r := newBudgetRig(t, 64*mib)
	unused := make(chan gpumem.Buffer, 1)
	own := must.Get(r.server.Join(r.Ctx, MemberConfig{Name: "models", Evict: func(int) {
		select {
		case b := <-unused:
			must.Do(b.Free())
		default:
		}
	}}))
	models := r.NewAllocator(gpumem.AllocatorConfig{Budget: own.Budget(), Shareable: true, MaxWait: timeout})
	unused <- r.Own(models.Alloc(r.S, 24*mib))
	idle := r.tenant(MemberConfig{Name: "idle"})
	weights := idle.load(24*mib, 1)

	b := r.tenant(MemberConfig{Name: "b"})
	held := b.alloc(30 * mib)
	r.Free(held)
	unused <- r.Own(models.Alloc(r.S, 24*mib))
	r.Own(models.Alloc(r.S, 30*mib)) // for which it evicts by itself
	if len(unused) > 0 || idle.pool.Stats().Asleep {
		t.Fatalf("%d models are left, and the idle member has %v", len(unused), idle.pool.Stats())
	}
	held = b.alloc(30 * mib)
	r.awaitState("idle", "asleep")
	r.Free(held)
	idle.checkInTurn(weights, 1)
	if got := r.statusOf("models"); got.PID != os.Getpid() || got.Held < 30*mib {
		t.Errorf("the server's own member is %+v", got)
	}
}

func TestEveryStrategyThatCanBeCountedIs(t *testing.T) {
	inParallelOnHost(t)
	r := newBudgetRig(t, 64*mib)
	a, b := r.tenant(MemberConfig{Name: "a"}), r.tenant(MemberConfig{Name: "b"})
	for _, config := range []gpumem.AllocatorConfig{{Strategy: gpumem.Direct}, {ChunkSize: 4 * mib}, {Shareable: true}, {Reserve: 40 * mib}} {
		b.Free(b.alloc(60 * mib))
		config.Budget, config.MaxWait = a.Budget(), timeout
		pool := a.NewAllocator(config)
		buffer := a.Own(pool.Alloc(a.S, 40*mib))
		if got := r.statusOf("a").Held; got < 40*mib || b.Budget().Reserved() > 24*mib {
			t.Errorf("with %v, a holds %d and b has %v", pool.Stats(), got, b.Budget())
		}
		r.OK(buffer.Free(), pool.Close())
	}
	grown := a.Own(a.pool.Alloc(a.S, 0, gpumem.WithMaxSize(64*mib)))
	b.Free(b.alloc(60 * mib))
	must.Get(grown.Resize(a.S, 50*mib))
}

func TestAMembersOwnLimitTroublesNobody(t *testing.T) {
	inParallelOnHost(t)
	r := newBudgetRig(t, 64*mib)
	idle, a := r.tenant(MemberConfig{Name: "idle"}), r.tenant(MemberConfig{Name: "a"})
	idle.load(40*mib, 1)
	r.OK(a.Budget().SetLimit(30 * mib))
	a.alloc(16 * mib)
	_, err := a.pool.Alloc(a.S, 16*mib)
	r.Fails(err, gpumem.ErrOutOfMemory, "30.0 MiB budget")
	if idle.pool.Stats().Asleep {
		t.Error("the other member was put to sleep")
	}
}

func TestMemoryThatFailsToGoBackStaysGranted(t *testing.T) {
	inParallelOnHost(t)
	r := newBudgetRig(t, 64*mib)
	dev, driver, err := testdev.OpenWrapped("")
	r.OK(err)
	t.Cleanup(func() { r.OK(dev.Close()) })
	a := r.tenantOn(dev, MemberConfig{Name: "a"})
	a.Free(a.alloc(48 * mib))
	var refusals atomic.Int32
	driver.FailWhen(func(method string) error {
		if method != "ReleasePage" {
			return nil
		}
		refusals.Add(1)
		return errors.New("planted")
	})
	waiter := r.tenant(MemberConfig{Name: "b"}).allocLater(r.Ctx, 48*mib)
	testkit.Eventually(t, "a trim has failed", func() bool { return refusals.Load() > 0 })
	r.stillWaiting(waiter)
	driver.FailWhen(nil)
	r.OK(<-waiter)
}

func TestAClosedMemberIsCountedUntilItsMemoryHasGone(t *testing.T) {
	inParallelOnHost(t)
	r := newBudgetRig(t, 64*mib)
	a, b := r.tenant(MemberConfig{Name: "a"}), r.tenant(MemberConfig{Name: "b"})
	held := a.alloc(40 * mib)
	b.alloc(10 * mib)
	ended := a.allocLater(r.Ctx, 20*mib)
	r.awaitWaiting("a")
	r.OK(a.Close(), a.Close())
	r.Fails(<-ended, gpumem.ErrClosed)
	r.Fails(<-a.turnLater(r.Ctx), gpumem.ErrClosed)
	waiter := b.allocLater(r.Ctx, 40*mib)
	r.stillWaiting(waiter)
	r.OK(held.Free(), a.pool.Close(), <-waiter)
	r.awaitState("a", "")
	r.awaitEvent("a member has left")
}

func TestWhatCannotJoinOrBeCounted(t *testing.T) {
	inParallelOnHost(t)
	r := newBudgetRig(t, 64*mib)
	a := r.tenant(MemberConfig{})
	for words, config := range map[string]gpumem.AllocatorConfig{"only GPU memory": {Kind: gpumem.Pinned}, "driver's pool": {Strategy: gpumem.DriverPool}} {
		config.Budget = a.Budget()
		_, err := a.Dev.NewAllocator(config)
		r.Fails(err, nil, words)
	}
	_, err := r.Dev.NewAllocator(gpumem.AllocatorConfig{Budget: a.Budget()})
	r.Fails(err, nil, "this is another")
	for words, config := range map[string]MemberConfig{"Guarantee -1": {Guarantee: -1}, "TurnSize -1": {TurnSize: -1}, "300 bytes": {Name: strings.Repeat("x", 300)}} {
		_, err = Join(r.Ctx, r.Dev, r.path, config)
		r.Fails(err, nil, words)
	}
	for words, bytes := range map[string]int{"less than one page": 0, "more than the device's": 1 << 50} {
		_, err = Listen(r.Dev, socketPath(t), WithBudget(bytes))
		r.Fails(err, nil, words)
	}
	path := socketPath(t)
	_, err = Join(r.Ctx, r.Dev, path, MemberConfig{})
	r.Fails(err, ErrPeerGone)
	plain := must.Get(Listen(r.Dev, path))
	_, err = Join(r.Ctx, r.Dev, path, MemberConfig{})
	r.Fails(err, nil, "keeps no budget")
	_, err = plain.Join(r.Ctx, MemberConfig{})
	r.Fails(err, nil, "WithBudget")
}

func TestJoiningAnOlderServer(t *testing.T) {
	r := newSharer(t)
	path := socketPath(t)
	listener := must.Get(net.Listen("unix", path))
	defer listener.Close()
	go func() {
		l := link{must.Get(listener.Accept()).(*net.UnixConn), timeout}
		defer l.Close()
		for _, answer := range []reply{r.server.greeting(), {Error: &refusal{codeUnknownOp, "what?"}}} {
			must.Get(l.receiveRequest())
			must.Do(l.send(answer))
		}
	}()
	_, err := Join(r.Ctx, r.Dev, path, MemberConfig{})
	r.Fails(err, errors.ErrUnsupported, "older release")
}

func TestAMemberThatBreaksTheProtocolHarmsNoOther(t *testing.T) {
	inParallelOnHost(t)
	r := newBudgetRig(t, 64*mib)
	a := r.tenant(MemberConfig{Name: "a"})
	for _, bad := range []any{
		budgetMessage{Op: opReturn, Bytes: 100 * mib}, budgetMessage{Op: opWant, Total: -1}, budgetMessage{Op: opBorrow, Total: 1 << 62}, []int{1},
	} {
		l, _, err := connect(r.Ctx, r.path)
		r.OK(err)
		for _, message := range []any{request{Op: opJoin, Token: "t", Name: "raw"}, budgetMessage{Op: opBorrow, Total: 60 * mib}} {
			ask(l, message)
		}
		r.OK(l.send(budgetMessage{Op: "from a later release"}), l.send(bad))
		for err == nil {
			_, err = receiveBudgetMessage(l)
		}
		l.Close()
		a.Free(a.alloc(60 * mib))
		must.Get(a.pool.Trim(r.Ctx, 0))
	}
	r.awaitEvent("it returned 104857600 bytes")
}

func TestAMemberThatHasLeftCannotUseItsOldGrant(t *testing.T) {
	inParallelOnHost(t)
	r := newBudgetRig(t, 64*mib)
	a, b := r.tenant(MemberConfig{Name: "a", Guarantee: 32 * mib}), r.tenant(MemberConfig{Name: "b"})
	r.OK(a.Close())
	r.awaitState("a", "")
	testkit.Eventually(t, "the guarantee has ended", func() bool { return b.Budget().Limit() == 64*mib })
	b.alloc(64 * mib)
	_, err := a.pool.Alloc(a.S, 2*mib)
	r.Fails(err, gpumem.ErrClosed)
}

func TestMembersReportToAServerThatIsNotReady(t *testing.T) {
	inParallelOnHost(t)
	r := newBudgetRig(t, 64*mib)
	old := r.tenant(MemberConfig{Name: "old"})
	weights := old.load(40*mib, 1)
	r.OK(r.server.Close())
	r.server = must.Get(Listen(r.Dev, r.path, withTestBudget(64*mib), WithReady(make(chan struct{}))))
	r.awaitState("old", "idle")

	own := must.Get(r.server.Join(r.Ctx, MemberConfig{Name: "models"}))
	model := r.Own(r.NewAllocator(gpumem.AllocatorConfig{Budget: own.Budget()}).AllocWait(r.Ctx, r.S, 40*mib))
	if sum := old.Budget().Reserved() + own.Budget().Reserved(); sum > 64*mib {
		t.Errorf("%d bytes are reserved", sum)
	}
	r.Free(model)
	old.checkInTurn(weights, 1)

	_, err := Attach(r.Within(grace).Ctx, r.Dev, r.path)
	r.Fails(err, context.DeadlineExceeded)
	l, _, err := connectWith(r.Ctx, r.path, request{Member: true})
	r.OK(err)
	defer l.Close()
	r.OK(l.send(request{Op: opList}), l.SetReadDeadline(time.Now().Add(grace)))
	_, err = l.receiveReply()
	r.Is(err, os.ErrDeadlineExceeded)
}

func TestOnlyTheOwnersListOfMembersIsBelieved(t *testing.T) {
	const list = `[{"token": "t", "name": "planted", "bytes": 1048576}]`
	write := func(path string) error { return os.WriteFile(path, []byte(list), 0o600) }
	for kind, plant := range map[string]func(path string) error{
		"own":      write,
		"link":     func(path string) error { return errors.Join(write(path+"2"), os.Symlink(path+"2", path)) },
		"pipe":     func(path string) error { return syscall.Mkfifo(path, 0o600) },
		"writable": func(path string) error { return errors.Join(write(path), os.Chmod(path, 0o666)) },
		"foreign":  func(path string) error { return errors.Join(write(path), os.Chown(path, nobody, nobody)) },
	} {
		if kind == "foreign" && os.Geteuid() != 0 {
			continue
		}
		r := newIdleBudgetRig(t)
		r.OK(plant(r.path + ".members"))
		r.listen(64 * mib)
		if believed := r.statusOf("planted").Held > 0; believed != (kind == "own") {
			t.Errorf("with the %s file, the status is %+v", kind, r.server.BudgetStatus())
		}
	}
}
