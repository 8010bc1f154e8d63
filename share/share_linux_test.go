package share

import (
	"context"
	"fmt"
	"os"
	"reflect"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/internal/testutil/testkit"
)

func TestTensorsKeepTypeShapeAndValues(t *testing.T) {
	r := newRig(t, WithMetadata(map[string]string{"model": "tiny"}))
	whole := must.Get(r.pool.NewTensor(r.s, dtype.Int32, 2, 3))
	defer whole.Free()
	r.ok(gpumem.Upload(r.ctx, r.s, whole, []int32{1, 2, 3, 4, 5, 6}))
	empty := must.Get(r.pool.NewTensor(r.s, dtype.BFloat16, 0, 7))
	defer empty.Free()
	r.ok(r.server.Publish(r.ctx, "whole", whole, WithWrite()))
	r.ok(r.server.Publish(r.ctx, "row", must.Get(whole.At(1))))
	r.ok(r.server.Publish(r.ctx, "scalar \x1b名", must.Get(whole.At(1, 1))))
	r.ok(r.server.Publish(r.ctx, "", empty))

	client, s := r.attach()
	want := []Entry{
		{Name: "whole", DType: dtype.Int32, Shape: []int{2, 3}, Size: 24, Writable: true},
		{Name: "row", DType: dtype.Int32, Shape: []int{3}, Size: 12},
		{Name: "scalar \x1b名", DType: dtype.Int32, Shape: []int{}, Size: 4},
		{Name: "", DType: dtype.BFloat16, Shape: []int{0, 7}},
	}
	if got := must.Get(client.List(r.ctx)); !reflect.DeepEqual(got, want) || client.Metadata()["model"] != "tiny" {
		t.Fatalf("listed %+v with the metadata %v", got, client.Metadata())
	}
	taken := must.Get(client.TakeAll(r.ctx))
	for _, e := range want {
		if got := taken[e.Name]; got.DType() != e.DType || !slices.Equal(got.Shape(), e.Shape) || got.Buffer().ReadOnly() == e.Writable {
			t.Errorf("took %q as %v", e.Name, got)
		}
	}
	r.fails(gpumem.Fill(s, taken["row"], int32(0)), gpumem.ErrReadOnly)
	r.ok(gpumem.Fill(s, must.Get(taken["whole"].At(1, 2)), int32(-1)))
	r.ok(s.Sync(r.ctx))
	for stream, row := range map[*gpumem.Stream]gpumem.Tensor{s: taken["row"], r.s: must.Get(whole.At(1))} {
		got := make([]int32, 3)
		if r.ok(gpumem.Download(r.ctx, stream, got, row)); !slices.Equal(got, []int32{4, 5, -1}) {
			t.Errorf("the row is %v", got)
		}
	}
	r.ok(client.Close())
	r.awaitStats(Stats{Published: 4})
	r.fails(gpumem.Fill(s, taken["whole"], int32(0)), gpumem.ErrFreed)
}

func TestLeasesOutliveTheName(t *testing.T) {
	r := newRig(t)
	old := r.offer("x", mib, 1)
	client, s := r.attach()
	first, second := must.Get(client.Take(r.ctx, "x")), must.Get(client.Take(r.ctx, "x"))
	r.ok(r.server.Withdraw("x"))
	_, err := client.Take(r.ctx, "x")
	r.fails(err, ErrNotFound, `"x"`)
	r.fails(r.server.Withdraw("x"), ErrNotFound)

	r.ok(first.Free())
	r.awaitStats(Stats{Clients: 1, Leases: 1})
	r.offer("x", mib, 2)
	r.wantFilled(s, must.Get(client.Take(r.ctx, "x")).Buffer(), 2)
	r.wantFilled(s, second.Buffer(), 1)

	r.ok(second.Free())
	r.awaitStats(Stats{Published: 1, Clients: 1, Leases: 1})
	if r.nextAddress(mib) != old {
		t.Error("memory that every client has released was not reused")
	}
}

func TestReleaseWaitsForTheClientsWork(t *testing.T) {
	r := newRig(t)
	r.offer("x", 4096, 7)
	client, s := r.attach()
	x, kept := must.Get(client.Take(r.ctx, "x")), must.Get(s.Alloc(4096))
	defer kept.Free()
	r.ok(kept.CopyFrom(s, x.Buffer()))
	resume := testdev.Stall(t, s)
	r.ok(kept.CopyFrom(s, x.Buffer()))
	r.ok(client.Close())
	r.wantWaiting(s)
	r.awaitStats(Stats{Published: 1, Clients: 1, Leases: 1})
	resume()
	r.awaitStats(Stats{Published: 1})
	r.wantFilled(s, kept, 7)
}

func TestPublishWaitsForTheOwnersWork(t *testing.T) {
	r := newRig(t)
	b := must.Get(r.pool.Alloc(r.s, 4096))
	defer b.Free()
	r.ok(b.Fill(r.s, 1))
	other := testdev.NewStream(t, r.dev)
	resume := testdev.Stall(t, other)
	r.ok(b.Fill(other, 1))
	brief, cancel := context.WithTimeout(r.ctx, grace)
	defer cancel()
	r.fails(r.server.Publish(brief, "x", asBytes(b)), context.DeadlineExceeded)
	resume()
	r.ok(r.server.Publish(r.ctx, "x", asBytes(b)))
	r.fails(r.pool.Close(), gpumem.ErrBusy)
}

func TestAbandonedMemoryIsRetired(t *testing.T) {
	r := newRig(t)
	const size = 256 << 10
	abandoned := r.offer("x", size, 9)
	neighbour := must.Get(r.pool.Alloc(r.s, size))
	r.ok(neighbour.Fill(r.s, 3))
	client, s := r.attach()
	x := must.Get(client.Take(r.ctx, "x"))
	r.ok(r.server.Withdraw("x"))
	r.ok(client.leases.link.Close())
	r.awaitStats(Stats{})

	r.ok(r.s.Sync(r.ctx))
	var rest []gpumem.Buffer
	for r.pool.Stats().Reserved <= 2*mib {
		b := must.Get(r.pool.Alloc(r.s, size))
		if rest = append(rest, b); must.Get(b.Ptr(r.s)) == abandoned {
			t.Fatal("the abandoned memory was handed out again")
		}
		r.ok(b.Fill(r.s, 4))
	}
	for _, b := range rest {
		r.ok(b.Free())
	}
	r.wantFilled(r.s, neighbour, 3)

	// The chunk goes with its last other buffer, once the work on that has finished, and with no Trim.
	before := r.pool.Stats().Reserved
	resume := testdev.Stall(t, r.s)
	r.ok(neighbour.Fill(r.s, 5))
	r.ok(neighbour.Free())
	r.wantWaiting(r.s)
	if r.pool.Stats().Reserved != before {
		t.Error("the chunk went back under queued work")
	}
	resume()
	testkit.Eventually(r, "the chunk has gone back", func() bool { return r.pool.Stats().Reserved == before-2*mib })
	r.wantFilled(s, x.Buffer(), 9)
}

func TestNewChunksAreZero(t *testing.T) {
	r := newIdleRig(t)
	for range 2 {
		b := must.Get(r.pool.Alloc(r.s, 4*mib))
		r.wantFilled(r.s, b, 0)
		r.ok(b.Fill(r.s, 0xff))
		r.ok(b.Free())
		must.Get(r.pool.Trim(r.ctx, 0))
	}
}

func TestTakeSpansManyFrames(t *testing.T) {
	r := newRig(t)
	const count = 2*filesPerFrame + 1
	r.ok(r.pool.SetChunkSize(2 * mib))
	for i := range count {
		r.offer(fmt.Sprint(i), mib+1, byte(i))
	}
	client, s := r.attach()
	taken := must.Get(client.TakeAll(r.ctx))
	for i := range count {
		r.wantFilled(s, taken[fmt.Sprint(i)].Buffer(), byte(i))
	}
}

func TestLargePoolHasFewChunks(t *testing.T) {
	dev := must.Get(gpumem.Open("host", gpumem.WithHostCapacity(1<<40)))
	defer dev.Close()
	s, pool := must.Get(dev.NewStream()), must.Get(dev.NewAllocator(gpumem.AllocatorConfig{Shareable: true}))
	const total = 128 << 30 // never touched, so it takes no memory
	for range total / (64 * mib) {
		defer must.Get(pool.Alloc(s, 64*mib)).Free()
	}
	chunks := map[uintptr]bool{}
	for _, segment := range must.Get(pool.Segments()) {
		chunks[segment.Base] = true
	}
	if reserved := pool.Stats().Reserved; len(chunks) > 64 || reserved > total+total/7 {
		t.Errorf("%d bytes took %d chunks of %d bytes in all", total, len(chunks), reserved)
	}
}

func TestHostDescriptorsAreSealedAndReadOnly(t *testing.T) {
	r := newRig(t)
	if !r.onHost() {
		t.Skip("a GPU's descriptor carries no access")
	}
	r.offer("read", 1, 1)
	r.offer("write", 1, 1, WithWrite())
	l := r.raw()
	r.ok(l.send(request{Op: opTake, All: true}))
	f := must.Get(l.receiveReply())
	defer closeAll(f.files)
	_, err := unix.Mmap(int(f.files[0].Fd()), 0, 4096, unix.PROT_WRITE, unix.MAP_SHARED)
	r.fails(err, os.ErrPermission)
	r.fails(f.files[1].Truncate(0), os.ErrPermission)
}

func TestMisuseIsExplained(t *testing.T) {
	r := newRig(t)
	private := must.Get(r.s.Alloc(16))
	defer private.Free()
	r.fails(r.server.Publish(r.ctx, "x", asBytes(private)), nil, `"x"`, `pool "gpu"`, "Shareable: true")
	r.fails(r.server.Publish(r.ctx, "x", gpumem.Tensor{}), nil, "zero value")

	b := must.Get(r.pool.Alloc(r.s, 16))
	r.ok(r.server.Publish(r.ctx, "x", asBytes(b)))
	r.fails(r.server.Publish(r.ctx, "x", asBytes(b)), nil, "Withdraw it first")
	r.fails(r.server.Publish(r.ctx, "\xff", asBytes(b)), nil, "UTF-8")
	r.fails(r.server.Publish(r.ctx, strings.Repeat("n", maxName+1), asBytes(b)), nil, "4096 bytes")
	_, err := b.Resize(r.s, mib)
	r.fails(err, gpumem.ErrBusy)
	freed := asBytes(b)
	r.ok(b.Free())
	r.fails(r.server.Publish(r.ctx, "y", freed), gpumem.ErrFreed)

	client, _ := r.attach()
	r.fails(r.server.Publish(r.ctx, "y", must.Get(client.Take(r.ctx, "x"))), nil, "another device")
	_, err = r.dev.NewAllocator(gpumem.AllocatorConfig{Shareable: true, Kind: gpumem.Pinned})
	r.fails(err, nil, "GPU memory")

	r.fails(new(Server).Withdraw("x"), errNoServer)
	r.fails(new(Channel).Wait(r.s), errNoChannel)
	_, err = (*Client)(nil).TakeAll(r.ctx)
	r.fails(err, errNoClient)
	_, err = Listen(nil, r.path)
	r.fails(err, nil, "the device is nil")
}

func TestNilContextIsRefused(t *testing.T) {
	r := newRig(t)
	client, _ := r.attach()
	b := must.Get(r.pool.Alloc(r.s, 16))
	defer b.Free()
	var none context.Context
	second := func(_ any, err error) error { return err }
	_, _, exportErr := ExportIPC(none, b)
	for _, err := range []error{
		r.server.Publish(none, "x", asBytes(b)), second(r.server.Accept(none)), second(Attach(none, r.dev, r.path)),
		second(FindDevice(none, r.path)), second(client.List(none)), second(client.TakeAll(none)), exportErr,
	} {
		r.fails(err, nil, "the context is nil")
	}
}

func TestDeviceCloseClosesServerAndClient(t *testing.T) {
	r := newRig(t)
	r.offer("x", 16, 1)
	leaving, s := r.attach()
	must.Get(leaving.Take(r.ctx, "x"))
	r.ok(must.Get(leaving.OpenChannel(r.ctx, "")).Wait(s))
	r.ok(s.Device().Close())
	r.awaitStats(Stats{Published: 1})
	_, err := leaving.List(r.ctx)
	r.fails(err, gpumem.ErrClosed)

	staying, s := r.attach()
	x := must.Get(staying.Take(r.ctx, "x"))
	r.ok(r.dev.Close())
	_, err = os.Lstat(r.path)
	r.fails(err, os.ErrNotExist)
	r.fails(r.server.Withdraw("x"), gpumem.ErrClosed)
	r.ok(r.server.Close())
	r.wantFilled(s, x.Buffer(), 1)
}
