package main

import (
	"errors"
	"slices"
)

// timeUnit turns a pass's nanoseconds into a figure.
type timeUnit struct {
	name        string
	nanoseconds float64
}

var perPass = timeUnit{"ms", 1e6}

// missing is why a record has no figures. A peer's turns are cut short when ours fails.
func (r *record) missing() error {
	if r.err == nil && len(r.turns) < 2 {
		return errNoPeers
	}
	return r.err
}

func (r *record) times() (nanoseconds []float64) {
	for _, turn := range r.turns[1:] {
		nanoseconds = append(nanoseconds, turn.Nanoseconds)
	}
	return nanoseconds
}

func (r *record) medianTime(unit timeUnit) figure {
	if err := r.missing(); err != nil {
		return failed(r.name, err)
	}
	return figure{Who: r.name, Value: median(r.times()) / unit.nanoseconds, Unit: unit.name}
}

// middleRound gives the two times of the round with the median ratio, and the ratios of all rounds.
func middleRound(first, second *record, unit timeUnit) (x, y figure, ratios []float64) {
	if x, y = first.medianTime(unit), second.medianTime(unit); x.err != nil || y.err != nil {
		return x, y, nil
	}
	var rounds [][2]float64
	theirs := second.times()
	for i, time := range first.times() {
		rounds, ratios = append(rounds, [2]float64{time, theirs[i]}), append(ratios, time/theirs[i])
	}
	middle := medianByRatio(rounds, func(time float64) float64 { return time })
	x.Value, y.Value = middle[0]/unit.nanoseconds, middle[1]/unit.nanoseconds
	return x, y, ratios
}

// timeRow judges by compare, which is within or faster. Its note shows how far the ratio can be trusted.
func timeRow(compare func(string, float64, figure, figure) row, name string, target float64, first, second *record, unit timeUnit) row {
	x, y, ratios := middleRound(first, second, unit)
	r := compare(name, target, x, y)
	if ratios == nil {
		return r
	}
	return r.noting("%d rounds took %.4gx to %.4gx the time, and the fastest turns %.4gx",
		len(ratios), slices.Min(ratios), slices.Max(ratios), slices.Min(first.times())/slices.Min(second.times()))
}

// other is the mode of PyTorch that peer is not.
func (o outcome) other(peer *record) *record {
	if peer == o.standard {
		return o.expandable
	}
	return o.standard
}

// addTimes holds ours to the target against one mode of PyTorch. The other mode's row shows how the two differ.
func (b *bench) addTimes(compare func(string, float64, figure, figure) row, name string, target float64, o outcome, peer *record, unit timeUnit) {
	b.add(timeRow(compare, name, target, o.ours, peer, unit))
	if o.ours.err != nil {
		return
	}
	second := timeRow(compare, name, 0, o.ours, o.other(peer), unit)
	if x, y, ratios := middleRound(o.expandable, o.standard, unit); ratios != nil {
		second = second.noting("PyTorch expandable took %.4gx the time of PyTorch (%.4gx to %.4gx)",
			x.Value/y.Value, slices.Min(ratios), slices.Max(ratios))
	}
	b.add(second)
}

// memoryMeasure gives a record's bytes by the count that it is passed.
type memoryMeasure func(r *record, count func(reply) int) int

func peakBytes(r *record, count func(reply) int) (most int) {
	for _, turn := range r.turns {
		most = max(most, count(turn))
	}
	return most
}

func bytesBeyondModel(r *record, count func(reply) int) int {
	return peakBytes(r, count) - count(r.built)
}

func ownCount(r reply) int     { return r.PeakReserved }
func driversCount(r reply) int { return r.Held }

func (r *record) memory(measure memoryMeasure, count func(reply) int) figure {
	if err := r.missing(); err != nil {
		return failed(r.name, err)
	}
	bytes := measure(r, count)
	if bytes <= 0 { // which would meet any target
		return failed(r.name, errors.New("no memory was counted; is another program using the GPU?"))
	}
	return mebibytes(r.name, bytes)
}

// leaner is the mode of PyTorch that reserved less.
func (o outcome) leaner(measure memoryMeasure) *record {
	standard, expandable := o.standard.memory(measure, ownCount), o.expandable.memory(measure, ownCount)
	if expandable.err != nil || standard.err == nil && standard.Value < expandable.Value {
		return o.standard
	}
	return o.expandable
}

// addMemory holds ours to the target by the allocators' own counts, and again by the driver's.
func (b *bench) addMemory(name string, target float64, o outcome, peer *record, measure memoryMeasure) {
	add := func(name string, count func(reply) int) {
		r := within(name, target, o.ours.memory(measure, count), peer.memory(measure, count))
		if other := o.other(peer).memory(measure, count); other.err == nil {
			r = r.noting("%s: %s", other.Who, &other)
		}
		b.add(r)
	}
	add(name, ownCount)
	add(name+", by the driver's count", driversCount)
}

// resultsRow counts the passes whose results differ from PyTorch's, of those in which PyTorch agrees with itself.
func resultsRow(name string, o outcome) row {
	name += ": passes with other results than PyTorch's"
	if o.ours.err != nil {
		return atMost(name, 0, failed(us, o.ours.err))
	}
	first, second := o.standard, o.expandable
	if first.err != nil {
		first = second
	} else if second.err != nil {
		second = first
	}
	compared, differing := 0, 0
	for i := 0; i < len(o.ours.turns) && first.err == nil; i++ {
		want, got := first.turns[i].Results, o.ours.turns[i].Results
		// With one mode alone, a difference might be PyTorch's own, but equal results still count.
		if want == second.turns[i].Results && (first != second || got == want) {
			compared++
			if got != want {
				differing++
			}
		}
	}
	r := atMost(name, 0, figure{Who: us, Value: float64(differing)})
	if compared == 0 {
		r.Ours, r.Verdict = nil, notMeasured
		return r.noting("PyTorch gave no repeatable results")
	}
	return r.noting("%d of %d could be compared", compared, len(o.ours.turns))
}
