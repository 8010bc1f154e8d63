package share

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/sys/shm"
	"github.com/gpumem/gpumem/internal/testutil/must"
)

func framed(body string) []byte {
	return append(binary.LittleEndian.AppendUint32(nil, uint32(len(body))), body...)
}

func TestBadClientsAreDropped(t *testing.T) {
	r := newSharer(t, func(s *listenSettings) { s.timeout = 300 * time.Millisecond })
	r.offer(strings.Repeat("x", maxName), 16, 1)
	good, _ := r.attach()
	hello := string(framed(`{"op":"hello","version":1}`))
	for _, sent := range []string{
		"",
		"GET / HTTP/1.1\r\n\r\n",
		string(framed(`{"op":"list"}`)),
		string(framed(`{"op":"hello"}`)),
		hello + "\xff\xff\xff\xff",
		hello + "\x10",
		hello + string(framed(`{"op":"list"}`)[:8]),
		hello + string(framed("")),
		hello + string(framed("null")),
		hello + string(framed(`{"op":"take","names":7}`)),
		hello + string(framed(`{"op":"release","leases":[1]}`)),
		hello + strings.Repeat(string(framed(`{"op":"list"}`)), 1000), // and reads none of the replies
	} {
		l := must.Get(dial(r.Ctx, r.path))
		defer l.Close()
		must.Get(io.WriteString(l, sent))
	}
	// Connections are accepted in order, so all of those have been.
	last := r.raw()
	if f := ask(last, request{Op: opList}); len(f.Tensors) != 1 {
		t.Errorf("listed %+v beside bad clients", f.reply)
	}
	r.awaitStats(Stats{Published: 1, Clients: 2})
	time.Sleep(400 * time.Millisecond)
	r.awaitStats(Stats{Published: 1, Clients: 2})
	if len(must.Get(good.TakeAll(r.Ctx))) != 1 {
		t.Error("an idle client can no longer take")
	}
}

func TestNewerClientsAreUnderstood(t *testing.T) {
	r := newSharer(t)
	r.offer("x", 16, 1)
	l := must.Get(dial(r.Ctx, r.path))
	defer l.Close()
	if f := ask(l, map[string]any{"op": opHello, "version": 99, "wishes": []int{1}}); f.Version != version {
		t.Errorf("hello gave %+v", f.reply)
	}
	r.Fails(ask(l, request{Op: "teleport"}).Error, errors.ErrUnsupported, "teleport")
	r.Fails(ask(l, request{Op: opTake, Names: []string{"x", "y"}}).Error, ErrNotFound, `"y"`)
	r.awaitStats(Stats{Published: 1, Clients: 1})
	for range maxChannels {
		r.OK(l.send(request{Op: opChannel}))
		defer closeAll(must.Get(l.receiveReply()).files)
	}
	r.Fails(ask(l, request{Op: opChannel}).Error, nil, "64 channels")
}

// pose answers each request of one client with the next frame.
func (r *sharer) pose(frames ...frame) (wait func()) {
	var owner sync.WaitGroup
	listener := must.Get(net.ListenUnix("unix", &net.UnixAddr{Name: r.path}))
	owner.Go(func() {
		conn := must.Get(listener.AcceptUnix())
		listener.Close()
		defer conn.Close()
		l := link{conn, timeout}
		for _, f := range frames {
			must.Get(l.receiveRequest())
			must.Do(l.send(f.reply, f.files...))
		}
		_, _ = io.Copy(io.Discard, conn)
	})
	return owner.Wait
}

func TestBadOwnersAreRefused(t *testing.T) {
	r := newIdleSharer(t)
	r.pose(frame{reply: reply{Version: version, Device: deviceID{"cuda", "GPU-elsewhere"}}})
	_, err := Attach(r.Ctx, r.Dev, r.path)
	r.Fails(err, nil, "GPU-elsewhere", "FindDevice")
	r.pose(frame{reply: reply{Version: 2}})
	_, err = Attach(r.Ctx, r.Dev, r.path)
	r.Fails(err, errors.ErrUnsupported, "version 2")
	if !r.OnHost() {
		return // What follows is made of host memory.
	}

	sealed, unsealed := must.Get(shm.Create("test", 2*mib)), must.Get(os.Open(os.DevNull))
	defer closeAll([]*os.File{sealed, unsealed})
	take := func(chunkSize int, t tensorInfo, files ...*os.File) frame {
		t.Name, t.Chunk, t.Lease = "x", 1, 1
		return frame{reply: reply{Chunks: []chunkInfo{{ID: 1, Size: chunkSize}}, Tensors: []tensorInfo{t}}, files: files}
	}
	four := tensorInfo{DType: "uint8", Shape: []int{4}, Size: 4}
	for want, f := range map[string]frame{
		"0 descriptors": take(2*mib, four),
		"sealed":        take(2*mib, four, unsealed),
		"not 4194304":   take(4*mib, four, sealed),
		"whole number":  take(-1, four, sealed),
		"outside":       take(2*mib, tensorInfo{DType: "uint8", Shape: []int{4}, Size: 4, Offset: 2*mib - 1}, sealed),
		"needs 8 bytes": take(2*mib, tensorInfo{DType: "uint8", Shape: []int{8}, Size: 4}, sealed),
		"float3":        take(2*mib, tensorInfo{DType: "float3", Shape: []int{4}, Size: 4}, sealed),
		"lacks it":      {},
	} {
		wait := r.pose(frame{reply: reply{Version: version, Device: deviceID{"host", "host"}}}, f)
		client := must.Get(Attach(r.Ctx, r.Dev, r.path))
		_, err := client.Take(r.Ctx, "x")
		r.Fails(err, nil, want)
		r.OK(client.Close())
		wait()
	}
}

func TestCancelledTakeGivesItsLeaseBack(t *testing.T) {
	r := newSharer(t)
	r.offer("x", 16, 5)
	client, s := r.attach()
	brief, cancel := context.WithTimeout(r.Ctx, grace)
	defer cancel()
	r.server.mu.Lock()
	_, err := client.Take(brief, "x")
	r.server.mu.Unlock()
	r.Fails(err, context.DeadlineExceeded)
	r.wantFilled(s, must.Get(client.Take(r.Ctx, "x")).Buffer(), 5)
	r.awaitStats(Stats{Published: 1, Clients: 1, Leases: 1})
}

func TestClientsWaitUntilReady(t *testing.T) {
	ready := make(chan struct{})
	r := newSharer(t, WithReady(ready))
	brief, cancel := context.WithTimeout(r.Ctx, grace)
	defer cancel()
	_, err := Attach(brief, r.Dev, r.path)
	r.Fails(err, context.DeadlineExceeded, "has not answered")
	close(ready)
	r.attach()
}

func TestSocketPaths(t *testing.T) {
	r := newSharer(t)
	refused := func(path string, kind error, mentions ...string) {
		t.Helper()
		_, err := Listen(r.Dev, path)
		r.Fails(err, kind, mentions...)
	}
	refused(r.path, gpumem.ErrBusy, "listening")
	r.attach()
	refused(r.path+strings.Repeat("x", 100), nil, "may have 107", "shorter")
	refused(r.path+"-missing/s", fs.ErrNotExist, "folder")
	refused("", nil, "empty")

	// A file that has taken the socket's place is not the server's to remove, at either end of its life.
	r.OK(os.Remove(r.path))
	r.OK(os.WriteFile(r.path, []byte("precious"), 0o600))
	refused(r.path, fs.ErrExist, "not a socket")
	r.OK(r.server.Close())
	if got := string(must.Get(os.ReadFile(r.path))); got != "precious" {
		t.Errorf("the file holds %q", got)
	}

	t.Chdir(t.TempDir())
	must.Get(Listen(r.Dev, "@name"))
	must.Get(os.Stat("@name"))
	must.Get(Attach(r.Ctx, r.Dev, "@name"))
}

func TestOneOfRacingServersReplacesAStaleSocket(t *testing.T) {
	r := newIdleSharer(t)
	for range 20 {
		r.OK(must.Get(listenWithMode(r.path, 0o600)).Close())
		var racers sync.WaitGroup
		var winner atomic.Pointer[Server]
		for i := range 8 {
			racers.Go(func() {
				server, err := Listen(r.Dev, r.path, WithMetadata(map[string]string{"racer": fmt.Sprint(i)}))
				if err == nil && winner.Swap(server) != nil || err != nil && !errors.Is(err, gpumem.ErrBusy) {
					t.Errorf("a second server listens, or one failed with %v", err)
				}
			})
		}
		racers.Wait()
		client := must.Get(Attach(r.Ctx, r.Dev, r.path))
		if client.Metadata()["racer"] != winner.Load().settings.metadata["racer"] {
			t.Fatal("the socket is not the winner's")
		}
		r.OK(errors.Join(client.Close(), winner.Load().Close()))
	}
}

func TestASocketInADeepFolder(t *testing.T) {
	r := newIdleSharer(t)
	r.path = filepath.Join(filepath.Dir(r.path), strings.Repeat("x", 200), "s")
	_, err := FindDevice(r.Ctx, r.path)
	must.Fail(t, err, ErrPeerGone, "nothing is listening")
	r.OK(os.Mkdir(filepath.Dir(r.path), 0o700))
	r.server = must.Get(Listen(r.Dev, r.path))
	_, err = Listen(r.Dev, r.path)
	must.Fail(t, err, gpumem.ErrBusy, "listening")
	r.offer("x", mib, 7)
	client, s := r.attach()
	r.wantFilled(s, must.Get(client.Take(r.Ctx, "x")).Buffer(), 7)
	r.OK(errors.Join(client.Close(), r.server.Close()))
	r.OK(os.Remove(filepath.Dir(r.path))) // which must be empty
}
