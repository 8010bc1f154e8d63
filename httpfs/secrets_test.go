package httpfs_test

import (
	"encoding/json"
	"fmt"
	"log/slog"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/gpumem/gpumem/httpfs"
	"github.com/gpumem/gpumem/internal/testutil/must"
)

func TestRedirectsKeepSecretsFromOtherOrigins(t *testing.T) {
	const start = "http://me:" + secret + "@store.test/start?signature=" + secret
	for path, trusted := range map[string]bool{
		"/m": true, "http://STORE.test:80/m": true,
		"http://store.test:81/m": false, "https://store.test/m": false, "https://store.test:80/m": false, "http://cdn.store.test/m": false,
		"http://other.test/back": false, "http://other.test/on": false,
	} {
		var requests atomic.Int64
		newLoader(t).succeeds(start, httpfs.WithHeader("X-Key", secret), httpfs.WithTransport(inMemory(func(w http.ResponseWriter, r *http.Request) {
			switch r.URL.Path {
			case "/start":
				http.Redirect(w, r, path, http.StatusFound)
				return
			case "/back":
				http.Redirect(w, r, "http://store.test/m", http.StatusTemporaryRedirect)
			case "/on":
				http.Redirect(w, r, "/m", http.StatusTemporaryRedirect)
			default:
				sendModel(w, r)
			}
			_, password, _ := r.BasicAuth()
			if requests.Add(1); (password == secret) != trusted || strings.Contains(fmt.Sprint(r.URL, r.Header), secret) != trusted {
				t.Errorf("after a redirect to %s, %v got %v", path, r.URL, r.Header)
			}
		})))
		if requests.Load() < 4 {
			t.Errorf("only %d requests reached %s", requests.Load(), path)
		}
	}
}

func TestHTTPSIsNeverLeftForHTTP(t *testing.T) {
	_, err := newLoader(t).load("https://store.test/m", httpfs.WithTransport(inMemory(answer(301, "Location", "http://store.test/m"))))
	wantError(t, err, "from https to http")
}

func TestASignedURLIsReusedUntilItExpires(t *testing.T) {
	var signed, uses atomic.Int64
	store := serve(t, func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Authorization") != "" || r.URL.RawQuery == secret+"=2" && uses.Add(1) > 4 {
			answer(403)(w, r)
			return
		}
		sendModel(w, r)
	})
	hub := serve(t, func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Authorization") != "Bearer "+secret || r.Header.Get("If-Match") != "" {
			answer(401)(w, r)
			return
		}
		http.Redirect(w, r, fmt.Sprintf("%s/blob?%s=%d", store, secret, signed.Add(1)), http.StatusFound)
	})
	// The first signature serves only Stat. The second serves Open, the header and one range.
	newLoader(t).succeeds(hub+"/m", httpfs.WithToken(secret), httpfs.WithConnections(2), httpfs.WithRetries(0, 0))
	if n := signed.Load(); n < 3 || n > 4 {
		t.Errorf("the hub signed %d times", n)
	}
}

func TestNothingPrintsASecret(t *testing.T) {
	url := strings.Replace(serve(t, sendModel), "//", "//"+secret+":"+secret+"@", 1) + "/m?signature=" + secret + "#" + secret
	fsys, name := newFS(t, url, httpfs.WithToken(secret))
	file := must.Get(fsys.Open(name))
	defer file.Close()
	var text strings.Builder
	for _, value := range []any{fsys, *fsys, file, must.Get(file.Stat()), newLoader(t).succeeds(url)} {
		fmt.Fprintf(&text, "%v %+[1]v %#[1]v %[1]s %[1]q %s", value, must.Get(json.Marshal(value)))
		slog.New(slog.NewTextHandler(&text, nil)).Info("", "value", value)
	}
	if strings.Contains(text.String(), secret) || !strings.HasPrefix(fsys.String(), "http://127.0.0.1:") {
		t.Errorf("they print as %s", text.String())
	}
}

func TestBadSettingsAreRefused(t *testing.T) {
	const url = "http://127.0.0.1/m?" + secret
	for says, opt := range map[string]httpfs.Option{
		"line break": httpfs.WithToken(secret + "\nX: y"), "HTTP forbids": httpfs.WithHeader("Key: "+secret, ""),
		"Range cannot be set": httpfs.WithHeader("range", "bytes=0-"), "0 connections": httpfs.WithConnections(0),
		"negative": httpfs.WithRetries(-1, time.Second), "above 0": httpfs.WithStallTimeout(0),
	} {
		_, _, err := httpfs.New(t.Context(), url, opt)
		wantError(t, err, says)
	}
	for url, says := range map[string]string{
		"http://me:" + secret + "/x@host/": "malformed", "ftp://me:" + secret + "@host/": `"ftp"`, "http:///?" + secret: "no host",
		"https://https://me:" + secret + "@host/": "two schemes",
	} {
		_, _, err := httpfs.New(t.Context(), url)
		wantError(t, err, says)
	}
}
