package share

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/control"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/internal/testutil/testkit"
)

// withModel gives use a model of count one-byte tensors. They, its config and its metadata all hold value.
func (r *sharer) withModel(count int, value byte, use func(Model)) {
	b := must.Get(r.pool.Alloc(r.S, count))
	defer b.Free()
	must.Do(b.Fill(r.S, value))
	m := Model{Tensors: map[string]gpumem.Tensor{}, Config: []byte{value}, Metadata: map[string]string{"value": fmt.Sprint(value)}}
	for i := range count {
		m.Tensors[fmt.Sprint(i)] = testdev.AsBytes(must.Get(b.Slice(i, 1)))
	}
	use(m)
}

func (r *sharer) offerModel(name string, count int, value byte) (generation uint64) {
	r.withModel(count, value, func(m Model) { generation = must.Get(r.server.PublishModel(r.Ctx, name, m)) })
	return generation
}

func (r *sharer) attachTo(model string) (*Client, *gpumem.Stream) {
	dev := testdev.Open(r.TB)
	return must.Get(AttachWith(r.Ctx, dev, r.path, WithModel(model))), testdev.NewStream(r.TB, dev)
}

// valuesIn lists the different values that the tensors hold.
func (r *sharer) valuesIn(s *gpumem.Stream, tensors map[string]gpumem.Tensor) []byte {
	var values []byte
	for _, t := range tensors {
		values = append(values, must.Get(testdev.ReadAll(r.Ctx, s, t.Buffer()))...)
	}
	slices.Sort(values)
	return slices.Compact(values)
}

// keepSwapping calls swap with 2, 3 and so on until the test ends.
func keepSwapping(t *testing.T, swap func(value byte)) {
	var swapper sync.WaitGroup
	t.Cleanup(swapper.Wait)
	swapper.Go(func() {
		for value := byte(2); t.Context().Err() == nil; value++ {
			swap(value)
		}
	})
}

const overAFrame = tensorsPerFrame + 50

func TestNoTakeMixesGenerations(t *testing.T) {
	r := newSharer(t)
	r.Ctx = context.WithoutCancel(r.Ctx) // The swapper outlives the test's context.
	r.offerModel("adapter", overAFrame, 1)
	client, s := r.attachTo("adapter")
	keepSwapping(t, func(value byte) { r.offerModel("adapter", overAFrame, value) })
	for seen := map[uint64]bool{}; len(seen) < 15; {
		m, all := must.Get(client.TakeModel(r.Ctx)), must.Get(client.TakeAll(r.Ctx))
		seen[m.Generation] = true
		want := byte(m.Generation)
		if got := r.valuesIn(s, m.Tensors); len(m.Tensors) != overAFrame || !slices.Equal(got, []byte{want}) ||
			!slices.Equal(m.Config, got) || m.Metadata["value"] != fmt.Sprint(want) {
			t.Fatalf("generation %d has %d tensors with %v, the config %v and the metadata %v", m.Generation, len(m.Tensors), got, m.Config, m.Metadata)
		}
		if got := r.valuesIn(s, all); len(all) != overAFrame || len(got) != 1 {
			t.Fatalf("TakeAll gave %d tensors with %v", len(all), got)
		}
		r.OK(m.Free())
		Model{Tensors: all}.discard()
	}
}

// This is the control for the test above: the same check does find a mix when names are replaced one by one.
func TestReplacingNameByNameMixes(t *testing.T) {
	r := newSharer(t)
	r.Ctx = context.WithoutCancel(r.Ctx)
	swap := func(value byte) {
		r.withModel(overAFrame, value, func(m Model) {
			for name, tensor := range m.Tensors {
				_ = r.server.Withdraw(name)
				must.Do(r.server.Publish(r.Ctx, name, tensor))
			}
		})
	}
	swap(1)
	client, s := r.attach()
	keepSwapping(t, swap)
	testkit.Eventually(t, "a take is mixed", func() bool {
		all := must.Get(client.TakeAll(r.Ctx))
		defer Model{Tensors: all}.discard()
		return len(r.valuesIn(s, all)) > 1
	})
}

func TestClientsKeepAnOldGenerationUntilTheyLetGo(t *testing.T) {
	r := newSharer(t)
	first := r.offerModel("a", 3, 1)
	client, s := r.attachTo("a")
	old := must.Get(client.TakeModel(r.Ctx, "2", "0", "2"))
	r.offerModel("a", 5, 2)
	r.OK(r.server.WithdrawModel("a"))
	r.Fails(r.server.WithdrawModel("a"), ErrNotFound)
	_, err := client.TakeAll(r.Ctx)
	r.Fails(err, ErrNotFound, `"a"`, "no model")
	if again := r.offerModel("a", 7, 3); again != first+2 || must.Get(client.TakeModel(r.Ctx, "6")).Generation != again {
		t.Errorf("the generation after %d, a replacement and a withdrawal is %d", first, again)
	}
	if got := r.valuesIn(s, old.Tensors); !slices.Equal(got, []byte{1}) || len(old.Tensors) != 2 || r.pool.Stats().InUse != 3+7 {
		t.Errorf("the old tensors hold %v, and the pool has %v", got, r.pool.Stats())
	}
	r.OK(old.Free(), old.Free())
	testkit.Eventually(t, "the old memory is back", func() bool { return r.pool.Stats().InUse == 7 })
}

func TestAFailedReplacementChangesNothing(t *testing.T) {
	r := newSharer(t)
	generation := r.offerModel("a", 2, 1)
	for want, spoil := range map[string]func(*Model){
		`tensor "z"`:          func(m *Model) { m.Tensors["z"] = testdev.AsBytes(r.Alloc(gpumem.GPU, 1)) },
		"limit is 4.0 MiB":    func(m *Model) { m.Config = make([]byte, control.MaxConfig+1) },
		"metadata is too lar": func(m *Model) { m.Metadata["long"] = strings.Repeat("x", maxFrame) },
	} {
		r.withModel(4, 2, func(m Model) {
			spoil(&m)
			_, err := r.server.PublishModel(r.Ctx, "a", m)
			r.Fails(err, nil, want)
		})
	}
	_, err := r.server.PublishModel(r.Ctx, "", Model{})
	r.Fails(err, nil, "needs a name")
	client, _ := r.attachTo("a")
	if got := must.Get(client.TakeModel(r.Ctx)); got.Generation != generation || r.pool.Stats().InUse != 2 {
		t.Errorf("the generation is %d, and the pool has %v", got.Generation, r.pool.Stats())
	}
	r.OK(client.Close(), r.server.Close())
	_, err = r.server.PublishModel(r.Ctx, "a", Model{})
	r.Fails(err, gpumem.ErrClosed)
}

func TestWhichModelAClientGets(t *testing.T) {
	r := newSharer(t, WithMetadata(map[string]string{"value": "none", "format": "pt"}))
	gets := func(client *Client, s *gpumem.Stream, want byte) {
		t.Helper()
		if got := r.valuesIn(s, must.Get(client.TakeAll(r.Ctx))); !slices.Equal(got, []byte{want}) {
			t.Errorf("got %v, want %d", got, want)
		}
	}
	early, s := r.attach()
	if got := must.Get(early.List(r.Ctx)); len(got) != 0 {
		t.Errorf("an empty server lists %v", got)
	}
	r.offerModel("a", 1, 1)
	gets(early, s, 1)
	r.offerModel("b\x1b", 1, 2)
	gets(early, s, 1)

	unnamed, s := r.attach()
	_, err := unnamed.TakeAll(r.Ctx)
	r.Fails(err, ErrNotFound, `the models "a", "b\x1b"; name one`)
	_, err = AttachWith(r.Ctx, r.Dev, r.path, WithModel("c"))
	r.Fails(err, ErrNotFound, `"c"`, `"a", "b\x1b"`)
	r.offerModel("default", 1, 3)
	gets(unnamed, s, 3)

	r.offer("single", 1, 4)
	unnamed, s = r.attach()
	gets(unnamed, s, 4)
	_, err = unnamed.WaitForNewer(r.Ctx, 0)
	r.Fails(err, nil, "only a model has generations")
	named, s := r.attachTo("b\x1b")
	gets(named, s, 2)
	_, err = named.Take(r.Ctx, "single")
	r.Fails(err, ErrNotFound)
	if got := named.Metadata(); !maps.Equal(got, map[string]string{"value": "2", "format": "pt"}) {
		t.Errorf("the metadata is %v", got)
	}
}

func TestWaitingForAGenerationLeavesTheConnectionFree(t *testing.T) {
	r := newSharer(t)
	first := r.offerModel("a", 2, 1)
	client, _ := r.attachTo("a")
	if got := must.Get(client.WaitForNewer(r.Ctx, 0)); got != first {
		t.Errorf("the first generation is %d, want %d", got, first)
	}
	abandonAWait := func() {
		brief, cancel := context.WithTimeout(r.Ctx, time.Millisecond)
		defer cancel()
		_, err := client.WaitForNewer(brief, first)
		r.Fails(err, context.DeadlineExceeded)
	}
	descriptors := testkit.Descriptors(t)
	for range 20 {
		abandonAWait()
	}
	testkit.Eventually(t, "only the session's one pair of sockets is left", func() bool { return testkit.Descriptors(t) <= descriptors+2 })

	wait := func() (uint64, error) { return client.WaitForNewer(r.Ctx, first) }
	waits := []func() (uint64, error){inBackground(wait), inBackground(wait)}
	time.Sleep(grace)
	r.OK(must.Get(client.TakeModel(r.Ctx)).Free())
	r.awaitStats(Stats{Clients: 1})
	r.offerModel("b", 1, 1)
	second := r.offerModel("a", 2, 2)
	for _, result := range waits {
		if got := must.Get(result()); got != second {
			t.Errorf("the wait gave %d, want %d", got, second)
		}
	}
}

func TestWhatEndsAWaitForAGeneration(t *testing.T) {
	for want, end := range map[error]func(*Server, *Client) error{
		ErrNotFound:      func(s *Server, _ *Client) error { return s.WithdrawModel("a") },
		ErrPeerGone:      func(s *Server, _ *Client) error { return s.Close() },
		gpumem.ErrClosed: func(_ *Server, c *Client) error { return c.Close() },
	} {
		r := newSharer(t)
		generation := r.offerModel("a", 1, 1)
		client, _ := r.attachTo("a")
		result := inBackground(func() (uint64, error) { return client.WaitForNewer(r.Ctx, generation) })
		time.Sleep(grace)
		r.OK(end(r.server, client))
		_, err := result()
		r.Fails(err, want)
	}
}

func TestWaitForOwner(t *testing.T) {
	r := newIdleSharer(t)
	brief, cancel := context.WithTimeout(r.Ctx, grace)
	defer cancel()
	r.Fails(WaitForOwner(brief, r.path), context.DeadlineExceeded)
	r.Fails(WaitForOwner(r.Ctx, ""), nil, "path is empty")
	result := inBackground(func() (bool, error) { return true, WaitForOwner(r.Ctx, r.path) })
	r.OK(must.Get(listenWithMode(r.path, 0o600)).Close()) // as a killed owner leaves it
	time.Sleep(grace)
	must.Get(Listen(r.Dev, r.path))
	must.Get(result())
}

func TestStatusOfAProgramsServer(t *testing.T) {
	r := newSharer(t)
	for i := range modelsPerFrame + 1 {
		r.offerModel(fmt.Sprintf("%03d", i), 3, 1)
	}
	client, _ := r.attachTo("001")
	must.Get(client.List(r.Ctx))
	got := must.Get(control.Ask(r.Ctx, r.path, control.Request{Op: control.OpStatus}, timeout))
	want := control.ModelStatus{Name: "001", State: control.Loaded, Generation: 2, Tensors: 3, Bytes: 3, Clients: 1}
	if len(got.Models) != modelsPerFrame+1 || got.Models[1] != want || got.Device != r.Dev.Info().Name {
		t.Errorf("got %+v", got)
	}
	_, err := control.Ask(r.Ctx, r.path, control.Request{Op: control.OpRemove, Model: "001"}, timeout)
	r.Fails(err, nil, "publishes its own models")
}

// cmd/gpumem tests this with a real second user, where it runs as root.
func TestOnlyTheOwnersUserChangesModels(t *testing.T) {
	r := newSharer(t)
	for _, op := range []string{control.OpAdd, control.OpRemove, control.OpReload} {
		ends := must.Get(socketPair())
		defer closeAll(ends)
		guest := &session{server: r.server, link: linkOn(t, ends[0]), user: os.Geteuid() + 1}
		client := linkOn(t, ends[1])
		r.OK(client.send(request{Op: op, Model: "a"}))
		if err := guest.answer(); !errors.Is(err, os.ErrPermission) {
			t.Fatalf("%s gave %v", op, err)
		}
		r.Fails(must.Get(client.receiveReply()).Error, os.ErrPermission, "only the owner's user")
	}
}

func linkOn(t *testing.T, socket *os.File) link {
	conn := must.Get(net.FileConn(socket))
	t.Cleanup(func() { conn.Close() })
	return link{conn.(*net.UnixConn), timeout}
}
