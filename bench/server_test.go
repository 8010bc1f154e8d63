package main

import (
	"errors"
	"io"
	"reflect"
	"slices"
	"strings"
	"testing"
)

func TestPeerOutOfMemoryIsShownAndFailsNothing(t *testing.T) {
	ours, theirs := figure{Who: us, Value: 1}, failed("peer", errPeerOutOfMemory)
	p := newReport(io.Discard, "")
	p.add(faster("no target", 0, ours, theirs))
	p.add(tightRow("tight", result{time: ours}, result{time: theirs}))
	if err := p.finish(); err != nil || len(p.Rows) != 2 || p.Rows[1].Verdict != met {
		t.Fatalf("got %v and %+v", err, p.Rows)
	}
	for _, r := range p.Rows {
		if !strings.Contains(r.Note, "peer ran out of memory") {
			t.Errorf("%s has the note %q", r.Name, r.Note)
		}
	}
	if r := tightRow("", result{time: failed(us, errors.New("no room"))}, result{time: theirs}); r.Verdict != missed {
		t.Errorf("when neither side finishes, the row is %+v", r)
	}
}

func TestDealFreesEachBlockOnItsOwnStream(t *testing.T) {
	got := deal(&workload{
		timed:    []op{{1, 0, 0}, {2, 1, 0}, {free, 0, 0}, {3, 0, 0}, {4, 2, 0}, {free, 1, 0}},
		teardown: []op{{free, 0, 0}, {free, 2, 0}},
		slots:    3, streams: 1,
	}, 2, 2)
	want := &workload{
		timed:    []op{{1, 0, 0}, {2, 1, 0}, {free, 0, 0}, {3, 0, 1}, {4, 2, 0}, {free, 1, 0}},
		teardown: []op{{free, 0, 1}, {free, 2, 0}},
		slots:    3, streams: 2,
	}
	if !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, want %+v", got, want)
	}
}

func TestPercentile(t *testing.T) {
	for count, want := range map[int]float64{1: 1, 999: 999, 1000: 999, 50_000: 49_950} {
		samples := make([]float64, count)
		for i := range samples {
			samples[i] = float64(count - i)
		}
		if got := percentile(samples, 99.9); got != want {
			t.Errorf("of 1 to %d: got %v, want %v", count, got, want)
		}
	}
}

func TestTrafficHasEnoughAllocationsOfMixedSizes(t *testing.T) {
	var sizes []int64
	for _, request := range drawTraffic(0, 5000, 384<<20).requests {
		for _, o := range request {
			if o.Size != free {
				sizes = append(sizes, o.Size)
			}
		}
	}
	if least, most := slices.Min(sizes), slices.Max(sizes); len(sizes) < 50_000 || least < replyBytes || least > 8<<10 || most < 256<<20 {
		t.Errorf("got %d allocations of %d to %d bytes", len(sizes), least, most)
	}
}
