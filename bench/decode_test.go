package main

import (
	"errors"
	"math"
	"strings"
	"testing"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/multicast"
)

func smallDecode(t *testing.T) decode {
	t.Helper()
	testdev.NeedLinux(t, "multicast memory")
	return decode{bench: &bench{options: options{Runs: 1}, dev: testdev.Open(t)}, scale: 1, hidden: 64}
}

func TestReplaysCountOneWrongElement(t *testing.T) {
	// The graph of one sum and that of one norm each spoil their last element, on one rank.
	spoil := func(c replayCase, m *member) error {
		result := c.x
		if c.norm {
			result = c.out
		}
		if err := c.queue(m); err != nil || m.g.Rank() != 1 || result.Dim(0) != 3 {
			return err
		}
		return must.Get(result.Buffer().Slice(result.Buffer().Len()-2, 2)).Fill(m.s, 0xff)
	}
	got, err := smallDecode(t).runReplays(t.Context(), replayPlan{2, 28, time.Minute, spoil})
	must.Pass(t, err)
	if rounds := got.replays / got.graphs; rounds == 0 || got.wrong < 2*rounds || got.wrong > 2*(rounds+1) {
		t.Errorf("got %+v, want two wrong results in each round of the graphs", got)
	}
}

func TestSumsThatDoNotRunAreNoticed(t *testing.T) {
	d := smallDecode(t)
	_, err := runTeam(t.Context(), d, team{2, sumTensors * d.hidden, multicast.Flags}, func(m *member) (timing, error) {
		return m.timeSums(d.hidden, 1, func(_ int, reset, queue func() error) (float64, error) {
			return 0, errors.Join(reset(), queue()) // once, where a run has it twice
		})
	})
	if err == nil || !strings.Contains(err.Error(), "of the sum is") {
		t.Errorf("got %v", err)
	}
}

func TestWrongNormIsNoticed(t *testing.T) {
	const ranks, tokens = 2, 2*normPeriod + 1
	d := smallDecode(t)
	got, err := runTeam(t.Context(), d, d.normTeam(ranks, tokens), func(m *member) (accuracy, error) {
		n := must.Get(m.newNormRig(tokens))
		return n.check(func(out, x gpumem.Tensor) error {
			if err := n.fused(out, x); err != nil || m.g.Rank() == 0 {
				return err
			}
			return gpumem.Fill(m.s, must.Get(out.At(normPeriod+1)), dtype.ToBF16(1))
		}, referenceNorm(ranks, normPeriod, d.hidden))
	})
	if err != nil || got.worst < 1 || got.otherRanks != 1 || got.err() == nil {
		t.Errorf("got %+v and %v", got, err)
	}
}

func TestWorstErrorIsInLastPlaces(t *testing.T) {
	one := dtype.ToBF16(1)
	if got := worstError([]dtype.BF16{one + 3}, []float64{1}); got != 3 {
		t.Errorf("the third value above 1 is off by %v", got)
	}
	if got := worstError([]dtype.BF16{0xffff, one}, []float64{1, 1}); !math.IsNaN(got) {
		t.Errorf("NaN is off by %v", got)
	}
}
