package observe_test

import (
	"bytes"
	"html"
	"io"
	"net/http"
	"net/http/httptest"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/google/pprof/profile"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/internal/testutil/testkit"
	"github.com/gpumem/gpumem/observe"
	"github.com/gpumem/gpumem/trace"
)

// pageSources has allocated 3, 5 and 7 MiB from one line, and freed the last, in a pool with a hostile name.
func pageSources(t *testing.T) (*gpumem.Device, observe.HandlerConfig) {
	t.Helper()
	dev := testdev.Open(t)
	p, err := observe.StartProfile(dev, observe.ProfileConfig{SampleRate: 1})
	must.Pass(t, err)
	h, err := observe.StartHistory(dev, observe.HistoryConfig{})
	must.Pass(t, err)
	s, err := dev.NewStream()
	must.Pass(t, err)
	pool, err := dev.NewAllocator(gpumem.AllocatorConfig{Name: "<img src=x onerror=alert(1)>"})
	must.Pass(t, err)
	for _, size := range []int{3 << 20, 5 << 20, 7 << 20} {
		b, err := pool.Alloc(s, size)
		must.Pass(t, err)
		if size == 7<<20 {
			must.Pass(t, b.Free())
		} else {
			t.Cleanup(func() { must.Pass(t, b.Free()) })
		}
	}
	return dev, observe.HandlerConfig{Profile: p, History: h}
}

func fetchPage(t *testing.T, address string) (*http.Response, []byte) {
	t.Helper()
	response, err := http.Get(address)
	if err != nil {
		t.Fatal(err)
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if err != nil || response.StatusCode != http.StatusOK {
		t.Fatalf("%s: %s, %v: %s", address, response.Status, err, body)
	}
	return response, body
}

func TestHandlerLinksWorkAtAnyPrefix(t *testing.T) {
	handler := observe.NewHandler(pageSources(t))
	mux := http.NewServeMux()
	mux.Handle("/debug/gpumem", handler)
	mux.Handle("/a/b/", http.StripPrefix("/a/b/", handler))
	server := httptest.NewServer(mux)
	defer server.Close()
	for _, prefix := range []string{"/debug/gpumem", "/a/b"} {
		response, page := fetchPage(t, server.URL+prefix)
		if policy := response.Header.Get("Content-Security-Policy"); !strings.HasPrefix(policy, "default-src 'none'") || strings.Contains(policy, "unsafe") {
			t.Errorf("the policy is %q", policy)
		}
		var files [][]byte
		var queries []string
		for _, link := range regexp.MustCompile(`href="([^"]*)"`).FindAllSubmatch(page, -1) {
			target, _ := url.Parse(html.UnescapeString(string(link[1])))
			_, file := fetchPage(t, response.Request.URL.ResolveReference(target).String())
			files, queries = append(files, file), append(queries, target.RawQuery)
		}
		// Scripts fetch these, so they never change.
		if !slices.Equal(queries, []string{"download=profile", "download=snapshot", "download=log"}) {
			t.Fatalf("the links are %q", queries)
		}
		if p, err := profile.ParseData(files[0]); err != nil || len(p.Sample) == 0 {
			t.Errorf("the profile is %v, %v", p, err)
		}
		for i, format := range []string{"pytorch", "rmm"} {
			if log, err := trace.Read(bytes.NewReader(files[i+1])); err != nil || log.Format != format || len(log.Events) != 4 {
				t.Errorf("the %s file is %+v, %v", format, log, err)
			}
		}
	}
}

func TestHandlerSaysWhatItHasAndLacks(t *testing.T) {
	dev, both := pageSources(t)
	const site = `observe_test.pageSources</code>[^\n]*\n[^\n]*"number">8.0 MiB<[^\n]*\n[^\n]*"number">3<[^\n]*>15.0 MiB<`
	for _, c := range []struct {
		dev            *gpumem.Device
		config         observe.HandlerConfig
		method, target string
		status         int
		want           string
	}{
		{dev, both, "GET", "/", 200, `Peak in use <b>15.0 MiB(?s:.*)&lt;img src=x(?s:.*)8.0 MiB in 2 blocks(?s:.*)` + site},
		{dev, observe.HandlerConfig{History: both.History}, "GET", "/", 200, `From the history(?s:.*)` + site},
		{dev, observe.HandlerConfig{}, "GET", "/", 200, `needs a history(?s:.*)in 2 blocks(?s:.*)no call stacks`},
		{dev, observe.HandlerConfig{}, "GET", "/?download=snapshot", 404, `HandlerConfig.History`},
		{dev, observe.HandlerConfig{History: &observe.History{}}, "GET", "/?download=log", 500, `never started`},
		{dev, both, "GET", "/?download=other", 404, `no download "other"`},
		{dev, both, "POST", "/", 405, `use GET`},
		{nil, both, "GET", "/", 500, `device is nil`},
	} {
		response := httptest.NewRecorder()
		observe.NewHandler(c.dev, c.config).ServeHTTP(response, httptest.NewRequest(c.method, c.target, nil))
		if response.Code != c.status || !regexp.MustCompile(c.want).Match(response.Body.Bytes()) {
			t.Errorf("%s %s: status %d, want %d and %s", c.method, c.target, response.Code, c.status, c.want)
		}
	}
}

func TestHandlerWhileTheDeviceWorksAndCloses(t *testing.T) {
	dev := testdev.Open(t)
	history, err := observe.StartHistory(dev, observe.HistoryConfig{Events: 100})
	if err != nil {
		t.Fatal(err)
	}
	done := make(chan error, 1)
	go func() {
		s, err := dev.NewStream()
		for i := 0; i < 5000 && err == nil; i++ {
			var b gpumem.Buffer
			if b, err = s.Alloc(1 + i); err == nil {
				err = b.Free()
			}
		}
		if err == nil {
			err = dev.Close()
		}
		done <- err
	}()
	for last := false; !last; {
		last = len(done) > 0
		response := httptest.NewRecorder()
		observe.NewHandler(dev, observe.HandlerConfig{History: history}).ServeHTTP(response, httptest.NewRequest("GET", "/", nil))
		if response.Code != http.StatusOK || last && !strings.Contains(response.Body.String(), "history has stopped") {
			t.Fatalf("status %d: %s", response.Code, response.Body)
		}
	}
	if err := <-done; err != nil {
		t.Error(err)
	}
}

func TestHandlerInChromium(t *testing.T) {
	dev, config := pageSources(t)
	server := httptest.NewServer(observe.NewHandler(dev, config))
	defer server.Close()
	view := testkit.Browse(t, server.URL+"/debug/gpumem/", false)
	if painted := view.Pixels(0x2563c9); painted < 10_000 || len(view.Console) > 0 || strings.Contains(view.DOM, "<img") {
		t.Errorf("%d pixels in use, console %q, in\n%s", painted, view.Console, view.DOM)
	}
	if isHost := dev.Info().Backend == "host"; strings.Contains(view.DOM, "not a GPU") != isHost {
		t.Errorf("the page misnames %s", dev)
	}
}
