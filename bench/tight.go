package main

import "errors"

func init() { register("tight", benchTight, torchExpandable) }

// benchTight times each trace under a limit so close to its live bytes that a pool must keep moving pages.
func benchTight(b *bench) error {
	for _, t := range b.loadTraces() {
		w := t.workload.asEngine()
		w.limit = t.peakLive + 3*t.peakLive/100
		b.add(tightRow(t.name+", limit 1.03x peak live, warm", b.replay(w), b.peers[torchExpandable].replay(w, b.Runs)))
	}
	return nil
}

func tightRow(name string, ours, theirs result) row {
	r := faster(name, 1, ours.time, theirs.time)
	if ours.time.err != nil {
		return r
	}
	if errors.Is(theirs.time.err, errPeerOutOfMemory) {
		r.Verdict = met
	}
	return r.noting("%.0f page moves a pass", ours.pageMoves)
}
