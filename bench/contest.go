package main

import (
	"os"
	"slices"
	"sync"
)

// lineup is the processes that the PyTorch sections share.
type lineup struct {
	folder                     string
	ours, standard, expandable *contestant
	oursLimited                *contestant // opened once its limit is known
}

// torchLineup starts them all at once, and before anything is timed.
func (b *bench) torchLineup() (*lineup, error) {
	if b.lineup != nil {
		return b.lineup, nil
	}
	folder, err := unpackContestant()
	if err != nil {
		os.RemoveAll(folder)
		return nil, err
	}
	l := &lineup{
		folder:      folder,
		ours:        b.newContestant(us, "gpumem", "", folder),
		oursLimited: b.newContestant(us, "gpumem", "", folder),
		standard:    b.newContestant(torchDefault.name, "default", torchDefault.env, folder),
		expandable:  b.newContestant(torchExpandable.name, "expandable", torchExpandable.env, folder),
	}
	var wg sync.WaitGroup
	for _, c := range []*contestant{l.ours, l.standard, l.expandable} {
		wg.Go(func() { _ = c.open() }) // each request returns the error again
	}
	if slices.Contains(b.Sections, limitSection) {
		wg.Go(func() { l.oursLimited.preload("transformers.models.bert.modeling_bert") })
	}
	wg.Wait()
	b.lineup = l
	return l, nil
}

func (b *bench) dismissLineup() {
	if l := b.lineup; l != nil {
		for _, c := range []*contestant{l.ours, l.oursLimited, l.standard, l.expandable} {
			c.stop()
		}
		os.RemoveAll(l.folder)
		b.lineup = nil
	}
}

// contest is a scenario of pytorch/scenarios.py, and how to run it.
type contest struct {
	scenario  string
	arguments fields
	rounds    int // timed turns of each allocator
	limit     int
}

func (t contest) rehearsal() fields { return fields{"scenario": t.scenario, "arguments": t.arguments} }

// record is how one allocator did. After its first failure it takes no more turns.
type record struct {
	*contestant
	built reply
	turns []reply // the first warms the allocator
	err   error
}

type outcome struct{ ours, standard, expandable *record }

func (r *record) do(request string, arguments fields) (answer reply) {
	if r.err == nil {
		answer, r.err = r.ask(request, arguments)
	}
	return answer
}

// hold lets only one process use the GPU at a time, once they have rehearsed.
func (t contest) hold(l *lineup) outcome {
	o := outcome{&record{contestant: l.ours}, &record{contestant: l.standard}, &record{contestant: l.expandable}}
	if t.limit > 0 {
		o.ours.contestant, l.oursLimited.limit = l.oursLimited, t.limit
		defer l.oursLimited.stop()
	}
	all := []*record{o.ours, o.standard, o.expandable}
	together := func(step func(*record)) {
		var wg sync.WaitGroup
		for _, r := range all {
			wg.Go(func() { step(r) })
		}
		wg.Wait()
	}
	together(func(r *record) { r.do("rehearse", t.rehearsal()) })
	for _, r := range all {
		r.built = r.do("build", fields{"scenario": t.scenario, "arguments": t.arguments, "limit": t.limit})
	}
	for round := 0; round <= t.rounds && o.ours.err == nil; round++ {
		for i := range all {
			r := all[(round+i)%len(all)] // each goes first equally often
			r.turns = append(r.turns, r.do("turn", nil))
		}
	}
	together(func(r *record) {
		if r.opened {
			if _, err := r.ask("release", nil); r.err == nil {
				r.err = err
			}
		}
	})
	return o
}
