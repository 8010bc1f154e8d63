package share

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/internal/testutil/testkit"
)

func TestWorkerIsKilledAndComesBack(t *testing.T) {
	r := newSharer(t)
	in, out := must.Get(r.pool.Alloc(r.S, mib)), must.Get(r.pool.Alloc(r.S, mib))
	defer in.Free()
	defer out.Free()
	r.OK(r.server.Publish(r.Ctx, "in", testdev.AsBytes(in)))
	r.OK(r.server.Publish(r.Ctx, "out", testdev.AsBytes(out), WithWrite()))
	for life := range 2 {
		worker := r.start("worker", r.path)
		channel, s := must.Get(r.server.Accept(r.Ctx)), r.NewStream()
		for batch := range 4 {
			value := byte(10*life + batch + 1)
			r.OK(in.Fill(s, value))
			r.OK(channel.Signal(s))
			r.OK(channel.Wait(s))
			if batch < 3 {
				r.wantFilled(s, out, value)
			}
		}
		r.StillWaits(s)
		worker.kill()
		_, err := testdev.ReadAll(r.Ctx, s, out)
		r.Fails(err, ErrPeerGone)
		r.awaitStats(Stats{Published: 2})
	}
}

func TestStrayWriteToAReadOnlyTensorFaultsInTheClientAlone(t *testing.T) {
	r := newSharer(t)
	r.offer("source", scribbleSize, 9)
	r.offer("open", scribbleSize, 1, WithWrite())
	r.offer("guarded", scribbleSize, 1)
	r.start("scribbler", r.path).expect("open: failed false").expect("guarded: failed true, device lost true").kill()
	client, s := r.attach()
	tensors := must.Get(client.TakeAll(r.Ctx))
	r.wantFilled(s, tensors["open"].Buffer(), 9)
	r.wantFilled(s, tensors["guarded"].Buffer(), 1)
}

// unprivileged is a user without root's rights, where there is one to be had, with a folder for the socket.
func (r *sharer) unprivileged() *syscall.Credential {
	if os.Geteuid() != 0 || os.Chown(filepath.Dir(r.path), nobody, nobody) != nil {
		return nil
	}
	return &syscall.Credential{Uid: nobody, Gid: nobody}
}

func TestManyTensorsBetweenUnprivilegedSiblings(t *testing.T) {
	r := newIdleSharer(t)
	var user *syscall.Credential
	if r.OnHost() { // Another user may have no right to the GPU.
		user = r.unprivileged()
	}
	r.startAs(user, "owner", r.path).expect("ready")
	r.startAs(user, "reader", r.path).expect("10000 9999")
}

func TestClientOutlivesOwner(t *testing.T) {
	r := newIdleSharer(t)
	owner := r.start("owner", r.path).expect("ready")
	client, s := r.attach()
	x := must.Get(client.Take(r.Ctx, "77"))
	if got := len(must.Get(client.List(r.Ctx))); got != manyTensors {
		t.Errorf("listed %d tensors", got)
	}
	waiting := testdev.NewStream(t, s.Device())
	r.OK(must.Get(client.OpenChannel(r.Ctx, "")).Wait(waiting))
	owner.kill()
	r.Fails(waiting.Sync(r.Ctx), ErrPeerGone)
	_, err := client.Take(r.Ctx, "78")
	r.Fails(err, ErrPeerGone)
	values := make([]uint32, 1024)
	if r.OK(gpumem.Download(r.Ctx, s, values, x)); x.DType() != dtype.Uint32 || values[1023] != 77 {
		t.Errorf("read %d after the owner's death", values[1023])
	}

	_, err = Attach(r.Ctx, r.Dev, r.path)
	r.Fails(err, ErrPeerGone, "nothing is listening")
	must.Get(Listen(r.Dev, r.path))
	r.attach()
}

func TestOnlyNamedUsersAttach(t *testing.T) {
	r := newIdleSharer(t)
	user := r.unprivileged()
	for _, c := range []struct {
		users []int
		mode  os.FileMode
		want  string
	}{
		{nil, 0o600, "have the owner allow user 65534"},
		{[]int{nobody - 1}, 0o666, "does not let user 65534 attach"},
		{[]int{nobody}, 0o666, "<nil>"},
	} {
		server := must.Get(Listen(r.Dev, r.path, WithUsers(c.users...)))
		if mode := must.Get(os.Stat(r.path)).Mode().Perm(); mode != c.mode {
			t.Errorf("with the users %v the mode is %v", c.users, mode)
		}
		if user != nil {
			r.startAs(user, "knocker", r.path).expect(c.want)
		}
		r.OK(server.Close())
	}
	_, err := Listen(r.Dev, r.path, WithUsers(-1))
	r.Fails(err, nil, "-1 is not a user ID")
}

// holdings is what a leak would raise.
type holdings struct{ descriptors, mappings, goroutines, reserved int }

func (r *sharer) holdings() holdings {
	maps := string(must.Get(os.ReadFile("/proc/self/maps")))
	return holdings{
		testkit.Descriptors(r), strings.Count(maps, "gpumem-"), runtime.NumGoroutine(), r.pool.Stats().Reserved,
	}
}

func (h holdings) within(limit holdings) bool {
	return h.descriptors <= limit.descriptors && h.mappings <= limit.mappings && h.goroutines <= limit.goroutines && h.reserved <= limit.reserved
}

func TestThousandAttachesLeaveNothing(t *testing.T) {
	r := newSharer(t)
	dev := testdev.Open(t)
	round := func(i int) {
		r.offer("x", mib, byte(i))
		client := must.Get(Attach(r.Ctx, dev, r.path))
		must.Get(client.Take(r.Ctx, "x"))
		if i%10 == 0 {
			must.Get(client.OpenChannel(r.Ctx, ""))
		}
		switch i % 100 {
		case 0:
			r.start("hoarder", r.path).expect("ready").kill()
		case 50:
			r.OK(client.leases.link.Close())
		}
		r.OK(r.server.Withdraw("x"))
		r.OK(client.Close())
	}
	settle := func() {
		r.awaitStats(Stats{})
		must.Get(r.pool.Trim(r.Ctx, 0))
	}
	round(0)
	settle()
	before := r.holdings()
	for i := range 1000 {
		round(i)
	}
	settle()
	defer func() { t.Logf("from %+v to %+v", before, r.holdings()) }()
	testkit.Eventually(r, "everything is back", func() bool { return r.holdings().within(before) && before.reserved == 0 })
}

func TestChildrenInheritNoDescriptor(t *testing.T) {
	r := newSharer(t)
	inherited := func() int { return strings.Count(string(must.Get(exec.Command("ls", "/proc/self/fd").Output())), "\n") }
	before := inherited()
	r.offer("x", 1, 1)
	r.pair()
	export := r.server.published["x"].export
	defer must.Get(export.Chunk.File(false)).Close()
	defer must.Get(export.Chunk.File(true)).Close()
	l := r.raw()
	r.OK(l.send(request{Op: opTake, All: true}))
	defer closeAll(must.Get(l.receiveReply()).files)
	if after := inherited(); after != before {
		t.Errorf("a child has %d descriptors, and had %d before anything was shared", after, before)
	}
}

func TestLegacyIPCBetweenProcesses(t *testing.T) {
	r := newIdleSharer(t)
	direct := must.Get(r.Dev.NewAllocator(gpumem.AllocatorConfig{Strategy: gpumem.Direct}))
	first, b := must.Get(direct.Alloc(r.S, 512)), must.Get(direct.Alloc(r.S, 512))
	defer first.Free()
	defer b.Free()
	view := must.Get(b.Slice(100, 3))
	r.OK(b.Fill(r.S, 1))
	r.OK(view.Fill(r.S, 8))
	h, release, err := ExportIPC(r.Ctx, view)
	if r.OnHost() {
		r.Fails(err, nil, "not a GPU")
		return
	}
	r.OK(err)
	defer release()
	r.start("opener", fmt.Sprintf("%x %d %d", h.Handle, h.Offset, h.Size)).expect("[8 8 8]")
}
