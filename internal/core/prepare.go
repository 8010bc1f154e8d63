package core

import "github.com/gpumem/gpumem/internal/mem/timeline"

// Preparer is given memory before its new owner, with no lock held. Work of the last owner's may be queued on the
// block's stream until ready. It reports whether it has queued work there too.
type Preparer func(b *Allocation, ready timeline.Mark) (queued bool)

// SetPreparer has prepare see every allocation that observers would. Call it before anything else uses the device.
func (d *Device) SetPreparer(prepare Preparer) error {
	d.preparer = prepare
	// An observer that may refuse keeps allocations off the warm path, which has no time for a hook.
	_, err := d.Observe(Observer{SampleRate: MaxSize, Refuse: func(*Allocator, int) error { return nil }})
	return err
}

// Closed reports whether a's Close, or its device's, has begun.
func (a *Allocator) Closed() bool { return a.gate.isShut() }

// MayOverwrite reports whether a Preparer or an observer's Release may write to a's memory: it is there, it is not
// the user's own, and no other process can see it.
func (a *Allocator) MayOverwrite() bool {
	return !a.asleep.Load() && a.cfg.Resource == nil && !a.cfg.Shareable
}

func (a *Allocator) prepares() bool { return Hooks && a.dev.preparer != nil && a.role != roleInternal }

// prepare needs a pin on one of a's records, which keeps it from going to sleep.
func (a *Allocator) prepare(s *Stream, m memory) (queued bool) {
	if !a.prepares() {
		return false
	}
	var ready timeline.Mark
	if m.ready != 0 {
		ready = timeline.Mark{Timeline: s.timeline, Ticket: m.ready}
	}
	return a.dev.preparer(&Allocation{Allocator: a, Stream: s, Addr: m.addr, Size: m.size}, ready)
}

// prepare takes a base that has just been started. It lets go of the shard's lock for a while.
func (r *entry) prepare(s *Stream, m memory) {
	sh := r.shard
	r.refs++
	sh.Mu.Unlock()
	queued := sh.alloc.prepare(s, m)
	sh.Mu.Lock()
	r.refs--
	if queued {
		r.used, r.ready = true, s.timeline.Ticket()
	}
}
