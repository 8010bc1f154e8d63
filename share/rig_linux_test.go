package share

import (
	"bytes"
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/internal/testutil/testkit"
)

const (
	mib     = 1 << 20
	timeout = 20 * time.Second
	// grace is how long something that must not happen is given to show that it does.
	grace = 30 * time.Millisecond
)

// rig is an owner. Its clients in this process use a device of their own.
type rig struct {
	*testing.T
	ctx    context.Context
	dev    *gpumem.Device
	s      *gpumem.Stream
	pool   *gpumem.Allocator
	path   string
	server *Server
}

func newRig(t *testing.T, opts ...ListenOption) *rig {
	t.Helper()
	r := newIdleRig(t)
	r.server = must.Get(Listen(r.dev, r.path, opts...))
	return r
}

func newIdleRig(t *testing.T) *rig {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), timeout)
	t.Cleanup(cancel)
	r := &rig{T: t, ctx: ctx, path: socketPath(t), dev: testdev.Open(t)}
	r.s = testdev.NewStream(t, r.dev)
	r.pool = must.Get(r.dev.NewAllocator(gpumem.AllocatorConfig{Shareable: true}))
	return r
}

// socketPath is short, which a path with the test's name in it may not be.
func socketPath(tb testing.TB) string {
	folder := must.Get(os.MkdirTemp("", "share"))
	tb.Cleanup(func() { os.RemoveAll(folder) })
	return filepath.Join(folder, "s")
}

func asBytes(b gpumem.Buffer) gpumem.Tensor {
	return must.Get(gpumem.AsTensor(b, dtype.Uint8, b.Len()))
}

func (r *rig) ok(err error) {
	r.Helper()
	if err != nil {
		r.Fatal(err)
	}
}

func (r *rig) fails(err, kind error, mentions ...string) {
	r.Helper()
	if err == nil || kind != nil && !errors.Is(err, kind) {
		r.Fatalf("got the error %v, want one that is %v", err, kind)
	}
	for _, part := range mentions {
		if !strings.Contains(err.Error(), part) {
			r.Errorf("the error %q does not mention %q", err, part)
		}
	}
}

func (r *rig) awaitStats(want Stats) {
	r.Helper()
	testkit.Eventually(r, "the server's counts are as expected", func() bool { return r.server.Stats() == want })
}

// offer publishes size bytes of one value, which only the server then holds, and returns their address.
func (r *rig) offer(name string, size int, value byte, opts ...PublishOption) uintptr {
	r.Helper()
	b := must.Get(r.pool.Alloc(r.s, size))
	defer b.Free()
	r.ok(b.Fill(r.s, value))
	r.ok(r.server.Publish(r.ctx, name, asBytes(b), opts...))
	return must.Get(b.Ptr(r.s))
}

// nextAddress is where the pool would put size bytes now.
func (r *rig) nextAddress(size int) uintptr {
	r.ok(r.s.Sync(r.ctx))
	b := must.Get(r.pool.Alloc(r.s, size))
	defer b.Free()
	return must.Get(b.Ptr(r.s))
}

func (r *rig) attach() (*Client, *gpumem.Stream) {
	dev := testdev.Open(r.T)
	return must.Get(Attach(r.ctx, dev, r.path)), testdev.NewStream(r.T, dev)
}

// raw is a client that has said hello and has no device.
func (r *rig) raw() link {
	l, _, err := connect(r.ctx, r.path)
	r.ok(err)
	r.Cleanup(func() { l.Close() })
	return l
}

func ask(l link, message any) *frame {
	must.Do(l.send(message))
	f := must.Get(l.receiveReply())
	closeAll(f.files)
	return f
}

func read(ctx context.Context, s *gpumem.Stream, b gpumem.Buffer) ([]byte, error) {
	data := make([]byte, b.Len())
	_, err := b.ReaderAt(ctx, s).ReadAt(data, 0)
	return data, err
}

func (r *rig) wantFilled(s *gpumem.Stream, b gpumem.Buffer, value byte) {
	r.Helper()
	data, err := read(r.ctx, s, b)
	r.ok(err)
	if count := bytes.Count(data, []byte{value}); count != len(data) || count == 0 {
		r.Fatalf("%d of %d bytes are %d", count, len(data), value)
	}
}

func (r *rig) wantWaiting(s *gpumem.Stream) {
	r.Helper()
	ctx, cancel := context.WithTimeout(r.ctx, grace)
	defer cancel()
	r.fails(s.Sync(ctx), context.DeadlineExceeded)
}

func (r *rig) onHost() bool { return r.dev.Info().Backend == "host" }
