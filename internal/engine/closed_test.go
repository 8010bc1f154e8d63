package engine

import (
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/testutil/must"
)

// Each of these allocates a block, closes a stream of it, and names one that may still use it and a way to free it.
func TestABlockOutlivesItsStream(t *testing.T) {
	type outliving struct {
		addr, user uintptr
		current    bool // the user is named at the free
	}
	for name, prepare := range map[string]func(r *rig) outliving{
		"linked": func(r *rig) outliving {
			own, user := r.adopted(), r.adopted()
			addr := r.alloc(own, large)
			r.OK(r.dev.Link(own, user), r.dev.Forget(own))
			return outliving{addr: addr, user: user}
		},
		"private": func(r *rig) outliving {
			own := r.adopted()
			addr := r.alloc(own, large)
			r.OK(r.dev.Adopt(own, true), r.dev.Forget(own))
			return outliving{addr: addr, user: r.adopted()}
		},
		"a linked loan": func(r *rig) outliving {
			own, _ := r.loan()
			addr, user := r.alloc(own, large), r.adopted()
			r.OK(r.dev.Link(own, user), r.dev.Forget(own))
			return outliving{addr: addr, user: user}
		},
		"current at the free": func(r *rig) outliving {
			own := r.adopted()
			addr := r.alloc(own, large)
			r.OK(r.dev.Forget(own))
			return outliving{addr, r.adopted(), true}
		},
		"current, with the same handle": func(r *rig) outliving {
			own := r.adopted()
			addr := r.alloc(own, large)
			r.OK(r.dev.Forget(own))
			return outliving{addr, own, true}
		},
		"adopted by the program for a while": func(r *rig) outliving {
			own, _ := r.loan()
			s := must.Get(r.Dev.AdoptStream(own))
			addr := r.alloc(own, large)
			r.OK(s.Close())
			return outliving{addr: addr, user: own}
		},
		"recorded while the program had adopted it": func(r *rig) outliving {
			user, _ := r.loan()
			s := must.Get(r.Dev.AdoptStream(user))
			addr := r.alloc(r.adopted(), large)
			r.OK(r.table.RecordStream(addr, user), s.Close())
			return outliving{addr: addr, user: user}
		},
		"recorded likewise, and then on another": func(r *rig) outliving {
			user, _ := r.loan()
			s := must.Get(r.Dev.AdoptStream(user))
			addr := r.alloc(r.adopted(), large)
			r.OK(r.table.RecordStream(addr, user), s.Close(), r.table.RecordStream(addr, 0))
			return outliving{addr: addr, user: user}
		},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, gpumem.AllocatorConfig{})
			b := prepare(r)
			r.OK(r.dev.Drain())
			resume := r.stall(b.user)
			r.fill(b.user, b.addr, large, 1)
			if b.current {
				r.OK(r.table.FreeOn(b.addr, r.dev, b.user))
			} else {
				r.free(b.addr)
			}
			r.wantReuse(0, b.addr, false)
			resume()
			r.OK(r.dev.Drain())
			r.wantReuse(0, b.addr, true)
		})
	}
}

func TestABlockStaysLiveIfItsFreeCannotBeMadeSafe(t *testing.T) {
	r := newRig(t, gpumem.AllocatorConfig{})
	own, _ := r.loan()
	addr := r.alloc(own, large)
	r.OK(r.dev.Forget(own), r.dev.Drain())
	r.broken.Store(true)
	r.Fails(r.table.Free(addr), errBroken, "stays live")
	r.broken.Store(false)
	r.wantReuse(0, addr, false)
	r.free(addr)
}

func TestABlockOfAForgottenStreamNeedsNoDrain(t *testing.T) {
	r := newRig(t, gpumem.AllocatorConfig{})
	own := r.adopted()
	addr := r.alloc(own, large)
	r.OK(r.dev.Forget(own), r.table.FreeOn(addr, r.dev, 0))
	r.sync(own, 0)
	r.wantReuse(r.adopted(), addr, true)
	r.wantDrains(false)
}

func TestANewStreamGetsTheHandleOfOneThatIsClosing(t *testing.T) {
	r := newRig(t, gpumem.AllocatorConfig{})
	closing := r.NewStream()
	r.destroyed = func() {
		r.destroyed = nil
		reborn, _ := r.loan()
		_, end := r.start(func() error { // This goroutine holds the closing stream's lock.
			_, err := r.pool.Alloc(reborn, 1, 0)
			return err
		})
		end()
	}
	if r.OK(closing.Close()); r.dev.Counts().Blocks.Current != 1 {
		t.Error("nothing was allocated")
	}
}
