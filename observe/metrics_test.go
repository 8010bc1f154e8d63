package observe_test

import (
	"bytes"
	"maps"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/testutil"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/observe"
)

// scrape keys each value by its metric's name and the values of its labels but the device, in lower case.
func scrape(t *testing.T, c prometheus.Collector) map[string]int {
	t.Helper()
	registry := prometheus.NewPedanticRegistry()
	must.Pass(t, registry.Register(c))
	values := map[string]int{}
	for _, family := range must.Get(registry.Gather()) {
		for _, m := range family.GetMetric() {
			key := strings.TrimPrefix(family.GetName(), "gpumem_")
			for _, label := range m.GetLabel() {
				if label.GetName() != "device" {
					key += " " + strings.ToLower(label.GetValue())
				}
			}
			values[key] += int(m.GetGauge().GetValue() + m.GetCounter().GetValue())
		}
	}
	return values
}

func wantMetrics(t *testing.T, c prometheus.Collector, want map[string]int) {
	t.Helper()
	got := scrape(t, c)
	for key, value := range want {
		if actual, ok := got[key]; ok != (value >= 0) || ok && actual != value {
			t.Errorf("%s is %d (present: %v), want %d, where -1 is absent", key, actual, ok, value)
		}
	}
}

func TestMetricsPassTheLinter(t *testing.T) {
	r := newWorkload(t)
	must.Get(r.Dev.NewAllocator(gpumem.AllocatorConfig{Name: "bad \xff\n\"name"}))
	if problems, err := testutil.CollectAndLint(observe.NewCollector(r.Dev)); err != nil || len(problems) > 0 {
		t.Error(problems, err)
	}
}

// Dashboards depend on these. A later release may add to them, and may change none.
func TestReleasedMetricsRemain(t *testing.T) {
	r := newWorkload(t)
	registry := prometheus.NewPedanticRegistry()
	must.Pass(t, registry.Register(observe.NewCollector(r.Dev)))
	series := map[string]bool{}
	for _, family := range must.Get(registry.Gather()) {
		for _, m := range family.GetMetric() {
			key := family.GetType().String() + " " + family.GetName()
			for _, label := range m.GetLabel() {
				key += " " + label.GetName() + "=" + label.GetValue()
			}
			series[strings.Replace(key, "device="+r.Dev.Info().Name, "device=D", 1)] = true
		}
	}
	for _, want := range []string{
		"GAUGE gpumem_in_use_bytes allocator=kv device=D kind=gpu",
		"GAUGE gpumem_reserved_bytes allocator=kv device=D kind=gpu",
		"GAUGE gpumem_limit_bytes allocator=kv device=D kind=gpu",
		"COUNTER gpumem_allocations_total device=D kind=gpu",
		"COUNTER gpumem_allocations_total device=D kind=host",
		"COUNTER gpumem_allocations_total device=D kind=pinned",
		"COUNTER gpumem_allocations_total device=D kind=managed",
		"COUNTER gpumem_frees_total device=D kind=gpu",
		"COUNTER gpumem_allocation_failures_total device=D kind=gpu",
		"COUNTER gpumem_allocation_waits_total device=D kind=gpu",
		"COUNTER gpumem_page_moves_total device=D kind=gpu",
		"COUNTER gpumem_copied_bytes_total device=D direction=host_to_host",
		"COUNTER gpumem_copied_bytes_total device=D direction=host_to_device",
		"COUNTER gpumem_copied_bytes_total device=D direction=device_to_host",
		"COUNTER gpumem_copied_bytes_total device=D direction=device_to_device",
		"COUNTER gpumem_copied_bytes_total device=D direction=from_peer",
	} {
		if !series[want] {
			t.Errorf("there is no %s", want)
		}
	}
}

func TestMetricsOfNamesakesAndClosedAllocators(t *testing.T) {
	r, other := newWorkload(t), newWorkload(t)
	c := observe.NewCollector(r.Dev, nil, other.Dev, r.Dev)
	r.work(t)
	b := other.loadWeights(mib)
	counts := map[string]int{"allocations_total gpu": 13, "allocation_failures_total gpu": 1, "allocation_waits_total gpu": 0}
	wantMetrics(t, c, counts)
	wantMetrics(t, c, map[string]int{
		"in_use_bytes kv gpu": 65*mib + 1000, "limit_bytes kv gpu": 512 * mib, "limit_bytes gpu gpu": -1,
		"reserved_bytes kv gpu": r.pool.Stats().Reserved + other.pool.Stats().Reserved,
	})
	must.Pass(t, b.Free())
	must.Pass(t, other.pool.Close())
	must.Get(r.Dev.NewAllocator(gpumem.AllocatorConfig{Name: "kv"}))
	wantMetrics(t, c, map[string]int{"in_use_bytes kv gpu": 64*mib + 1000, "limit_bytes kv gpu": -1, "frees_total gpu": 11})
	must.Pass(t, other.Dev.Close())
	wantMetrics(t, c, counts)
}

func TestEveryCopyIsCountedOnce(t *testing.T) {
	r, ctx := newWorkload(t), t.Context()
	peer := testdev.Open(t)
	peerStream := testdev.NewStream(t, peer)
	alloc := func(kind gpumem.Kind) gpumem.Buffer { return keep(t, must.Get(r.Dev.Allocator(kind).Alloc(r.S, kib))) }
	gpu, gpu2, host, pinned := alloc(gpumem.GPU), alloc(gpumem.GPU), alloc(gpumem.Host), alloc(gpumem.Pinned)
	tensor, far := must.Get(gpumem.AsTensor(gpu, dtype.Uint8, kib)), keep(t, must.Get(peerStream.Alloc(kib)))
	keep(t, r.loadWeights(kib))
	sleeping := r.pool.Stats().Reserved
	c := observe.NewCollector(r.Dev)
	type moved = map[string]int
	for name, step := range map[string]struct {
		do   func() error
		want moved
	}{
		"upload":   {func() error { return gpumem.Upload(ctx, r.S, tensor, make([]uint8, kib)) }, moved{"host_to_device": kib}},
		"download": {func() error { return gpumem.Download(ctx, r.S, make([]uint8, kib), tensor) }, moved{"device_to_host": kib}},
		"reader":   {func() error { return gpu.UploadFrom(ctx, r.S, bytes.NewReader(make([]byte, kib)), 0) }, moved{"host_to_device": kib}},
		"staged":   {func() error { return gpu.CopyFrom(r.S, host) }, moved{"host_to_device": kib}},
		"on CPU":   {func() error { return pinned.CopyFrom(r.S, host) }, moved{"host_to_host": kib}},
		"peer":     {func() error { return gpu.CopyFromPeer(r.S, far, peerStream) }, moved{"from_peer": kib}},
		"move":     {func() error { _, err := alloc(gpumem.GPU).Resize(r.S, mib); return err }, moved{"device_to_device": kib}},
		"batch": {
			func() error { return r.S.CopyBatch([]gpumem.Copy{{Dst: gpu2, Src: gpu}, {Dst: host, Src: gpu}}) },
			moved{"device_to_device": kib, "device_to_host": kib},
		},
		"rows": {
			func() error {
				return r.S.CopyRows([]gpumem.TensorPair{{Dst: testdev.AsBytes(pinned), Src: tensor}}, []int{0, 5, 2}, []int{1, 1, 1})
			},
			moved{"device_to_host": 3},
		},
		"sleep": {
			func() error { must.Pass(t, r.pool.Sleep(ctx)); return r.pool.Wake(ctx) },
			moved{"device_to_host": sleeping, "host_to_device": sleeping},
		},
	} {
		if name == "sleep" && r.Dev.Require(gpumem.FeatureVirtualMemory) != nil {
			continue
		}
		before, got := scrape(t, c), moved{}
		must.Pass(t, step.do())
		for key, value := range scrape(t, c) {
			if way, ok := strings.CutPrefix(key, "copied_bytes_total "); ok && value != before[key] {
				got[way] = value - before[key]
			}
		}
		if !maps.Equal(got, step.want) {
			t.Errorf("%s counted %v, want %v", name, got, step.want)
		}
	}
}

func TestScrapeWaitsForNoStream(t *testing.T) {
	r := newWorkload(t)
	b := r.serveRequest(mib)
	defer testdev.Stall(t, r.S)()
	must.Get(b.Ptr(r.S))
	must.Pass(t, b.Free())
	wantMetrics(t, observe.NewCollector(r.Dev), map[string]int{"in_use_bytes kv gpu": 0, "frees_total gpu": 1})
}
