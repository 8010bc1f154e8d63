package observe

import (
	"slices"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/gpumem/gpumem/internal/core"
)

var stateNames = [...]string{"in_use", "pending", "graphs", "retired", "rounding", "free"}

// gauges is the sums over the allocators of one name and kind.
type gauges struct {
	inUse, reserved, limit float64
	states                 [len(stateNames)]float64
	budgets                []*core.Budget // each once; nil stands for none
	unlimited              bool
}

func (g *gauges) add(a core.AllocatorStats) {
	g.inUse += float64(a.InUse)
	g.reserved += float64(a.Reserved)
	g.limit += float64(a.Limit)
	g.unlimited = g.unlimited || a.Limit == 0
	b := a.Breakdown
	for i, size := range [len(stateNames)]int{b.InUse, b.Pending, b.Graphs, b.Retired, b.Rounding, b.Free} {
		g.states[i] += float64(size)
	}
	if !slices.Contains(g.budgets, a.Budget) {
		g.budgets = append(g.budgets, a.Budget)
	}
}

func (m *deviceMetrics) collectGauges(out chan<- prometheus.Metric, stats []core.Stats) {
	sums := map[[2]string]*gauges{}
	for _, s := range stats {
		for _, a := range s.Allocators {
			labels := [2]string{a.Kind.String(), validText(a.Name)}
			if sums[labels] == nil {
				sums[labels] = new(gauges)
			}
			sums[labels].add(a)
		}
	}
	for labels, g := range sums {
		send := func(desc *prometheus.Desc, value float64, more ...string) {
			out <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, value, append(labels[:], more...)...)
		}
		send(m.inUse, g.inUse)
		send(m.reserved, g.reserved)
		for i, state := range stateNames {
			send(m.breakdown, g.states[i], state)
		}
		if !g.unlimited {
			send(m.limit, g.limit)
		}
		if limit, reserved, ok := g.budget(); ok {
			send(m.budgetLimit, limit)
			send(m.budgetReserved, reserved)
		}
	}
}

// budget reports false unless each allocator has a budget with a limit.
func (g *gauges) budget() (limit, reserved float64, ok bool) {
	for _, b := range g.budgets {
		if b.Meter().Limit() == 0 {
			return 0, 0, false
		}
		limit, reserved = limit+float64(b.Meter().Limit()), reserved+float64(b.Meter().Used())
	}
	return limit, reserved, true
}
