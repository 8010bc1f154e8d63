package observe_test

import (
	"html"
	"net/http/httptest"
	"regexp"
	"strings"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/internal/testutil/testkit"
	"github.com/gpumem/gpumem/observe"
)

// runOut has "<img src=x>" hit its limit, and then "kv" the budget that they share. It returns the second error.
func runOut(t *testing.T) (testdev.Rig, error) {
	r, budget := testdev.NewRig(t), must.Get(gpumem.NewBudget(12*mib))
	first := r.NewAllocator(gpumem.AllocatorConfig{Name: "<img src=x>", Limit: 6 * mib, Budget: budget})
	kv := r.NewAllocator(gpumem.AllocatorConfig{Name: "kv", Budget: budget})
	r.Own(first.Alloc(r.S, 4*mib))
	r.Own(kv.Alloc(r.S, 6*mib-100))
	_, err := first.Alloc(r.S, 3*mib)
	r.Is(err, gpumem.ErrOutOfMemory)
	_, err = kv.Alloc(r.S, 5*mib)
	r.Is(err, gpumem.ErrOutOfMemory)
	return r, err
}

func pageText(dev *gpumem.Device) string {
	response := httptest.NewRecorder()
	observe.NewHandler(dev, observe.HandlerConfig{}).ServeHTTP(response, httptest.NewRequest("GET", "/", nil))
	return html.UnescapeString(regexp.MustCompile(`(<[^>]*>|\s)+`).ReplaceAllString(response.Body.String(), " "))
}

func TestPageAndMetricsAgreeWithTheError(t *testing.T) {
	r, err := runOut(t)
	_, explanation, _ := strings.Cut(err.Error(), "out of memory: ")
	wantText(t, pageText(r.Dev), explanation,
		"kv 5.0 MiB its budget of 12.0 MiB observe_test.runOut limits_test.go:",
		"<img src=x> 3.0 MiB its limit of 6.0 MiB observe_test.runOut",
		"kv 6.0 MiB 0 B 0 B 0 B 100 B 0 B 6.0 MiB none",
		"“<img src=x>” 4.0 MiB, “kv” 6.0 MiB 10.0 MiB 10.0 MiB 12.0 MiB")
	wantMetrics(t, observe.NewCollector(r.Dev), map[string]int{
		"breakdown_bytes kv gpu in_use": 6*mib - 100, "breakdown_bytes kv gpu rounding": 100, "breakdown_bytes kv gpu free": 0,
		"breakdown_bytes kv gpu pending": 0, "breakdown_bytes kv gpu graphs": 0, "breakdown_bytes kv gpu retired": 0,
		"reserved_bytes kv gpu": 6 * mib, "budget_limit_bytes kv gpu": 12 * mib, "budget_reserved_bytes kv gpu": 10 * mib,
		"budget_limit_bytes gpu gpu": -1, "bound_hits_total limit gpu": 1, "bound_hits_total budget gpu": 1, "bound_hits_total source gpu": 0,
	})
}

func TestPageKeepsTheLastFailuresOfClosedAllocators(t *testing.T) {
	r := testdev.NewRig(t)
	a := r.NewAllocator(gpumem.AllocatorConfig{Name: "gone", Kind: gpumem.Pinned, Limit: mib})
	for size := 2; size < 30; size++ {
		_, err := a.Alloc(r.S, size*mib)
		r.Is(err, gpumem.ErrOutOfMemory)
	}
	r.OK(a.Close())
	text := pageText(r.Dev)
	wantText(t, text, "Failures 28")
	if rows := regexp.MustCompile(`gone (\d+)\.0 MiB`).FindAllStringSubmatch(text, -1); len(rows) != 10 || rows[0][1] != "29" || rows[9][1] != "20" {
		t.Errorf("got %q", rows)
	}
}

func TestFailuresInChromium(t *testing.T) {
	r, _ := runOut(t)
	server := httptest.NewServer(observe.NewHandler(r.Dev, observe.HandlerConfig{}))
	defer server.Close()
	view := testkit.Browse(t, server.URL, false)
	if len(view.Console) > 0 || strings.Contains(view.DOM, "<img") || !strings.Contains(view.DOM, "its budget of 12.0 MiB") {
		t.Errorf("console %q, in\n%s", view.Console, view.DOM)
	}
}
