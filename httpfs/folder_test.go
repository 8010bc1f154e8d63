package httpfs_test

import (
	"encoding/json"
	"errors"
	"io/fs"
	"net/http"
	"net/url"
	"strings"
	"testing"

	"github.com/gpumem/gpumem/internal/testutil/must"
)

// serveFolder has files below /a%2Fb/, fails the test on any other request, and answers absent for a file that it lacks.
func serveFolder(t *testing.T, absent int, files map[string][]byte) string {
	return serve(t, func(w http.ResponseWriter, r *http.Request) {
		escaped, inside := strings.CutPrefix(r.URL.EscapedPath(), "/a%2Fb/")
		name := must.Get(url.PathUnescape(escaped))
		if again, _ := url.PathUnescape(name); !inside || strings.Contains(name+again, "..") || r.URL.RawQuery != "key="+secret {
			t.Errorf("a request went to %s", r.RequestURI)
		}
		if data, ok := files[name]; ok {
			send(w, r, data)
		} else {
			w.WriteHeader(absent)
		}
	}) + "/a%2Fb/?key=" + secret
}

func indexed(shard string) map[string][]byte {
	return map[string][]byte{
		"model.safetensors.index.json": must.Get(json.Marshal(map[string]any{"weight_map": map[string]string{"w": shard, "x": "second"}})),
		"second":                       fileWith("x", []byte{1}),
	}
}

func TestShardsOfAnyNameLoadFromAFolder(t *testing.T) {
	l := newLoader(t)
	for _, shard := range []string{"first", "sub/é 100%", "a?b=c#d;e"} {
		files := indexed(shard)
		files[shard] = modelFile
		// S3 answers 403 for an object that is not there.
		if reads := l.succeeds(serveFolder(t, http.StatusForbidden, files)); len(reads) != 2 || reads[0].File != shard && reads[1].File != shard {
			t.Errorf("got %+v", reads)
		}
	}
}

func TestEscapedSlashesMarkAFolderToo(t *testing.T) {
	l := newLoader(t)
	for _, slash := range []string{"%2F", "%2f"} {
		files, folder := indexed("sub/first"), "/o/org"+slash+"llama"+slash
		files["sub"+slash+"first"] = modelFile
		address := serve(t, func(w http.ResponseWriter, r *http.Request) {
			name, inside := strings.CutPrefix(r.URL.EscapedPath(), folder)
			if !inside {
				t.Errorf("a request went to %s", r.RequestURI)
			}
			if data, ok := files[name]; ok {
				send(w, r, data)
			} else {
				http.NotFound(w, r)
			}
		}) + folder
		l.succeeds(address + "model.safetensors.index.json")
		l.succeeds(address)
		_, err := l.load(address + "absent")
		wantError(t, err, address+"absent: ")
	}
}

func TestAnIndexCannotLeaveItsFolder(t *testing.T) {
	l := newLoader(t)
	elsewhere := serve(t, func(_ http.ResponseWriter, r *http.Request) { t.Errorf("a request left for %s", r.URL) })
	for _, shard := range []string{
		"../m", "a/../../m", "/m", `..\m`, "%2e%2e/m", "%2E%2E%2Fm", "a%5c..%5cm", "%252e%252e/m", "..;/m", "m\r\nX: y",
		elsewhere + "/m", strings.TrimPrefix(elsewhere, "http:") + "/m",
	} {
		_, err := l.load(serveFolder(t, http.StatusNotFound, indexed(shard)))
		if !errors.Is(err, fs.ErrInvalid) || !strings.Contains(shard, "http") { // Windows refuses the colon first.
			wantError(t, err, "outside the")
		}
	}
}

func TestAFolderSaysWhatItLacks(t *testing.T) {
	l := newLoader(t)
	for says, url := range map[string]string{
		"none of the usual names":          serveFolder(t, http.StatusNotFound, nil),
		"403 Forbidden":                    serveFolder(t, http.StatusForbidden, nil),
		"shard first is missing":           serveFolder(t, http.StatusNotFound, indexed("first")),
		"index.json: after 3 tries: 127.0": serveFolder(t, http.StatusBadGateway, map[string][]byte{"model.safetensors": modelFile}),
	} {
		_, err := l.load(url)
		wantError(t, err, says)
		wantError(t, err, "/a%2Fb/: ")
	}
}
