package timeline

import (
	"slices"
	"sync"
	"sync/atomic"
)

// probes look for failures that have happened, but of which this process may not have been told yet.
type probes struct {
	changing sync.Mutex
	list     atomic.Pointer[[]*func()]
}

// AddProbe has probe called before any of the device's timelines reports whether it has a fault, so that it can call Fail.
// It may still be called just after remove has returned.
func (e *Events) AddProbe(probe func()) (remove func()) {
	e.probes.change(func(list []*func()) []*func() { return append(list, &probe) })
	return func() {
		e.probes.change(func(list []*func()) []*func() {
			return slices.DeleteFunc(list, func(other *func()) bool { return other == &probe })
		})
	}
}

// Probe calls every probe.
func (e *Events) Probe() {
	for _, probe := range e.probes.now() {
		(*probe)()
	}
}

func (p *probes) change(edit func([]*func()) []*func()) {
	p.changing.Lock()
	defer p.changing.Unlock()
	list := edit(slices.Clone(p.now()))
	p.list.Store(&list)
}

func (p *probes) now() []*func() {
	if list := p.list.Load(); list != nil {
		return *list
	}
	return nil
}
