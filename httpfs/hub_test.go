package httpfs_test

import (
	"fmt"
	"io"
	"net/http"
	"net/url"
	"sync/atomic"
	"testing"

	"github.com/gpumem/gpumem/httpfs"
	"github.com/gpumem/gpumem/internal/testutil/must"
)

// Hugging Face signs the Range of a request into its redirect, and limits how often it may be asked for one.
func TestASignatureIsNotTiedToOneRange(t *testing.T) {
	var signed, refused atomic.Int64
	store := serve(t, func(w http.ResponseWriter, r *http.Request) {
		if only := r.URL.Query().Get("range"); only != "" && only != r.Header.Get("Range") {
			refused.Add(1)
			answer(403)(w, r)
			return
		}
		sendModel(w, r)
	})
	hub := serve(t, func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/renamed" {
			http.Redirect(w, r, "/m", http.StatusTemporaryRedirect)
			return
		}
		signed.Add(1)
		http.Redirect(w, r, store+"/blob?range="+url.QueryEscape(r.Header.Get("Range")), http.StatusFound)
	})
	newLoader(t).succeeds(hub + "/renamed")
	// Stat and Open take one each, and the third serves every range.
	if signed.Load() != 3 || refused.Load() != 1 {
		t.Errorf("the hub signed %d times, and the store refused %d", signed.Load(), refused.Load())
	}
}

func TestAServerMayStopRedirecting(t *testing.T) {
	var expired atomic.Bool
	store := serve(t, func(w http.ResponseWriter, r *http.Request) {
		if wantsData(r) {
			expired.Store(true)
			answer(403)(w, r)
			return
		}
		sendModel(w, r)
	})
	newLoader(t).succeeds(serve(t, func(w http.ResponseWriter, r *http.Request) {
		if expired.Load() {
			sendModel(w, r)
		} else {
			http.Redirect(w, r, store, http.StatusFound)
		}
	})+"/m", httpfs.WithRetries(0, 0))
}

func TestRefusalsDoNotCountWhileOtherRangesArrive(t *testing.T) {
	const refusals = 10
	for status, passes := range map[int]bool{429: true, 503: true, 500: false} {
		var file io.ReaderAt
		left := refusals
		fsys, name := newFS(t, "http://store.test/m", httpfs.WithTransport(inMemory(func(w http.ResponseWriter, r *http.Request) {
			if r.Header.Get("Range") != "bytes=1-1" || left == 0 {
				sendModel(w, r)
				return
			}
			left--
			must.Get(file.ReadAt(make([]byte, 1), 2))
			answer(status)(w, r)
		})))
		file = must.Get(fsys.Open(name)).(io.ReaderAt)
		if _, err := file.ReadAt(make([]byte, 1), 1); (err == nil) != passes {
			t.Errorf("status %d gave %v, with %d refusals left", status, err, left)
		}
	}
}

// A page in place of the file must not pass for it by having a validator of the other kind.
func TestAReplyOfUnknownLengthMustNameTheVersion(t *testing.T) {
	_, err := newLoader(t).load(serve(t, func(w http.ResponseWriter, r *http.Request) {
		if !wantsData(r) {
			w.Header().Set("ETag", `W/"1"`)
			w.Header().Set("Content-Length", fmt.Sprint(len(modelFile)))
			_, _ = w.Write(modelFile)
			return
		}
		w.Header().Set("Last-Modified", modified.Format(http.TimeFormat))
		_, _ = w.Write(make([]byte, len(modelFile)))
	}) + "/m")
	wantError(t, err, "does not identify")
}

// Neither a length nor a validator shows that this is another file.
func TestARangeOfAFileOfUnknownLengthMustNameTheVersion(t *testing.T) {
	_, err := newLoader(t).load(serve(t, duringLoad(always, func(w http.ResponseWriter, r *http.Request) {
		first, last := rangeOf(r)
		w.Header().Set("Content-Range", fmt.Sprintf("bytes %d-%d/*", first, last))
		w.WriteHeader(http.StatusPartialContent)
		_, _ = w.Write(make([]byte, last+1-first))
	})) + "/m")
	wantError(t, err, "does not identify")
}
