package httpfs_test

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"net/url"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gpumem/gpumem/httpfs"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/safetensors"
)

// These targets use transports with no sockets, so no URL that the fuzzer makes up is ever reached.

var firstNumber = regexp.MustCompile(`\d+`)

// The body starts where HTTP says that it does: at the Content-Range for the status 206, and otherwise at the file's start.
func FuzzReply(f *testing.F) {
	for _, seed := range []struct {
		status        uint16
		stated, other string
		length        uint8
	}{
		{206, "bytes 40-59/100", `ETag: "1"`, 20}, {206, "bytes 32-63/*", `ETag: W/"1"`, 32}, {206, "bytes 50-59/100", "", 10},
		{200, "bytes 40-59/100", `ETag: "1"`, 100}, {416, "bytes */100", "", 0}, {503, "", "Retry-After: 7", 0},
		{429, "", `RateLimit: "a";r=0;t=9`, 0}, {302, "", "Location: //other.test/m?" + secret, 0}, {206, "bytes 40-59/100", "Content-Encoding: br", 20},
	} {
		f.Add(seed.status, seed.stated, seed.other, seed.length, true)
		f.Add(seed.status, seed.stated, seed.other, seed.length, false)
	}
	data := weights[:100]
	f.Fuzz(func(t *testing.T, status uint16, stated, other string, length uint8, saysLength bool) {
		body := data
		if status == http.StatusPartialContent {
			start, _ := strconv.Atoi(firstNumber.FindString(stated))
			body = data[min(start, len(data)):]
			body = body[:min(int(length), len(body))]
		}
		name, value, _ := strings.Cut(other, ": ")
		if name = http.CanonicalHeaderKey(name); status < 200 || status > 599 || name == "Content-Range" || name == "Content-Length" {
			t.Skip()
		}
		synctest.Test(t, func(t *testing.T) {
			requests, start := 0, time.Now()
			fsys, file := newFS(t, "http://store.test/m", httpfs.WithToken(secret), httpfs.WithTransport(inMemory(func(w http.ResponseWriter, r *http.Request) {
				if requests++; requests != 2 {
					w.Header().Set("ETag", `"1"`)
					send(w, r, data)
					return
				}
				if saysLength {
					w.Header().Set("Content-Length", strconv.Itoa(len(body)))
				}
				w.Header().Set("Content-Range", stated)
				w.Header().Set(name, value)
				w.WriteHeader(int(status))
				_, _ = w.Write(body)
			})))
			got := make([]byte, 20)
			n, err := must.Get(fsys.Open(file)).(io.ReaderAt).ReadAt(got, 40)
			if err != nil {
				wantError(t, err, "")
			}
			if !bytes.Equal(got[:n], data[40:40+n]) || (n < len(got)) != (err != nil) || requests > 3 || time.Since(start) > 5*time.Minute {
				t.Errorf("after %d requests and %v, got %x and %v, want %x", requests, time.Since(start), got[:n], err, data[40:60])
			}
		})
	})
}

var upToLastSlash = regexp.MustCompile(`(?i)^.*(/|%2F)`)

// Whatever the URL and the index say, each request is for the URL itself or for something below its folder.
func FuzzURLAndIndex(f *testing.F) {
	for _, address := range []string{"http://store.test/a/", "https://[::1]:8/a%2Fb/x.json", "http://store.test/a%2Fx.json", "http://store.test", "http://store.test/a/../b%20c/"} {
		for _, shard := range []string{"first", "sub/é 100%", "../m", "%2e%2e/m", "a?b#c", "//other.test/m", `a\..\..\m`} {
			f.Add(address, shard)
		}
	}
	f.Fuzz(func(t *testing.T, address, shard string) {
		if strings.Contains(address+shard, secret) || strings.ContainsAny(address, "?#") {
			t.Skip()
		}
		address += "?key=" + secret
		index := must.Get(json.Marshal(map[string]any{"weight_map": map[string]string{"w": shard}}))
		fsys, name, err := httpfs.New(t.Context(), address, httpfs.WithTransport(inMemory(func(w http.ResponseWriter, r *http.Request) {
			given := must.Get(url.Parse(address))
			folder := upToLastSlash.FindString("/" + strings.TrimPrefix(given.EscapedPath(), "/"))
			below, inside := strings.CutPrefix(r.URL.EscapedPath(), folder)
			for range 3 { // as a server might that decodes more than once
				if plain, err := url.PathUnescape(below); err == nil {
					below = strings.ReplaceAll(plain, `\`, "/")
				}
			}
			inside = inside && !strings.Contains("/"+below+"/", "/../") || r.URL.EscapedPath() == given.EscapedPath()
			if !inside || r.URL.Scheme != given.Scheme || r.URL.Host != given.Host || r.URL.RawQuery != given.RawQuery {
				t.Errorf("a request went to %s", r.URL)
			}
			switch {
			case strings.HasSuffix(r.URL.Path, ".json"):
				send(w, r, index)
			case strings.HasSuffix(r.URL.Path, ".safetensors"):
				http.NotFound(w, r)
			default:
				send(w, r, fileWith("w", []byte{1}))
			}
		})))
		if err != nil {
			wantError(t, err, fs.ErrInvalid.Error())
			return
		}
		model, err := safetensors.OpenFS(fsys, name)
		if err != nil {
			wantError(t, err, "gpumem: open")
		} else if info, _ := model.Lookup("w"); info.Size != 1 || strings.Contains(fmt.Sprint(fsys, info), secret) {
			t.Errorf("%v has %+v", fsys, info)
		}
		model.Close()
	})
}
