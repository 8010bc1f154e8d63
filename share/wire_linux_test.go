package share

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"os"
	"reflect"
	"slices"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/internal/sys/shm"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/internal/testutil/testkit"
)

// Version 1 of the protocol, as the first release spoke it on the host device. Clients and owners of that release are
// still out there, so these messages never change. They go through none of the package's own types.
const (
	v1Hello    = `{"op":"hello","version":1}`
	v1Greeting = `{"version":1,"device":{"backend":"host","uuid":"host"},"metadata":{"format":"pt"}}`
	v1List     = `{"op":"list"}`
	v1Listing  = `{"tensors":[{"name":"w","dtype":"bfloat16","shape":[2,3],"size":12},{"name":"n","dtype":"int64","shape":[],"size":8,"writable":true}]}`
	v1TakeAll  = `{"op":"take","all":true}`
	v1Taken    = `{"chunks":[{"id":2,"size":2097152},{"id":3,"size":2097152,"writable":true}],"tensors":[` +
		`{"name":"w","dtype":"bfloat16","shape":[2,3],"size":12,"lease":1,"chunk":2,"offset":256},` +
		`{"name":"n","dtype":"int64","shape":[],"size":8,"writable":true,"lease":2,"chunk":3,"offset":512}]}`
	v1TakeMissing = `{"op":"take","names":["gone"]}`
	v1NotFound    = `{"error":{"code":"not-found","message":"\"gone\" is not published"}}`
	v1Release     = `{"op":"release","leases":[%v]}`
	v1Channel     = `{"op":"channel","name":"batches"}`
	v1Page        = `{"channel":{"size":4096,"signal":128}}`
	v1UnknownOp   = `{"error":{"code":"unknown-op"}}`
	v1BadVersion  = `{"error":{"code":"version"}}`
)

// ownersChoices are the fields whose values the protocol leaves open.
var ownersChoices = []string{"chunks.id", "chunks.size", "tensors.lease", "tensors.chunk", "tensors.offset", "channel.size", "channel.signal", "error.message"}

// covers reports whether got has all that want has. It may have more fields.
func covers(got, want any, path string) bool {
	if reflect.TypeOf(got) != reflect.TypeOf(want) {
		return false
	}
	switch want := want.(type) {
	case map[string]any:
		for key, field := range want {
			if !covers(got.(map[string]any)[key], field, path+"."+key) {
				return false
			}
		}
		return true
	case []any:
		return slices.EqualFunc(got.([]any), want, func(got, want any) bool { return covers(got, want, path) })
	}
	return got == want || slices.Contains(ownersChoices, path[1:])
}

// oldPeer is a client or an owner of the first release.
type oldPeer struct {
	testing.TB
	conn *net.UnixConn
}

func (p oldPeer) say(message string, files ...*os.File) {
	data := append(binary.LittleEndian.AppendUint32(nil, uint32(len(message))), message...)
	if len(files) > 0 {
		data = data[must.Get(writeWithFiles(p.conn, data, files)):]
	}
	if len(data) > 0 {
		must.Get(p.conn.Write(data))
	}
}

func (p oldPeer) hear(want string, descriptors int) (map[string]any, []*os.File) {
	p.Helper()
	var f frame
	var length uint32
	must.Do(binary.Read(fileReader{p.conn, &f}, binary.LittleEndian, &length))
	p.Cleanup(func() { closeAll(f.files) })
	body := must.Get(io.ReadAll(io.LimitReader(p.conn, int64(length))))
	var got, wanted map[string]any
	must.Do(json.Unmarshal(body, &got))
	must.Do(json.Unmarshal([]byte(want), &wanted))
	if !covers(got, wanted, "") || len(f.files) != descriptors {
		p.Fatalf("got %s with %d descriptors\nwant %s with %d", body, len(f.files), want, descriptors)
	}
	return got, f.files
}

func newHostSharer(t *testing.T) *sharer {
	t.Setenv("GPUMEM_DEVICE", "host")
	return newIdleSharer(t)
}

func (r *sharer) oldPeer(conn *net.UnixConn) oldPeer {
	deadline, _ := r.Ctx.Deadline()
	must.Do(conn.SetDeadline(deadline))
	r.Cleanup(func() { conn.Close() })
	return oldPeer{r.TB, conn}
}

func TestOwnerServesAClientOfTheFirstRelease(t *testing.T) {
	r := newHostSharer(t)
	r.server = must.Get(Listen(r.Dev, r.path, WithMetadata(map[string]string{"format": "pt"})))
	first := must.Get(r.pool.Alloc(r.S, 1)) // so that no offset is 0, which is left out
	w, n := must.Get(r.pool.NewTensor(r.S, dtype.BFloat16, 2, 3)), must.Get(r.pool.NewTensor(r.S, dtype.Int64))
	defer Model{Tensors: map[string]gpumem.Tensor{"first": testdev.AsBytes(first), "w": w, "n": n}}.discard()
	r.OK(w.Buffer().Fill(r.S, 7))
	r.OK(r.server.Publish(r.Ctx, "w", w))
	r.OK(r.server.Publish(r.Ctx, "n", n, WithWrite()))
	dialOwner := func() oldPeer { return r.oldPeer(must.Get(net.DialUnix("unix", nil, &net.UnixAddr{Name: r.path}))) }

	client := dialOwner()
	ask := func(request, reply string, descriptors int) (map[string]any, []*os.File) {
		t.Helper()
		client.say(request)
		return client.hear(reply, descriptors)
	}
	ask(v1Hello, v1Greeting, 0)
	ask(v1List, v1Listing, 0)
	ask(v1TakeMissing, v1NotFound, 0)
	ask(`{"op":"no such request"}`, v1UnknownOp, 0)
	taken, chunks := ask(v1TakeAll, v1Taken, 2)
	placed := taken["tensors"].([]any)[0].(map[string]any)
	if data := make([]byte, 12); must.Get(chunks[0].ReadAt(data, int64(placed["offset"].(float64)))) != bytes.Count(data, []byte{7}) {
		t.Errorf("the chunk has %v at the offset", data)
	}
	client.say(fmt.Sprintf(v1Release, placed["lease"]))
	r.awaitStats(Stats{Published: 2, Clients: 1, Leases: 1})

	opened, files := ask(v1Channel, v1Page, 2)
	layout := opened["channel"].(map[string]any)
	ours, _ := layout["signal"].(float64)
	theirs, _ := layout["wait"].(float64)
	channel := must.Get(r.server.Accept(r.Ctx))
	must.Get(files[0].WriteAt(binary.NativeEndian.AppendUint32(nil, 1), int64(ours)))
	r.OK(channel.Wait(r.S))
	r.OK(channel.Signal(r.S))
	r.OK(r.S.Sync(r.Ctx))
	if got := counterAt(files[0], int64(theirs)); got != 1 || channel.Name() != "batches" {
		t.Errorf("the owner's counter on %q is %d", channel.Name(), got)
	}
	files[1].Close()
	testkit.Eventually(r, "the lifeline's end ends the channel", func() bool { return channel.Err() != nil })

	client = dialOwner()
	ask(`{"op":"hello"}`, v1BadVersion, 0)
}

func counterAt(page *os.File, offset int64) (n uint32) {
	must.Do(binary.Read(io.NewSectionReader(page, offset, 4), binary.NativeEndian, &n))
	return n
}

// inBackground starts a call that needs the test to answer it.
func inBackground[T any](call func() (T, error)) (result func() (T, error)) {
	var value T
	done := make(chan error, 1)
	go func() {
		var err error
		value, err = call()
		done <- err
	}()
	return func() (T, error) {
		err := <-done
		return value, err
	}
}

func TestClientUnderstandsAnOwnerOfTheFirstRelease(t *testing.T) {
	r := newHostSharer(t)
	chunk, page := must.Get(shm.Create("chunk", 2*mib)), must.Get(shm.Create("page", 4096))
	lifeline := must.Get(socketPair())
	defer closeAll([]*os.File{chunk, page, lifeline[0], lifeline[1]})
	must.Get(chunk.WriteAt(bytes.Repeat([]byte{7}, 12), 256))
	listener := must.Get(net.ListenUnix("unix", &net.UnixAddr{Name: r.path}))
	defer listener.Close()

	attached := inBackground(func() (*Client, error) { return Attach(r.Ctx, r.Dev, r.path) })
	owner := r.oldPeer(must.Get(listener.AcceptUnix()))
	answer := func(request, reply string, files ...*os.File) {
		t.Helper()
		owner.hear(request, 0)
		owner.say(reply, files...)
	}
	answer(v1Hello, v1Greeting)
	client := must.Get(attached())

	listed := inBackground(func() ([]Entry, error) { return client.List(r.Ctx) })
	answer(v1List, v1Listing)
	want := []Entry{{Name: "w", DType: dtype.BFloat16, Shape: []int{2, 3}, Size: 12}, {Name: "n", DType: dtype.Int64, Shape: []int{}, Size: 8, Writable: true}}
	if got := must.Get(listed()); !reflect.DeepEqual(got, want) || client.Metadata()["format"] != "pt" {
		t.Errorf("the list is %+v, and the metadata %v", got, client.Metadata())
	}

	missed := inBackground(func() (gpumem.Tensor, error) { return client.Take(r.Ctx, "gone") })
	answer(v1TakeMissing, v1NotFound)
	_, err := missed()
	r.Fails(err, ErrNotFound, "gone")

	took := inBackground(func() (map[string]gpumem.Tensor, error) { return client.TakeAll(r.Ctx) })
	answer(v1TakeAll, `{"more":true}`)
	owner.say(v1Taken, chunk, chunk)
	taken := must.Get(took())
	r.wantFilled(r.S, taken["w"].Buffer(), 7)
	if !taken["w"].Buffer().ReadOnly() || taken["n"].Buffer().ReadOnly() {
		t.Error("the tensors have the wrong access")
	}
	r.OK(taken["w"].Free())
	owner.hear(fmt.Sprintf(v1Release, 1), 0)

	opened := inBackground(func() (*Channel, error) { return client.OpenChannel(r.Ctx, "batches") })
	answer(v1Channel, v1Page, page, lifeline[1])
	channel := must.Get(opened())
	must.Get(page.WriteAt(binary.NativeEndian.AppendUint32(nil, 1), 0))
	r.OK(channel.Wait(r.S))
	r.OK(channel.Signal(r.S))
	r.OK(r.S.Sync(r.Ctx))
	if got := counterAt(page, 128); got != 1 {
		t.Errorf("the client's counter is %d", got)
	}
}
