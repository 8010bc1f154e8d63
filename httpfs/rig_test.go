package httpfs_test

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/httpfs"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/internal/testutil/testkit"
	"github.com/gpumem/gpumem/safetensors"
)

// secret is in every token, password and signature of these tests.
const secret = "hush"

var (
	weights   = testkit.Noise(4<<20+5, 1)
	modelFile = fileWith("w", weights)
	modified  = time.Date(2020, 1, 2, 3, 4, 5, 0, time.UTC)
)

func fileWith(name string, data []byte) []byte {
	header := fmt.Sprintf(`{%q:{"dtype":"U8","shape":[%d],"data_offsets":[0,%[2]d]}}`, name, len(data))
	return append(append(binary.LittleEndian.AppendUint64(nil, uint64(len(header))), header...), data...)
}

func newServer(t *testing.T, handler http.HandlerFunc) *httptest.Server {
	server := httptest.NewUnstartedServer(handler)
	server.Config.ErrorLog = log.New(io.Discard, "", 0)
	t.Cleanup(server.Close)
	return server
}

func serve(t *testing.T, handler http.HandlerFunc) (url string) {
	server := newServer(t, handler)
	server.Start()
	return server.URL
}

func send(w http.ResponseWriter, r *http.Request, data []byte) {
	http.ServeContent(w, r, "", modified, bytes.NewReader(data))
}

func sendModel(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("ETag", `"1"`)
	send(w, r, modelFile)
}

func rangeOf(r *http.Request) (first, last int) {
	_, _ = fmt.Sscanf(r.Header.Get("Range"), "bytes=%d-%d", &first, &last)
	return first, last
}

// wantsData tells the requests of a load from those for a header.
func wantsData(r *http.Request) bool {
	_, last := rangeOf(r)
	return last > 1000
}

func newFS(t *testing.T, url string, opts ...httpfs.Option) (*httpfs.FS, string) {
	t.Helper()
	fsys, name, err := httpfs.New(t.Context(), url, append([]httpfs.Option{httpfs.WithRetries(2, time.Millisecond)}, opts...)...)
	must.Pass(t, err)
	t.Cleanup(func() { fsys.Close() })
	return fsys, name
}

type loader struct {
	t *testing.T
	s *gpumem.Stream
}

func newLoader(t *testing.T) loader { return loader{t, testdev.NewStream(t, testdev.Open(t))} }

// load fails the test if the model's tensor "w" loads with other bytes than weights, or if memory is left behind.
func (l loader) load(url string, opts ...httpfs.Option) (reads []safetensors.FileRead, err error) {
	l.t.Helper()
	fsys, name := newFS(l.t, url, opts...)
	model, err := safetensors.OpenFS(fsys, name)
	if err != nil {
		return nil, err
	}
	defer model.Close()
	a := l.s.Device().Allocator(gpumem.GPU)
	tensors, err := model.Load(l.t.Context(), l.s, a, safetensors.WithReads(func(r []safetensors.FileRead) { reads = r }))
	if err == nil {
		got := make([]byte, len(weights))
		must.Pass(l.t, gpumem.Download(l.t.Context(), l.s, got, tensors["w"]))
		must.Pass(l.t, testkit.Compare(got, weights))
		must.Pass(l.t, tensors.Free())
	}
	if inUse := a.Stats().InUse; inUse != 0 {
		l.t.Errorf("%d bytes are left after %v", inUse, err)
	}
	return reads, err
}

func (l loader) succeeds(url string, opts ...httpfs.Option) []safetensors.FileRead {
	l.t.Helper()
	reads, err := l.load(url, opts...)
	must.Pass(l.t, err)
	return reads
}

// wantError also wants one line of plain text with no secret.
func wantError(t *testing.T, err error, part string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), part) || strings.Contains(fmt.Sprintf("%v %+v", err, err), secret) || strings.ContainsAny(err.Error(), "\x1b\n\r\u009b") {
		t.Errorf("got the error %q, want a harmless one with %q", fmt.Sprint(err), part)
	}
}
