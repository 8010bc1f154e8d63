package main

import "fmt"

func init() { register("dealt", benchDealt, torchDefault, torchExpandable, driverAsync) }

// benchDealt spreads each trace over streams that take turns. The live bytes stay the same, so the pool should too.
func benchDealt(b *bench) error {
	for _, t := range b.loadTraces() {
		whole := t.workload.asEngine()
		undealt := b.replay(whole).peakReserved.as("ours undealt")

		w := deal(whole, 8, 1000)
		ours := b.replay(w)
		async := b.peers[driverAsync].replay(w, b.Runs)
		plain, expandable := b.peers[torchDefault].replay(w, b.Runs), b.peers[torchExpandable].replay(w, b.Runs)

		speed, memory := t.name+" dealt to 8 streams, warm", t.name+" dealt to 8 streams, peak reserved"
		b.add(faster(speed, 10, ours.time, async.time))
		b.add(faster(speed+", with no Ptr", 10, b.replay(deal(t.workload, 8, 1000)).time, async.time))
		b.add(faster(speed, 0, ours.time, plain.time))
		b.add(faster(speed, 0, ours.time, expandable.time))
		b.add(within(memory, 1.1, ours.peakReserved, undealt))
		for _, other := range []figure{mebibytes("peak live", t.peakLive), async.peakReserved, plain.peakReserved, expandable.peakReserved} {
			b.add(within(memory, 0, ours.peakReserved, other))
		}

		for _, v := range []struct{ streams, turn int }{{2, 1000}, {32, 1000}, {8, 100}} {
			name := fmt.Sprintf("%s dealt to %d streams in turns of %d events, peak reserved", t.name, v.streams, v.turn)
			b.add(within(name, 1.1, b.replay(deal(whole, v.streams, v.turn)).peakReserved, undealt))
		}
	}
	return nil
}

// deal moves on to the next stream after each turn of events. A block is freed on the stream that allocated it.
func deal(whole *workload, streams, turn int) *workload {
	owners, event := make([]uint32, whole.slots), 0
	dealList := func(ops []op) (dealt []op) {
		for _, o := range ops {
			if o.Size != free {
				owners[o.Slot] = uint32(event / turn % streams)
			}
			dealt = append(dealt, op{o.Size, o.Slot, owners[o.Slot]})
			event++
		}
		return dealt
	}
	w := *whole
	w.streams, w.setup, w.timed, w.teardown = streams, dealList(w.setup), dealList(w.timed), dealList(w.teardown)
	return &w
}
