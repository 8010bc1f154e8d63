package observe_test

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus/testutil"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/observe"
	"github.com/gpumem/gpumem/share"
)

func pageOf(r testdev.Rig, server *share.Server) string {
	response := httptest.NewRecorder()
	observe.NewHandler(r.Dev, observe.HandlerConfig{Server: server}).ServeHTTP(response, httptest.NewRequestWithContext(r.Ctx, http.MethodGet, "/", nil))
	return response.Body.String()
}

func TestAnEmbeddedServerIsShown(t *testing.T) {
	r := testdev.NewRig(t)
	server := must.Get(share.Listen(r.Dev, filepath.Join(t.TempDir(), "s"), share.WithBudget(16*mib)))
	weights := must.Get(r.NewAllocator(gpumem.AllocatorConfig{Shareable: true}).Alloc(r.S, kib))
	must.Get(server.PublishModel(r.Ctx, "chat", share.Model{Tensors: map[string]gpumem.Tensor{"w": testdev.AsBytes(weights)}}))
	r.Free(weights)
	t.Cleanup(func() { r.OK(server.Close()) })
	join := func(config share.MemberConfig) {
		member := must.Get(server.Join(r.Ctx, config))
		t.Cleanup(func() { r.OK(member.Close()) })
	}
	for _, name := range []string{"twin", "twin", "<b>\x1b\n"} {
		join(share.MemberConfig{Name: name, Guarantee: 2 * mib})
	}

	collector := observe.NewServerCollector(server)
	wantMetrics(t, collector, map[string]int{
		"shared_budget_limit_bytes": 16 * mib, "shared_budget_held_bytes": 6 * mib,
		"member_held_bytes twin": 4 * mib, "member_guarantee_bytes twin": 4 * mib, "member_wanted_bytes twin": 0,
		"member_state twin running": 2, `member_state <b>\x1b\n running`: 1,
		"model_size_bytes chat": kib, "model_reserved_bytes chat": 0, "model_wanted_bytes chat": 0, "model_clients chat": 0,
		"model_generation chat": 1, "model_state chat loaded": 1,
	})
	if problems, err := testutil.CollectAndLint(collector); err != nil || len(problems) > 0 {
		t.Error(problems, err)
	}
	wantText(t, pageOf(r, server), "hold 6.0 MiB of 16.0 MiB", `>&lt;b&gt;\x1b\n<`, ">twin<", ">chat<", ">loaded<")

	for i := range 100 {
		join(share.MemberConfig{Name: fmt.Sprint("small ", i)})
	}
	wantText(t, pageOf(r, server), "the largest 100 of 103", ">twin<")
}

func TestNoServerShowsNothing(t *testing.T) {
	r := testdev.NewRig(t)
	closed := must.Get(share.Listen(r.Dev, filepath.Join(t.TempDir(), "s")))
	r.OK(closed.Close())
	for _, server := range []*share.Server{nil, new(share.Server), closed} {
		page := pageOf(r, server)
		if got := scrape(t, observe.NewServerCollector(server)); len(got) > 0 || strings.Contains(page, `id="members"`) || strings.Contains(page, `id="models"`) {
			t.Errorf("got the metrics %v and the page\n%s", got, page)
		}
	}
}
