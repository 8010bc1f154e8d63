package share

import (
	"bytes"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/gpumem/gpumem"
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

// sharer adds a shareable pool and its server to the rig. Its clients in this process use a device of their own.
type sharer struct {
	testdev.Rig
	pool   *gpumem.Allocator
	path   string
	server *Server
}

func newSharer(t testing.TB, opts ...ListenOption) *sharer {
	t.Helper()
	r := newIdleSharer(t)
	r.server = must.Get(Listen(r.Dev, r.path, opts...))
	return r
}

func newIdleSharer(t testing.TB) *sharer {
	t.Helper()
	path, r := socketPath(t), testdev.NewRig(t).Within(timeout)
	return &sharer{Rig: r, path: path, pool: r.NewAllocator(gpumem.AllocatorConfig{Shareable: true})}
}

// socketPath is short, which a path with the test's name in it may not be.
func socketPath(tb testing.TB) string {
	folder := must.Get(os.MkdirTemp("", "share"))
	tb.Cleanup(func() { os.RemoveAll(folder) })
	return filepath.Join(folder, "s")
}

func (r *sharer) awaitStats(want Stats) {
	r.Helper()
	testkit.Eventually(r, "the server's counts are as expected", func() bool { return r.server.Stats() == want })
}

// offer publishes size bytes of one value, which only the server then holds, and returns their address.
func (r *sharer) offer(name string, size int, value byte, opts ...PublishOption) uintptr {
	r.Helper()
	b := must.Get(r.pool.Alloc(r.S, size))
	defer b.Free()
	r.OK(b.Fill(r.S, value))
	r.OK(r.server.Publish(r.Ctx, name, testdev.AsBytes(b), opts...))
	return must.Get(b.Ptr(r.S))
}

// nextAddress is where the pool would put size bytes now.
func (r *sharer) nextAddress(size int) uintptr {
	r.OK(r.S.Sync(r.Ctx))
	b := must.Get(r.pool.Alloc(r.S, size))
	defer b.Free()
	return must.Get(b.Ptr(r.S))
}

func (r *sharer) attach() (*Client, *gpumem.Stream) {
	dev := testdev.Open(r.TB)
	return must.Get(Attach(r.Ctx, dev, r.path)), testdev.NewStream(r.TB, dev)
}

// raw is a client that has said hello and has no device.
func (r *sharer) raw() link {
	l, _, err := connect(r.Ctx, r.path)
	r.OK(err)
	r.Cleanup(func() { l.Close() })
	return l
}

func ask(l link, message any) *frame {
	must.Do(l.send(message))
	f := must.Get(l.receiveReply())
	closeAll(f.files)
	return f
}

func (r *sharer) wantFilled(s *gpumem.Stream, b gpumem.Buffer, value byte) {
	r.Helper()
	data, err := testdev.ReadAll(r.Ctx, s, b)
	r.OK(err)
	if count := bytes.Count(data, []byte{value}); count != len(data) || count == 0 {
		r.Fatalf("%d of %d bytes are %d", count, len(data), value)
	}
}
