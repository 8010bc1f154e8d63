package httpfs_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/httpfs"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/safetensors"
)

// afterData answers with first until a request for data has come, and with then from there on.
func afterData(first, then http.HandlerFunc) http.HandlerFunc {
	var asked atomic.Bool
	return func(w http.ResponseWriter, r *http.Request) {
		if wantsData(r) {
			asked.Store(true)
		} else if asked.Load() {
			then(w, r)
			return
		}
		first(w, r)
	}
}

// Every reply with data starts before the change, so it names the old version whatever bytes follow.
func TestAChangeAfterTheLastReplyBeganIsFound(t *testing.T) {
	l := newLoader(t)
	tagged := func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("ETag", `"2"`)
		send(w, r, modelFile)
	}
	dated := func(date time.Time) http.HandlerFunc {
		return func(w http.ResponseWriter, _ *http.Request) { // as Python's http.server answers
			w.Header().Set("Last-Modified", date.Format(http.TimeFormat))
			w.Header().Set("Content-Length", fmt.Sprint(len(modelFile)))
			_, _ = w.Write(modelFile)
		}
	}
	for name, handler := range map[string]http.HandlerFunc{
		"ETag":                    afterData(sendModel, tagged),
		"no ranges or conditions": afterData(dated(modified), dated(modified.Add(time.Second))),
		"emptied":                 afterData(sendModel, func(w http.ResponseWriter, r *http.Request) { send(w, r, nil) }),
	} {
		if _, err := l.load(serve(t, handler) + "/m"); !errors.Is(err, httpfs.ErrChanged) {
			t.Errorf("%s: got %v", name, err)
		}
	}

	fsys, name := newFS(t, serve(t, afterData(sendModel, tagged))+"/m")
	file := must.Get(fsys.Open(name))
	defer file.Close()
	model := must.Get(safetensors.NewModel(file.(io.ReaderAt), int64(len(modelFile))))
	if _, err := model.Load(t.Context(), l.s, l.s.Device().Allocator(gpumem.GPU)); !errors.Is(err, httpfs.ErrChanged) {
		t.Errorf("NewModel: got %v", err)
	}
}

func TestTheCheckAfterALoadIsRetriedAndReadsNoWholeFile(t *testing.T) {
	var checks atomic.Int64
	newLoader(t).succeeds(serve(t, afterData(ignoreRanges, func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("If-Match") != `"1"` || r.Header.Get("Range") != "bytes=0-0" {
			t.Errorf("the check has the headers %v", r.Header)
		}
		if checks.Add(1) == 1 {
			answer(500)(w, r)
			return
		}
		r.Header.Del("Range")
		stallAfter(0)(w, r)
	}))+"/m", httpfs.WithStallTimeout(5*time.Second))
	if checks.Load() != 2 {
		t.Errorf("there were %d checks", checks.Load())
	}
}

func TestCancellingEndsTheCheckAfterALoad(t *testing.T) {
	l := newLoader(t)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	fsys, name := newFS(t, serve(t, afterData(sendModel, func(w http.ResponseWriter, r *http.Request) {
		cancel()
		hang(w, r)
	}))+"/m", httpfs.WithStallTimeout(time.Hour))
	model := must.Get(safetensors.OpenFS(fsys, name))
	defer model.Close()
	a := l.s.Device().Allocator(gpumem.GPU)
	if _, err := model.Load(ctx, l.s, a); !errors.Is(err, context.Canceled) || a.Stats().InUse != 0 {
		t.Errorf("got %v and %v", err, a.Stats())
	}
}

func TestTheShardsThatWereReadAreCheckedTogether(t *testing.T) {
	l := newLoader(t)
	var opened atomic.Bool
	var checks atomic.Int64
	both := make(chan struct{})
	fsys, name := newFS(t, serve(t, func(w http.ResponseWriter, r *http.Request) {
		if strings.HasSuffix(r.URL.Path, ".json") {
			send(w, r, []byte(`{"weight_map":{"a":"a","b":"b","c":"c"}}`))
			return
		}
		if opened.Load() && r.Header.Get("Range") == "bytes=0-0" {
			if checks.Add(1) == 2 {
				close(both)
			}
			select {
			case <-both:
			case <-r.Context().Done():
			}
		}
		send(w, r, fileWith(r.URL.Path[1:], []byte{1}))
	})+"/index.json", httpfs.WithRetries(0, 0), httpfs.WithStallTimeout(5*time.Second))
	model := must.Get(safetensors.OpenFS(fsys, name))
	defer model.Close()
	opened.Store(true)
	must.Pass(t, must.Get(model.Load(t.Context(), l.s, l.s.Device().Allocator(gpumem.GPU), safetensors.WithNames("a", "c"))).Free())
	if checks.Load() != 2 {
		t.Errorf("there were %d checks", checks.Load())
	}
}

func TestConditionsDoNotFollowARedirect(t *testing.T) {
	fsys, name := newFS(t, serve(t, func(w http.ResponseWriter, r *http.Request) {
		switch {
		case r.URL.Path == "/mirror":
			send(w, r, modelFile) // With no ETag, it refuses any If-Match.
		case wantsData(r):
			http.Redirect(w, r, "/mirror", http.StatusFound)
		default:
			sendModel(w, r)
		}
	})+"/m")
	file := must.Get(fsys.Open(name))
	defer file.Close()
	_, err := file.(io.ReaderAt).ReadAt(make([]byte, 2000), 0)
	must.Pass(t, err)
}

func TestADateIsAConditionWhereNoStrongTagIs(t *testing.T) {
	l := newLoader(t)
	for _, tag := range []string{"", `W/"1"`} {
		_, err := l.load(serve(t, func(w http.ResponseWriter, r *http.Request) {
			switch {
			case !wantsData(r):
				w.Header().Set("ETag", tag)
				send(w, r, modelFile)
			case r.Header.Get("If-Unmodified-Since") == modified.Format(http.TimeFormat):
				w.WriteHeader(http.StatusPreconditionFailed)
			default: // The new version has the same size, and its replies have no date.
				http.ServeContent(w, r, "", time.Time{}, bytes.NewReader(make([]byte, len(modelFile))))
			}
		}) + "/m")
		if !errors.Is(err, httpfs.ErrChanged) {
			t.Errorf("with the tag %q, got %v", tag, err)
		}
	}
}
