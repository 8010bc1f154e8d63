package engine

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/standin"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
)

// freeBehindStall frees a block whose fill cannot run until resume.
func (r *rig) freeBehindStall(handle uintptr) (freed uintptr, resume func()) {
	freed, resume = r.alloc(handle, large), r.stall(handle)
	r.fill(handle, freed, large, 1)
	r.free(freed)
	return freed, resume
}

func TestAnAdoptedStreamSharesWhatItHasFinishedWith(t *testing.T) {
	r := newRig(t, gpumem.AllocatorConfig{})
	first, second := r.adopted(), r.adopted()
	freed, resume := r.freeBehindStall(first)
	r.wantReuse(second, freed, false)
	resume()
	r.sync(first)
	r.wantReuse(second, freed, true)
	r.wantDrains(false)
}

func TestTheProgramsOwnStreamIsFoundByItsHandle(t *testing.T) {
	r := newRig(t, gpumem.AllocatorConfig{})
	s := r.NewStream()
	addr := r.alloc(s.Handle(), large)
	if got := gpumem.Buffer(must.Get(r.table.Buffer(addr)).Handle()).Stream(); got != s {
		t.Errorf("the block is on %v", got)
	}
	r.free(addr)
	// A graph of the program's keeps what the engine allocates during its capture.
	g := must.Get(s.Capture(func() error {
		addr = r.alloc(s.Handle(), large)
		r.fill(s.Handle(), addr, large, 1)
		return r.table.Free(addr)
	}))
	defer g.Close()
	r.wantReuse(s.Handle(), addr, false)
	r.OK(g.Launch(s), s.Sync(r.Ctx), s.Close())
	if reborn := r.NewStream(); must.Get(r.table.Buffer(r.alloc(reborn.Handle(), 1))).Stream().Closed() {
		t.Error("a closed stream was used for a new one")
	}
}

func TestALoanSharesOnlyAfterADrain(t *testing.T) {
	for _, private := range []bool{false, true} {
		r := newRig(t, gpumem.AllocatorConfig{})
		first, _ := r.loan()
		if private {
			first = r.adopted()
			r.OK(r.dev.Adopt(first, true))
		}
		freed, resume := r.freeBehindStall(first)
		r.wantReuse(first, freed, true)
		r.free(freed)
		resume()
		r.sync(first)
		r.wantReuse(0, freed, false)
		r.wantDrains(false)
		r.OK(r.dev.Drain())
		r.wantReuse(0, freed, true)
	}
}

func TestAShortageWaitsForALoan(t *testing.T) {
	r := newRig(t, gpumem.AllocatorConfig{Limit: large, MaxWait: 10 * time.Second})
	first, destroy := r.loan()
	_, resume := r.freeBehindStall(first)
	destroy()
	time.AfterFunc(120*time.Millisecond, resume) // It outlasts the waiter's first rounds.
	addr := r.alloc(0, large)
	r.fill(0, addr, large, 2)
	r.OK(r.dev.Drain())
	r.holds(addr, large, 2)
}

func TestAWaitForALoanEndsWithItsContext(t *testing.T) {
	r := newRig(t, gpumem.AllocatorConfig{})
	first, _ := r.loan()
	_, resume := r.freeBehindStall(first)
	_, err := r.allocator().Trim(r.Within(30*time.Millisecond).Ctx, 0)
	r.Is(err, context.DeadlineExceeded)
	resume()
	must.Get(r.allocator().Trim(r.Ctx, 0))
	if reserved := r.allocator().Stats().Reserved; reserved != 0 {
		t.Errorf("%d bytes are still reserved", reserved)
	}
}

func TestANewStreamWithAnOldHandleGetsNoneOfItsMemory(t *testing.T) {
	r := newRig(t, gpumem.AllocatorConfig{})
	old, destroy := r.loan()
	freed, _ := r.freeBehindStall(old)
	destroy()
	reborn, _ := r.loan()
	if reborn != old && r.OnHost() {
		t.Fatal("the handle was not reused")
	}
	r.wantReuse(reborn, freed, false)
}

// The stand-in fails the test at any call that names a destroyed stream, which the real driver may crash on.
func TestADestroyedLoanIsNeverNamedAgain(t *testing.T) {
	r := newRigOn(t, "cuda:0", testdev.Options{Library: standin.New(t, standin.Config{}).Path}, gpumem.AllocatorConfig{Limit: 4 * large})
	other := r.adopted()
	first, destroy := r.loan()
	early, late, small := r.alloc(first, large), r.alloc(first, large), r.alloc(first, 1)
	borrowed := r.alloc(other, large)
	r.OK(r.table.RecordStream(borrowed, first), r.dev.Link(other, first))
	r.free(early)
	destroy()
	r.free(late, borrowed)
	r.OK(r.allocator().Sleep(r.Ctx), r.allocator().Wake(r.Ctx))
	r.free(small)
	r.free(r.alloc(other, 4*large))
	must.Get(r.allocator().Trim(r.Ctx, 0))
	r.OK(r.dev.Forget(first))
	r.wantDrains(true)
}

func TestEndedLoansLeaveNothingBehind(t *testing.T) {
	for _, overlapping := range []bool{false, true} { // Streams that overlap have different handles.
		r := newRig(t, gpumem.AllocatorConfig{})
		const streams, size = 1000, 2 * mib
		for range streams {
			handle, destroy := r.loan()
			r.free(r.alloc(handle, size))
			if !overlapping {
				destroy()
			}
			r.dev.core.Fences().Settle()
		}
		if reserved := r.allocator().Stats().PeakReserved; reserved > streams/4*size || len(r.dev.loans) > streams/4 {
			t.Errorf("%d streams have left %d records and %d MiB", streams, len(r.dev.loans), reserved/mib)
		}
	}
}

func TestRecordedLoansLeaveNothingBehind(t *testing.T) {
	r := newRig(t, gpumem.AllocatorConfig{})
	const streams = 1000
	lasting := r.alloc(0, 1)
	for range streams {
		open, _ := r.loan()
		brief := r.alloc(0, 1)
		r.OK(r.table.RecordStream(brief, open), r.table.RecordStream(brief, open), r.table.Free(brief))
		ended, destroy := r.loan()
		r.OK(r.table.RecordStream(lasting, ended), r.dev.Forget(ended))
		destroy()
	}
	if b, _ := r.table.find(lasting); len(r.dev.loans) > streams/4 || len(b.others) != 1 {
		t.Errorf("%d streams have left %d loans, and %d users of a block", streams, len(r.dev.loans), len(b.others))
	}
}

func TestALoanWithALiveBlockOutlastsThePruning(t *testing.T) {
	r := newRig(t, gpumem.AllocatorConfig{})
	first, _ := r.loan()
	recorded, _ := r.loan()
	own, lent := r.alloc(first, large), r.alloc(0, large)
	r.OK(r.table.RecordStream(lent, recorded))
	for range 3 * minLoansToPrune {
		handle, _ := r.loan()
		r.free(r.alloc(handle, 1))
	}
	r.OK(r.dev.Drain())
	r.stall(first)
	r.stall(recorded)
	r.free(own, lent)
	r.wantReuse(0, own, false)
	r.wantReuse(0, lent, false)
}

func TestAdoptingALoanKeepsItsBlocks(t *testing.T) {
	r := newRig(t, gpumem.AllocatorConfig{})
	first, _ := r.loan()
	addr := r.alloc(first, large)
	r.OK(r.dev.Adopt(first, false))
	resume := r.stall(first)
	r.free(addr)
	r.wantReuse(0, addr, false)
	resume()
	r.sync(first)
	r.wantReuse(0, addr, true)
	r.OK(r.dev.Forget(first))
	r.wantDrains(false)
}

// Each of these says in its own way that a block of one stream is in use on another.
func TestASecondStreamHoldsABlockBack(t *testing.T) {
	for name, free := range map[string]func(r *rig, addr, own, user uintptr) error{
		"recorded": func(r *rig, addr, _, user uintptr) error {
			return errors.Join(r.table.RecordStream(addr+5, user), r.table.Free(addr))
		},
		"linked": func(r *rig, addr, own, user uintptr) error {
			return errors.Join(r.dev.Link(user, own), r.table.Free(addr))
		},
		"current at the free": func(r *rig, addr, _, user uintptr) error { return r.table.FreeOn(addr, r.dev, user) },
		"linked, and then forgotten": func(r *rig, addr, own, user uintptr) error {
			return errors.Join(r.dev.Link(own, user), r.dev.Forget(user), r.table.Free(addr))
		},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, gpumem.AllocatorConfig{})
			own, user, third := r.adopted(), r.adopted(), r.adopted()
			addr, resume := r.alloc(own, large), r.stall(user)
			r.fill(user, addr, large, 1)
			r.OK(free(r, addr, own, user))
			r.wantReuse(third, addr, false)
			r.sync(own)
			r.wantReuse(third, addr, false)
			resume()
			r.sync(user, own)
			r.wantReuse(third, addr, true)
			r.wantDrains(false)
		})
	}
}

func TestAWaitCoversTheLinkedStreams(t *testing.T) {
	r := newRig(t, gpumem.AllocatorConfig{})
	own, user := r.adopted(), r.adopted()
	r.OK(r.dev.Link(own, user))
	addr, resume := r.alloc(own, large), r.stall(user)
	r.fill(user, addr, large, 1)
	r.free(addr)
	_, err := r.allocator().Trim(r.Within(30*time.Millisecond).Ctx, 0)
	r.Is(err, context.DeadlineExceeded)

	// The program's own use of the block's next owner follows that work too.
	next := gpumem.Buffer(must.Get(r.table.Buffer(r.alloc(own, large))).Handle())
	r.OK(next.Fill(r.S, 2))
	r.StillWaits(r.S)
	resume()
	r.Sync(r.S)
	r.holds(r.Addr(next), large, 2)
	r.wantDrains(false)
}

func TestSyncWaitsForALoanAndNothingElse(t *testing.T) {
	r := newRig(t, gpumem.AllocatorConfig{})
	handle, _ := r.loan()
	addr := r.alloc(handle, large)
	r.stall(r.adopted())
	time.AfterFunc(30*time.Millisecond, r.stall(handle))
	r.fill(handle, addr, large, 3)
	r.OK(r.dev.Sync(handle))
	if !must.Get(r.drv.StreamIdle(driver.Stream(handle))) {
		t.Error("the stream still has work")
	}
	r.Is(r.dev.Sync(0x1230), ErrInvalid)
	r.wantDrains(false)
}

func TestALinkToALoanMakesAStreamPrivate(t *testing.T) {
	r := newRig(t, gpumem.AllocatorConfig{})
	own := r.adopted()
	user, _ := r.loan()
	r.OK(r.dev.Link(user, own))
	addr := r.alloc(own, large)
	r.free(addr)
	r.sync(own)
	r.wantReuse(0, addr, false)
}

func TestALinkOutlastsTheAdoptionOfALoan(t *testing.T) {
	for _, otherLinks := range []uintptr{0, 2 * maxLinkedLoans} {
		// Opening a GPU waits for it, so each stall must end before the next rig.
		t.Run(fmt.Sprint(otherLinks), func(t *testing.T) {
			r := newRig(t, gpumem.AllocatorConfig{})
			for i := range otherLinks {
				r.OK(r.dev.Link(0x100+i, 0x101+i))
			}
			own, _ := r.loan()
			user := r.adopted()
			r.OK(r.dev.Link(own, user), r.dev.Adopt(own, false))
			addr := r.alloc(own, large)
			r.stall(user)
			r.free(addr)
			r.wantReuse(0, addr, false)
			r.OK(r.dev.Forget(own))
			if len(r.dev.linkedLoans) > min(int(otherLinks), maxLinkedLoans) {
				t.Errorf("%d links are remembered", len(r.dev.linkedLoans))
			}
		})
	}
}

func TestEveryStrategyAndKindServesAnEngine(t *testing.T) {
	for _, config := range []gpumem.AllocatorConfig{
		{Strategy: gpumem.Direct}, {Strategy: gpumem.DriverPool}, {ChunkSize: large}, {Kind: gpumem.Managed}, {Shareable: true},
	} {
		r := newRig(t, config)
		loan, _ := r.loan()
		for _, handle := range []uintptr{0, r.adopted(), r.S.Handle(), loan} {
			addr, err := r.pool.Alloc(handle, 5000, 1024)
			if handle == loan && config.Strategy == gpumem.DriverPool {
				r.Fails(err, errors.ErrUnsupported, "adopt")
				continue
			}
			r.OK(err)
			r.fill(handle, addr, 5000, 7)
			r.sync(handle)
			r.Holds(gpumem.Buffer(must.Get(r.table.Buffer(addr+4999)).Handle()), []byte{7})
			r.free(addr)
		}
		must.Get(r.allocator().Trim(r.Ctx, 0))
	}
}
