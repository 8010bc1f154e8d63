package observe

import (
	"slices"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/driver"
)

// Counters have no allocator label, so that they lose nothing, and never fall, when an allocator closes.
var counters = []struct {
	name, help string
	read       func(core.Usage) int64
}{
	{"allocations_total", "Buffers allocated.", func(u core.Usage) int64 { return u.Allocs }},
	{"frees_total", "Buffers freed.", func(u core.Usage) int64 { return u.Frees }},
	{"allocation_failures_total", "Requests refused for lack of memory.", func(u core.Usage) int64 { return u.Failures }},
	{"allocation_waits_total", "Requests that waited for memory or for their turn.", func(u core.Usage) int64 { return u.Waits }},
	{"page_moves_total", "Idle pages mapped at another address.", func(u core.Usage) int64 { return u.PageMoves }},
}

var directionNames = [core.DirectionCount]string{
	core.HostToHost: "host_to_host", core.HostToDevice: "host_to_device", core.DeviceToHost: "device_to_host",
	core.DeviceToDevice: "device_to_device", core.FromPeer: "from_peer",
}

// collector has an entry for each device name.
type collector []*deviceMetrics

type deviceMetrics struct {
	devices                        []*core.Device
	inUse, reserved, limit, copied *prometheus.Desc
	breakdown, bounds              *prometheus.Desc
	budgetLimit, budgetReserved    *prometheus.Desc
	counters                       []*prometheus.Desc
}

// NewCollector returns the metrics of some devices, to be registered with Prometheus:
//
//	gpumem_in_use_bytes, gpumem_reserved_bytes, gpumem_limit_bytes     {device, kind, allocator}
//	gpumem_budget_limit_bytes, gpumem_budget_reserved_bytes            {device, kind, allocator}
//	gpumem_breakdown_bytes                                             {device, kind, allocator, state}
//	gpumem_bound_hits_total                                            {device, kind, bound}
//	gpumem_allocations_total, gpumem_frees_total, gpumem_allocation_failures_total,
//	gpumem_allocation_waits_total, gpumem_page_moves_total             {device, kind}
//	gpumem_copied_bytes_total                                          {device, direction}
//
// Allocators or devices of one name are summed, and a limit or budget is left out unless each allocator has one.
// Counters include closed allocators. Nil devices are ignored. A scrape waits for no stream, and holds each lock of the
// allocators only to read a few numbers.
func NewCollector(devices ...*gpumem.Device) prometheus.Collector {
	var c collector
	byName := map[string]*deviceMetrics{}
	for _, dev := range devices {
		name := dev.Info().Name
		if name == "" {
			continue
		}
		if byName[name] == nil {
			byName[name] = newDeviceMetrics(name)
			c = append(c, byName[name])
		}
		if m := byName[name]; !slices.Contains(m.devices, (*core.Device)(dev)) {
			m.devices = append(m.devices, (*core.Device)(dev))
		}
	}
	return &c
}

func newDeviceMetrics(device string) *deviceMetrics {
	// A constant label lets collectors of different devices share a registry.
	describe := func(name, help string, labels ...string) *prometheus.Desc {
		return prometheus.NewDesc("gpumem_"+name, help, labels, prometheus.Labels{"device": device})
	}
	m := &deviceMetrics{
		inUse:    describe("in_use_bytes", "Bytes in live buffers.", "kind", "allocator"),
		reserved: describe("reserved_bytes", "Bytes taken from the system.", "kind", "allocator"),
		limit:    describe("limit_bytes", "The most bytes that may be reserved.", "kind", "allocator"),
		copied:   describe("copied_bytes_total", "Bytes queued for copying.", "direction"),

		breakdown:      describe("breakdown_bytes", "Reserved bytes by what they are doing. Retired ones were never released by a lost client.", "kind", "allocator", "state"),
		budgetLimit:    describe("budget_limit_bytes", "The limit of the allocator's budget.", "kind", "allocator"),
		budgetReserved: describe("budget_reserved_bytes", "Bytes reserved by all that share the allocator's budget.", "kind", "allocator"),
		bounds:         describe("bound_hits_total", "Refused requests by what they ran into.", "kind", "bound"),
	}
	for _, c := range counters {
		m.counters = append(m.counters, describe(c.name, c.help, "kind"))
	}
	return m
}

func (c *collector) Describe(out chan<- *prometheus.Desc) {
	for _, m := range *c {
		for _, desc := range append([]*prometheus.Desc{m.inUse, m.reserved, m.limit, m.copied, m.breakdown, m.budgetLimit, m.budgetReserved, m.bounds}, m.counters...) {
			out <- desc
		}
	}
}

func (c *collector) Collect(out chan<- prometheus.Metric) {
	for _, m := range *c {
		var stats []core.Stats
		for _, dev := range m.devices {
			stats = append(stats, dev.Stats())
		}
		m.collectGauges(out, stats)
		m.collectCounters(out, stats)
	}
}

func (m *deviceMetrics) collectCounters(out chan<- prometheus.Metric, stats []core.Stats) {
	for kind := range driver.Kind(driver.KindCount) {
		for i, counter := range counters {
			var sum int64
			for _, s := range stats {
				sum += counter.read(s.Kinds[kind])
			}
			out <- prometheus.MustNewConstMetric(m.counters[i], prometheus.CounterValue, float64(sum), kind.String())
		}
		for bound := range core.BoundCount {
			var sum int64
			for _, s := range stats {
				sum += s.Kinds[kind].FailuresAt[bound]
			}
			out <- prometheus.MustNewConstMetric(m.bounds, prometheus.CounterValue, float64(sum), kind.String(), gpumem.Bound(bound).String())
		}
	}
	for way := range core.DirectionCount {
		var sum int64
		for _, dev := range m.devices {
			sum += dev.Copied(way)
		}
		out <- prometheus.MustNewConstMetric(m.copied, prometheus.CounterValue, float64(sum), directionNames[way])
	}
}
