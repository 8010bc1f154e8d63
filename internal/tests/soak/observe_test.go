package soak

import (
	"bytes"
	"io"
	"net/http"
	"net/http/httptest"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/observe"
	"github.com/gpumem/gpumem/trace"
)

var observeOps = []operation{
	{name: "observe/profile", weight: 1, run: observed(profile)},
	{name: "observe/history", weight: 1, run: observed(history)},
	{name: "observe/log", weight: 1, run: observed(logAllocations)},
	{name: "observe/metrics", weight: 1, run: scrape},
}

// observed has an observer on for as long as one allocation takes, and so beside those of other workers. Only one is
// on at a time, or the fast paths, which they turn off, would hardly run.
func observed(start func(*worker) (stop func())) func(*worker) bool {
	return func(w *worker) bool {
		if !w.observeTurn.TryLock() {
			return false
		}
		defer w.observeTurn.Unlock()
		stop := start(w)
		it := w.alloc(w.spacious, w.upTo(small), gpumem.WithZeros())
		stop()
		return it != nil
	}
}

func profile(w *worker) (stop func()) {
	p := must.Get(observe.StartProfile(w.dev, observe.ProfileConfig{SampleRate: w.upTo(mib)}))
	return func() {
		must.Get(p.WriteTo(io.Discard))
		w.ok(p.Close())
		for _, site := range p.Sites() {
			w.expect(site.InUseBytes >= 0 && site.InUseBytes <= site.AllocBytes, "%v has %d of %d bytes in use", site, site.InUseBytes, site.AllocBytes)
		}
	}
}

func history(w *worker) (stop func()) {
	h := must.Get(observe.StartHistory(w.dev, observe.HistoryConfig{Events: w.upTo(1000), NoStacks: w.chance(2)}))
	return func() {
		page := httptest.NewRecorder()
		request := httptest.NewRequestWithContext(w.ctx, http.MethodGet, pick(w, []string{"/", "/?download=snapshot", "/?download=log"}), nil)
		observe.NewHandler(w.dev, observe.HandlerConfig{History: h}).ServeHTTP(page, request)
		w.expect(page.Code == http.StatusOK, "%v gave %d: %.200s", request.URL, page.Code, page.Body)
		w.ok(h.Close())
		var text bytes.Buffer
		w.ok(h.WriteLog(&text))
		w.checkLog(&text)
	}
}

func logAllocations(w *worker) (stop func()) {
	var text bytes.Buffer
	log := must.Get(observe.StartLog(w.dev, &text, observe.LogConfig{}))
	return func() {
		w.ok(log.Close())
		w.checkLog(&text)
	}
}

// checkLog wants each address to be allocated and freed in turn.
func (w *worker) checkLog(text io.Reader) {
	live := map[uint64]bool{}
	for _, e := range must.Get(trace.Read(text)).Events {
		if e.Action != trace.AllocateFailure {
			w.expect(live[e.Pointer] == (e.Action == trace.Free), "the log has %+v out of turn", e)
			live[e.Pointer] = e.Action == trace.Allocate
		}
	}
}

func scrape(w *worker) bool {
	registry := prometheus.NewPedanticRegistry()
	w.ok(registry.Register(observe.NewCollector(w.dev)))
	families := must.Get(registry.Gather())
	for _, family := range families {
		for _, metric := range family.GetMetric() {
			w.expect(metric.GetGauge().GetValue() >= 0, "%s is %v", family.GetName(), metric)
		}
	}
	return len(families) > 0
}
