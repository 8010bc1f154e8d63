package main

import (
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"github.com/gpumem/gpumem/internal/testutil/must"
)

// serveCases wants the token "hush".
func serveCases(t *testing.T) (url string) {
	files := http.FileServer(http.Dir(must.Get(filepath.Abs(modelCases))))
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Authorization") != "Bearer hush" {
			w.WriteHeader(http.StatusUnauthorized)
			return
		}
		files.ServeHTTP(w, r)
	}))
	t.Cleanup(server.Close)
	return server.URL
}

func writeHeaders(t *testing.T, text string) (flag string) {
	path := filepath.Join(t.TempDir(), "headers")
	must.Pass(t, os.WriteFile(path, []byte(text), 0o600))
	return "--header-file=" + path
}

func TestLoadFromAURL(t *testing.T) {
	url, want := serveCases(t), callJSON[loadReport](t, "load", "--checksum", filepath.Join(modelCases, "sharded"))
	check := func(args ...string) {
		t.Helper()
		got := callJSON[loadReport](t, append([]string{"load", "--checksum"}, args...)...)
		if !reflect.DeepEqual(got.Tensors, want.Tensors) || len(got.Reads) != 2 || got.Reads[0].Method != "ranges" || got.Reads[0].Bytes+got.Reads[1].Bytes != 288 {
			t.Errorf("%q gave %+v, want %+v", args, got, want)
		}
	}
	t.Setenv("GPUMEM_TOKEN", "hush\n")
	check(url + "/sharded/")
	t.Setenv("GPUMEM_TOKEN", "the file wins")
	check(writeHeaders(t, "\ufeff# ours\r\n\r\nauthorization : Bearer hush \r\n"), url+"/sharded/model.safetensors.index.json")
}

func TestBadURLsAndHeadersShowNoSecret(t *testing.T) {
	url := serveCases(t)
	token := writeHeaders(t, "Authorization: Bearer hush")
	for want, args := range map[string][]string{
		"401 Unauthorized":         {"load", strings.Replace(url, "//", "//me:hush@", 1) + "/sharded/?signature=hush"},
		"404 Not Found":            {"serve", "--socket=s", token, url + "/absent.safetensors?signature=hush"},
		"end its URL with a slash": {"load", token, url + "/absent"},
		"only for local files":     {"load", token, "--direct-io=on", url + "/sharded/"},
		"line 2 of the headers":    {"load", writeHeaders(t, "A: b\nhush"), url + "/"},
		"HTTP forbids":             {"load", writeHeaders(t, "Bearer hush: x"), url + "/"},
		"no server takes":          {"load", writeHeaders(t, strings.Repeat("hush", 1<<15)), url + "/"},
		`scheme is "s3"`:           {"load", "s3://me:hush@bucket/model"},
		"has lost a slash":         {"load", strings.Replace(url, "//", "/me:hush@", 1) + "/?signature=hush"},
		"a quote before it":        {"load", ` "` + url + `/?signature=hush"`},
		"unexpected argument":      {"load", "x", url + "/?signature=hush"},
	} {
		if status, stdout, stderr := call(t, args...); status == 0 || !strings.Contains(stderr, want) || strings.Contains(stdout+stderr, "hush") {
			t.Errorf("%q: status %d and %q, want %q", args, status, stderr, want)
		}
	}
}

func TestLoadSaysHowItRead(t *testing.T) {
	path := filepath.Join(modelCases, "every-dtype.safetensors")
	if _, stdout, _ := call(t, "load", "--direct-io=off", path); !strings.Contains(stdout, "; reads: buffered (") {
		t.Errorf("it printed %q", stdout)
	}
	if _, stdout, stderr := call(t, "load", "--direct-io=on", path); !strings.Contains(stdout, "; reads: direct (") && !strings.Contains(stderr, "direct I/O is required: unsupported") {
		t.Errorf("it printed %q and %q", stdout, stderr)
	}
}
