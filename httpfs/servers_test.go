package httpfs_test

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"net/http/httptest"
	"sync"
	"sync/atomic"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/httpfs"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testkit"
	"github.com/gpumem/gpumem/safetensors"
)

// cutWriter calls stop once it has sent some bytes of the body.
type cutWriter struct {
	http.ResponseWriter
	left int
	stop func()
}

func (w *cutWriter) Write(p []byte) (int, error) {
	n, err := w.ResponseWriter.Write(p[:min(len(p), w.left)])
	if w.left -= n; n < len(p) {
		w.ResponseWriter.(http.Flusher).Flush()
		w.stop()
		panic(http.ErrAbortHandler)
	}
	return n, err
}

func cutAfter(bytes int) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) { sendModel(&cutWriter{w, bytes, func() {}}, r) }
}

func stallAfter(bytes int) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		sendModel(&cutWriter{w, bytes, func() { <-r.Context().Done() }}, r)
	}
}

func hangUp(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) }

func hang(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() }

func ignoreRanges(w http.ResponseWriter, r *http.Request) {
	r.Header.Del("Range")
	sendModel(w, r)
}

func answer(status int, header ...string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		for i := 0; i < len(header); i += 2 {
			w.Header().Set(header[i], header[i+1])
		}
		w.WriteHeader(status)
		fmt.Fprint(w, "\x1b[2J"+secret)
	}
}

// duringLoad misbehaves for so many of the requests for data.
func duringLoad(times int64, bad http.HandlerFunc) http.HandlerFunc {
	var count atomic.Int64
	return func(w http.ResponseWriter, r *http.Request) {
		if wantsData(r) && count.Add(1) <= times {
			bad(w, r)
		} else {
			sendModel(w, r)
		}
	}
}

const always = 1 << 40

func TestFaultsThatPassGiveTheRightBytes(t *testing.T) {
	for name, handler := range map[string]http.HandlerFunc{
		"500": duringLoad(2, answer(500)), "503": duringLoad(2, answer(503, "Retry-After", "0")), "429": duringLoad(2, answer(429)),
		"hang-up": duringLoad(2, hangUp), "every reply cut": cutAfter(300_001), "range ignored once": duringLoad(2, ignoreRanges),
		"silence": duringLoad(1, hang), "stall in the body": duringLoad(1, stallAfter(1000)),
		"shorter ranges": duringLoad(always, func(w http.ResponseWriter, r *http.Request) {
			first, _ := rangeOf(r)
			r.Header.Set("Range", fmt.Sprintf("bytes=%d-%d", first, first+500_000))
			sendModel(w, r)
		}),
		"ranges rounded out": func(w http.ResponseWriter, r *http.Request) {
			first, last := rangeOf(r)
			r.Header.Set("Range", fmt.Sprintf("bytes=%d-%d", first&^4095, last|4095))
			sendModel(w, r)
		},
		"parts with the status 200": func(w http.ResponseWriter, r *http.Request) {
			first, last := rangeOf(r)
			w.Header().Set("Content-Range", fmt.Sprintf("bytes %d-%d/%d", first, last, len(modelFile)))
			w.Header().Set("Content-Length", fmt.Sprint(last+1-first))
			_, _ = w.Write(modelFile[first : last+1])
		},
		"the whole file with a Content-Range": func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Content-Range", fmt.Sprintf("%s/%d", r.Header.Get("Range"), len(modelFile)))
			ignoreRanges(w, r)
		},
		"the same with no length": duringLoad(2, func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Content-Range", fmt.Sprintf("%s/%d", r.Header.Get("Range"), len(modelFile)))
			w.Header().Set("ETag", `"1"`)
			_, _ = w.Write(modelFile)
		}),
		"a redirect with a space": func(w http.ResponseWriter, r *http.Request) {
			if r.URL.Query().Get("name") == "a b" {
				sendModel(w, r)
			} else {
				answer(302, "Location", "/m?name=a b")(w, r)
			}
		},
		"an encoding left from the upload": func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Content-Encoding", "identity, aws-chunked")
			sendModel(w, r)
		},
		"weak tag": func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("ETag", `W/"1"`)
			send(w, r, modelFile)
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			newLoader(t).succeeds(serve(t, handler)+"/m", httpfs.WithStallTimeout(300*time.Millisecond), httpfs.WithRetries(20, time.Millisecond))
		})
	}
}

func TestAServerThatIgnoresRangesIsReadOnce(t *testing.T) {
	var requests atomic.Int64
	reads := newLoader(t).succeeds(serve(t, func(w http.ResponseWriter, r *http.Request) {
		if wantsData(r) && requests.Add(1) == 1 {
			w = &cutWriter{w, 3 << 20, func() {}}
		}
		ignoreRanges(w, r)
	}) + "/m")
	if requests.Load() != 2 || reads[0].Method != safetensors.Sequential {
		t.Errorf("%d requests, and %+v", requests.Load(), reads)
	}
}

func TestFaultsThatLastGiveClearErrors(t *testing.T) {
	l := newLoader(t)
	for _, c := range []struct {
		handler http.HandlerFunc
		says    string
		is      error
	}{
		{answer(401), "401 Unauthorized; check that the token", fs.ErrPermission},
		{answer(403), "403 Forbidden", fs.ErrPermission},
		{answer(404), "404 Not Found", fs.ErrNotExist},
		{answer(400), "400 Bad Request; a signed URL may need to go without a token", nil},
		{answer(429), "429 Too Many Requests", nil},
		{answer(429, "Retry-After", "3600"), "a wait of 1h0m0s", nil},
		{answer(503, "Retry-After", "99999999999999999999"), "asks for a wait", nil},
		{answer(429, "RateLimit", `"pages";r=9;t=7200, "resolvers";r=0;t=3600`), "a wait of 1h0m0s", nil},
		{answer(503, "RateLimit", `"resolvers";r=20;t=3600`), "after 3 tries", nil},
		{answer(307, "Location", "/m", "Retry-After", "3600"), "redirected, and asks for a wait of 1h0m0s", nil},
		{answer(502), "after 3 tries", nil},
		{hangUp, "ended early", nil},
		{cutAfter(0), "ended early", nil},
		{answer(206, "Content-Encoding", "gzip"), `encoded as "gzip"`, nil},
		{answer(206, "Content-Range", "\u009bBearer "+secret), "Content-Range", nil},
		{answer(206, "Content-Range", "bytes 0-99/100"), "does not fit", nil},
		{answer(206), "Content-Range", nil},
		{answer(206, "Content-Type", "multipart/byteranges; boundary=x"), "without a Content-Range", nil},
		{answer(302, "Location", "/again?"+secret), "more than 10 times", nil},
		{answer(302, "Location", "file:///"+secret), "no http or https URL", nil},
		{answer(302, "Location", "http://%zz/?"+secret), "no http or https URL", nil},
	} {
		for _, handler := range []http.HandlerFunc{c.handler, duringLoad(always, c.handler)} {
			_, err := l.load(serve(t, handler)+"/m?signature="+secret, httpfs.WithToken(secret))
			if wantError(t, err, c.says); c.is != nil && !errors.Is(err, c.is) || errors.Is(err, safetensors.ErrMalformed) {
				t.Errorf("%v is not %v, or blames the file", err, c.is)
			}
		}
	}
	for says, handler := range map[string]http.HandlerFunc{
		"stopped serving ranges": duringLoad(always, ignoreRanges),
		"sent bytes 0 to 9 when": duringLoad(always, func(w http.ResponseWriter, r *http.Request) {
			r.Header.Set("Range", "bytes=0-9")
			sendModel(w, r)
		}),
		"answered 416":         answer(416, "Content-Range", "bytes */5000"),
		"how long the file is": func(w http.ResponseWriter, _ *http.Request) { w.(http.Flusher).Flush() },
		"it has 0 bytes":       func(w http.ResponseWriter, r *http.Request) { send(w, r, nil) },
	} {
		_, err := l.load(serve(t, handler) + "/m")
		wantError(t, err, says)
	}
	for _, handler := range []http.HandlerFunc{hang, stallAfter(0)} {
		_, err := l.load(serve(t, handler)+"/m", httpfs.WithStallTimeout(20*time.Millisecond))
		wantError(t, err, "stalled")
	}
	gone := httptest.NewServer(nil)
	gone.Close()
	_, err := l.load(gone.URL+"/m", httpfs.WithRetries(5, time.Hour))
	wantError(t, err, "no answer from")
}

func TestAChangeDuringTheLoadIsFound(t *testing.T) {
	l, other := newLoader(t), fileWith("w", make([]byte, len(weights)))
	for name, c := range map[string]struct {
		conditional bool
		header      string
		values      [2]string
		data        []byte
	}{
		"If-Match":      {true, "ETag", [2]string{`"1"`, `"2"`}, other},
		"ETag":          {false, "ETag", [2]string{`"1"`, `"2"`}, other},
		"Last-Modified": {false, "Last-Modified", [2]string{modified.Format(http.TimeFormat), modified.Add(time.Hour).Format(http.TimeFormat)}, other},
		"weak tag":      {false, "Last-Modified", [2]string{modified.Format(http.TimeFormat), modified.Add(time.Hour).Format(http.TimeFormat)}, other},
		"size":          {false, "X", [2]string{}, append(other, 0)},
	} {
		var refused atomic.Bool
		_, err := l.load(serve(t, func(w http.ResponseWriter, r *http.Request) {
			value, data := c.values[0], modelFile
			if wantsData(r) {
				value, data = c.values[1], c.data
			}
			if asked := r.Header.Get("If-Match"); c.conditional && asked != "" && asked != value {
				refused.Store(true)
				w.WriteHeader(http.StatusPreconditionFailed)
				return
			}
			first, last := rangeOf(r)
			if w.Header().Set(c.header, value); name == "weak tag" {
				w.Header().Set("ETag", `W/"1"`)
			}
			w.Header().Set("Content-Range", fmt.Sprintf("bytes %d-%d/%d", first, last, len(data)))
			w.WriteHeader(http.StatusPartialContent)
			_, _ = w.Write(data[first : last+1])
		}) + "/m")
		if !errors.Is(err, httpfs.ErrChanged) || refused.Load() != c.conditional {
			t.Errorf("%s: got %v", name, err)
		}
	}
}

func TestCancellingEndsALoadThatWaits(t *testing.T) {
	l := newLoader(t)
	for _, handler := range []http.HandlerFunc{hang, answer(503, "Retry-After", "200")} {
		ctx, cancel := context.WithCancel(t.Context())
		fsys, name := newFS(t, serve(t, duringLoad(always, func(w http.ResponseWriter, r *http.Request) {
			time.AfterFunc(10*time.Millisecond, cancel)
			handler(w, r)
		}))+"/m")
		model := must.Get(safetensors.OpenFS(fsys, name))
		a := l.s.Device().Allocator(gpumem.GPU)
		if _, err := model.Load(ctx, l.s, a); !errors.Is(err, context.Canceled) || a.Stats().InUse != 0 {
			t.Errorf("got %v and %v", err, a.Stats())
		}
		model.Close()
	}
}

func TestCancellingEndsAnOpenThatWaits(t *testing.T) {
	for _, handler := range []http.HandlerFunc{hang, stallAfter(0), answer(503, "Retry-After", "200"), answer(307, "Location", "/", "Retry-After", "200")} {
		ctx, cancel := context.WithCancel(t.Context())
		fsys, name, err := httpfs.New(ctx, serve(t, func(w http.ResponseWriter, r *http.Request) {
			time.AfterFunc(10*time.Millisecond, cancel)
			handler(w, r)
		}), httpfs.WithStallTimeout(time.Hour))
		must.Pass(t, err)
		if _, err := safetensors.OpenFS(fsys, name); !errors.Is(err, context.Canceled) {
			t.Errorf("got %v", err)
		}
		fsys.Close()
	}
}

func TestAFailedLoadLeavesNoConnection(t *testing.T) {
	var connections, requests atomic.Int64
	server := newServer(t, duringLoad(always, func(w http.ResponseWriter, r *http.Request) {
		[]http.HandlerFunc{answer(404), hang, stallAfter(1000)}[requests.Add(1)%3](w, r)
	}))
	server.Config.ConnState = func(_ net.Conn, state http.ConnState) {
		connections.Add(map[http.ConnState]int64{http.StateNew: 1, http.StateClosed: -1}[state])
	}
	server.Start()
	l := newLoader(t)
	fsys, name := newFS(t, server.URL+"/m", httpfs.WithStallTimeout(time.Hour))
	model := must.Get(safetensors.OpenFS(fsys, name))
	_, err := model.Load(t.Context(), l.s, l.s.Device().Allocator(gpumem.GPU))
	wantError(t, err, "404")
	must.Pass(t, errors.Join(model.Close(), fsys.Close()))
	testkit.Eventually(t, "the connections have closed", func() bool { return connections.Load() == 0 })
}

func TestRangesTakeAConnectionEachWhereHTTP2IsOffered(t *testing.T) {
	const ranges = 3
	var mu sync.Mutex
	peers, all := map[string]bool{}, make(chan struct{})
	server := newServer(t, duringLoad(ranges, func(w http.ResponseWriter, r *http.Request) {
		mu.Lock()
		if peers[r.RemoteAddr] = true; len(peers) == ranges {
			close(all)
		}
		mu.Unlock()
		select {
		case <-all:
			sendModel(w, r)
		case <-r.Context().Done():
		}
	}))
	server.EnableHTTP2 = true
	server.TLS = &tls.Config{NextProtos: []string{"h2", "http/1.1"}}
	server.StartTLS()
	l := newLoader(t)
	reads := l.succeeds(server.URL+"/m", httpfs.WithTransport(server.Client().Transport), httpfs.WithRetries(0, 0))
	if reads[0].Method != safetensors.Ranges || reads[0].Bytes != int64(len(weights)) {
		t.Errorf("got %+v", reads)
	}
	_, err := l.load(server.URL+"/m", httpfs.WithRetries(5, time.Hour))
	wantError(t, err, "certificate")
}

// inMemory is a transport with no sockets, which a fake clock needs.
type inMemory http.HandlerFunc

func (h inMemory) RoundTrip(r *http.Request) (*http.Response, error) {
	w := httptest.NewRecorder()
	h(w, r)
	return w.Result(), nil
}

func TestWaitsGrowAndFollowRetryAfter(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		replies := []http.HandlerFunc{
			answer(500), answer(500), answer(500), answer(429, "Retry-After", "70"),
			answer(503, "Date", modified.Format(http.TimeFormat), "Retry-After", modified.Add(90*time.Second).Format(http.TimeFormat)),
			answer(307, "Location", "/a", "Retry-After", "20"), answer(307, "Location", "/b", "RateLimit", `"resolvers";r=0;t=60`), sendModel,
		}
		var times []time.Time
		fsys, name, err := httpfs.New(t.Context(), "http://127.0.0.1/m", httpfs.WithTransport(inMemory(func(w http.ResponseWriter, r *http.Request) {
			times = append(times, time.Now())
			replies[len(times)-1](w, r)
		})))
		must.Pass(t, err)
		must.Get(fs.Stat(fsys, name))
		for i, want := range [][2]float64{{0.25, 0.76}, {0.5, 1.51}, {1, 3.01}, {70, 70}, {90, 90}, {20, 20}, {0, 0}} {
			if wait := times[i+1].Sub(times[i]).Seconds(); wait < want[0] || wait > want[1] {
				t.Errorf("wait %d was %g s, want %v", i, wait, want)
			}
		}
	})
}

func TestFilesReadAndSeekAsPackageIOExpects(t *testing.T) {
	data := weights[:40]
	fsys, name := newFS(t, serve(t, func(w http.ResponseWriter, r *http.Request) { send(w, r, data) })+"/m")
	file := must.Get(fsys.Open(name))
	must.Pass(t, iotest.TestReader(file, data))
	must.Pass(t, file.Close())
	if _, err := file.(io.ReaderAt).ReadAt(make([]byte, 1), 0); !errors.Is(err, fs.ErrClosed) {
		t.Errorf("a closed file gave %v", err)
	}
}
