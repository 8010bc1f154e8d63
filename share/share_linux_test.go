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
	r := newSharer(t, WithMetadata(map[string]string{"model": "tiny"}))
	whole := must.Get(r.pool.NewTensor(r.S, dtype.Int32, 2, 3))
	defer whole.Free()
	r.OK(gpumem.Upload(r.Ctx, r.S, whole, []int32{1, 2, 3, 4, 5, 6}))
	empty := must.Get(r.pool.NewTensor(r.S, dtype.BFloat16, 0, 7))
	defer empty.Free()
	r.OK(r.server.Publish(r.Ctx, "whole", whole, WithWrite()))
	r.OK(r.server.Publish(r.Ctx, "row", must.Get(whole.At(1))))
	r.OK(r.server.Publish(r.Ctx, "scalar \x1b名", must.Get(whole.At(1, 1))))
	r.OK(r.server.Publish(r.Ctx, "", empty))

	client, s := r.attach()
	want := []Entry{
		{Name: "whole", DType: dtype.Int32, Shape: []int{2, 3}, Size: 24, Writable: true},
		{Name: "row", DType: dtype.Int32, Shape: []int{3}, Size: 12},
		{Name: "scalar \x1b名", DType: dtype.Int32, Shape: []int{}, Size: 4},
		{Name: "", DType: dtype.BFloat16, Shape: []int{0, 7}},
	}
	if got := must.Get(client.List(r.Ctx)); !reflect.DeepEqual(got, want) || client.Metadata()["model"] != "tiny" {
		t.Fatalf("listed %+v with the metadata %v", got, client.Metadata())
	}
	taken := must.Get(client.TakeAll(r.Ctx))
	for _, e := range want {
		if got := taken[e.Name]; got.DType() != e.DType || !slices.Equal(got.Shape(), e.Shape) || got.Buffer().ReadOnly() == e.Writable {
			t.Errorf("took %q as %v", e.Name, got)
		}
	}
	r.Fails(gpumem.Fill(s, taken["row"], int32(0)), gpumem.ErrReadOnly)
	r.OK(gpumem.Fill(s, must.Get(taken["whole"].At(1, 2)), int32(-1)))
	r.OK(s.Sync(r.Ctx))
	for stream, row := range map[*gpumem.Stream]gpumem.Tensor{s: taken["row"], r.S: must.Get(whole.At(1))} {
		got := make([]int32, 3)
		if r.OK(gpumem.Download(r.Ctx, stream, got, row)); !slices.Equal(got, []int32{4, 5, -1}) {
			t.Errorf("the row is %v", got)
		}
	}
	r.OK(client.Close())
	r.awaitStats(Stats{Published: 4})
	r.Fails(gpumem.Fill(s, taken["whole"], int32(0)), gpumem.ErrFreed)
}

func TestLeasesOutliveTheName(t *testing.T) {
	r := newSharer(t)
	old := r.offer("x", mib, 1)
	client, s := r.attach()
	first, second := must.Get(client.Take(r.Ctx, "x")), must.Get(client.Take(r.Ctx, "x"))
	r.OK(r.server.Withdraw("x"))
	_, err := client.Take(r.Ctx, "x")
	r.Fails(err, ErrNotFound, `"x"`)
	r.Fails(r.server.Withdraw("x"), ErrNotFound)

	r.OK(first.Free())
	r.awaitStats(Stats{Clients: 1, Leases: 1})
	r.offer("x", mib, 2)
	r.wantFilled(s, must.Get(client.Take(r.Ctx, "x")).Buffer(), 2)
	r.wantFilled(s, second.Buffer(), 1)

	r.OK(second.Free())
	r.awaitStats(Stats{Published: 1, Clients: 1, Leases: 1})
	if r.nextAddress(mib) != old {
		t.Error("memory that every client has released was not reused")
	}
}

func TestReleaseWaitsForTheClientsWork(t *testing.T) {
	r := newSharer(t)
	r.offer("x", 4096, 7)
	client, s := r.attach()
	x, kept := must.Get(client.Take(r.Ctx, "x")), must.Get(s.Alloc(4096))
	defer kept.Free()
	r.OK(kept.CopyFrom(s, x.Buffer()))
	resume := testdev.Stall(t, s)
	r.OK(kept.CopyFrom(s, x.Buffer()))
	r.OK(client.Close())
	r.StillWaits(s)
	r.awaitStats(Stats{Published: 1, Clients: 1, Leases: 1})
	resume()
	r.awaitStats(Stats{Published: 1})
	r.wantFilled(s, kept, 7)
}

func TestPublishWaitsForTheOwnersWork(t *testing.T) {
	r := newSharer(t)
	b := must.Get(r.pool.Alloc(r.S, 4096))
	defer b.Free()
	r.OK(b.Fill(r.S, 1))
	other := r.NewStream()
	resume := testdev.Stall(t, other)
	r.OK(b.Fill(other, 1))
	brief, cancel := context.WithTimeout(r.Ctx, grace)
	defer cancel()
	r.Fails(r.server.Publish(brief, "x", testdev.AsBytes(b)), context.DeadlineExceeded)
	resume()
	r.OK(r.server.Publish(r.Ctx, "x", testdev.AsBytes(b)))
	r.Fails(r.pool.Close(), gpumem.ErrBusy)
}

func TestAbandonedMemoryIsRetired(t *testing.T) {
	r := newSharer(t)
	const size = 256 << 10
	abandoned := r.offer("x", size, 9)
	neighbour := must.Get(r.pool.Alloc(r.S, size))
	r.OK(neighbour.Fill(r.S, 3))
	client, s := r.attach()
	x := must.Get(client.Take(r.Ctx, "x"))
	r.OK(r.server.Withdraw("x"))
	r.OK(client.leases.link.Close())
	r.awaitStats(Stats{})

	r.OK(r.S.Sync(r.Ctx))
	var rest []gpumem.Buffer
	for r.pool.Stats().Reserved <= 2*mib {
		b := must.Get(r.pool.Alloc(r.S, size))
		if rest = append(rest, b); must.Get(b.Ptr(r.S)) == abandoned {
			t.Fatal("the abandoned memory was handed out again")
		}
		r.OK(b.Fill(r.S, 4))
	}
	for _, b := range rest {
		r.OK(b.Free())
	}
	r.wantFilled(r.S, neighbour, 3)

	// The chunk goes with its last other buffer, once the work on that has finished, and with no Trim.
	before := r.pool.Stats().Reserved
	resume := testdev.Stall(t, r.S)
	r.OK(neighbour.Fill(r.S, 5))
	r.OK(neighbour.Free())
	r.StillWaits(r.S)
	if r.pool.Stats().Reserved != before {
		t.Error("the chunk went back under queued work")
	}
	resume()
	testkit.Eventually(r, "the chunk has gone back", func() bool { return r.pool.Stats().Reserved == before-2*mib })
	r.wantFilled(s, x.Buffer(), 9)
}

func TestNewChunksAreZero(t *testing.T) {
	r := newIdleSharer(t)
	for range 2 {
		b := must.Get(r.pool.Alloc(r.S, 4*mib))
		r.wantFilled(r.S, b, 0)
		r.OK(b.Fill(r.S, 0xff))
		r.OK(b.Free())
		must.Get(r.pool.Trim(r.Ctx, 0))
	}
}

func TestTakeSpansManyFrames(t *testing.T) {
	r := newSharer(t)
	const count = 2*filesPerFrame + 1
	r.OK(r.pool.SetChunkSize(2 * mib))
	for i := range count {
		r.offer(fmt.Sprint(i), mib+1, byte(i))
	}
	client, s := r.attach()
	taken := must.Get(client.TakeAll(r.Ctx))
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
	r := newSharer(t)
	if !r.OnHost() {
		t.Skip("a GPU's descriptor carries no access")
	}
	r.offer("read", 1, 1)
	r.offer("write", 1, 1, WithWrite())
	l := r.raw()
	r.OK(l.send(request{Op: opTake, All: true}))
	f := must.Get(l.receiveReply())
	defer closeAll(f.files)
	_, err := unix.Mmap(int(f.files[0].Fd()), 0, 4096, unix.PROT_WRITE, unix.MAP_SHARED)
	r.Fails(err, os.ErrPermission)
	r.Fails(f.files[1].Truncate(0), os.ErrPermission)
}

func TestMisuseIsExplained(t *testing.T) {
	r := newSharer(t)
	private := must.Get(r.S.Alloc(16))
	defer private.Free()
	r.Fails(r.server.Publish(r.Ctx, "x", testdev.AsBytes(private)), nil, `"x"`, `pool "gpu"`, "Shareable: true")
	r.Fails(r.server.Publish(r.Ctx, "x", gpumem.Tensor{}), nil, "zero value")

	b := must.Get(r.pool.Alloc(r.S, 16))
	r.OK(r.server.Publish(r.Ctx, "x", testdev.AsBytes(b)))
	r.Fails(r.server.Publish(r.Ctx, "x", testdev.AsBytes(b)), nil, "Withdraw it first")
	r.Fails(r.server.Publish(r.Ctx, "\xff", testdev.AsBytes(b)), nil, "UTF-8")
	r.Fails(r.server.Publish(r.Ctx, strings.Repeat("n", maxName+1), testdev.AsBytes(b)), nil, "4096 bytes")
	_, err := b.Resize(r.S, mib)
	r.Fails(err, gpumem.ErrBusy)
	freed := testdev.AsBytes(b)
	r.OK(b.Free())
	r.Fails(r.server.Publish(r.Ctx, "y", freed), gpumem.ErrFreed)

	client, _ := r.attach()
	r.Fails(r.server.Publish(r.Ctx, "y", must.Get(client.Take(r.Ctx, "x"))), nil, "another device")
	_, err = r.Dev.NewAllocator(gpumem.AllocatorConfig{Shareable: true, Kind: gpumem.Pinned})
	r.Fails(err, nil, "GPU memory")

	r.Fails(new(Server).Withdraw("x"), errNoServer)
	r.Fails(new(Channel).Wait(r.S), errNoChannel)
	_, err = (*Client)(nil).TakeAll(r.Ctx)
	r.Fails(err, errNoClient)
	_, err = Listen(nil, r.path)
	r.Fails(err, nil, "the device is nil")
}

func TestNilContextIsRefused(t *testing.T) {
	r := newSharer(t)
	client, _ := r.attach()
	b := must.Get(r.pool.Alloc(r.S, 16))
	defer b.Free()
	var none context.Context
	second := func(_ any, err error) error { return err }
	_, _, exportErr := ExportIPC(none, b)
	for _, err := range []error{
		r.server.Publish(none, "x", testdev.AsBytes(b)), second(r.server.Accept(none)), second(Attach(none, r.Dev, r.path)),
		second(FindDevice(none, r.path)), second(client.List(none)), second(client.TakeAll(none)), exportErr,
	} {
		r.Fails(err, nil, "the context is nil")
	}
}

func TestDeviceCloseClosesServerAndClient(t *testing.T) {
	r := newSharer(t)
	r.offer("x", 16, 1)
	leaving, s := r.attach()
	must.Get(leaving.Take(r.Ctx, "x"))
	r.OK(must.Get(leaving.OpenChannel(r.Ctx, "")).Wait(s))
	r.OK(s.Device().Close())
	r.awaitStats(Stats{Published: 1})
	_, err := leaving.List(r.Ctx)
	r.Fails(err, gpumem.ErrClosed)

	staying, s := r.attach()
	x := must.Get(staying.Take(r.Ctx, "x"))
	r.OK(r.Dev.Close())
	_, err = os.Lstat(r.path)
	r.Fails(err, os.ErrNotExist)
	r.Fails(r.server.Withdraw("x"), gpumem.ErrClosed)
	r.OK(r.server.Close())
	r.wantFilled(s, x.Buffer(), 1)
}
