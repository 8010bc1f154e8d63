package share

import (
	"bytes"
	"context"
	"errors"
	"log/slog"
	"net"
	"os"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gpumem/gpumem/internal/control"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testkit"
)

// The targets take a message on each line. FuzzReadFrame covers the framing.

func newTestKeeper(t *testing.T, socket string) *keeper {
	var settings listenSettings
	withTestBudget(100)(&settings)
	return newKeeper(t.Context(), settings.budget, socket, slog.New(slog.DiscardHandler))
}

// A line's first byte chooses one of three members, and joins it if it is out. The keeper must count what it has told them.
func FuzzKeeperHearsMembers(f *testing.F) {
	const joins = `0{"token":"a","name":"a","guarantee":10}` + "\n" + `1{"token":"b","name":"b","evicts":true}` + "\n"
	f.Add(joins + `0{"op":"want","want":1,"total":10}
1{"op":"want","want":1,"total":90}
1{"op":"state","state":"idle"}
0{"op":"want","want":2,"total":60,"gradual":true}
0{"op":"survey"}
1{"op":"survey","spare":5,"sleepless":1}
1{"op":"trim"}
1{"op":"evict"}
1{"op":"return","bytes":30}
1{"op":"sleep","text":"no"}
0{"op":"holders"}
1{"op":"leave"}`)
	f.Add(joins + `0{"op":"return","bytes":1}` + "\n" + `2{"token":"b","name":"c","total":70}` + "\n" + `1{"op":"borrow","total":40}`)
	socket := socketPath(f)
	f.Fuzz(func(t *testing.T, lines string) {
		k := newTestKeeper(t, socket)
		var members [3]*account
		var outboxes [3]<-chan *budgetMessage
		var told [3]int
		for line := range strings.Lines(lines) {
			i, frame, before := line[0]%3, bytes.NewReader(framed(line[1:])), k.statusNow().Held
			if a := members[i]; a == nil {
				var join request
				if readFrame(frame, maxFrame, &join) != nil {
					continue
				}
				if a, outbox, err := k.enrol(link{UnixConn: new(net.UnixConn)}, join, true); err == nil {
					members[i], outboxes[i], told[i], before = a, outbox, join.Total, before+join.Total
				}
			} else {
				m, err := receiveBudgetMessage(frame)
				if err == nil {
					err = k.hear(a, m)
				}
				if err != nil {
					k.change(func(now time.Time) { k.part(a, err, now) })
				} else if m.Op == opReturn {
					told[i] -= m.Bytes
				}
			}
			k.mu.Lock()
			sum := 0
			for i, a := range members {
				if a == nil || a.Lost {
					members[i] = nil
					continue
				}
				for len(outboxes[i]) > 0 {
					if m := <-outboxes[i]; m.Op == opGrant || m.Op == opBorrow {
						told[i] += m.Bytes
					}
				}
				if sum += told[i]; a.Held != told[i] || a.Held < 0 {
					t.Errorf("after %q a member holds %d, and has been told of %d", line, a.Held, told[i])
				}
			}
			if held := k.status().Held; held != sum || held > max(before, k.bytes) {
				t.Errorf("after %q the members hold %d, the keeper counts %d, and it was %d", line, sum, held, before)
			}
			k.mu.Unlock()
		}
	})
}

// The messages come between those of a real keeper. None may cost the member its contents, or put the two out of step.
func FuzzMemberHearsKeeper(f *testing.F) {
	f.Add(`{"op":"survey"}` + "\n" + `{"op":"trim","bytes":4194304}` + "\n" + `{"op":"evict","bytes":1}` + "\n" + `{"op":"sleep"}` + "\n" + `{"op":"stay"}`)
	f.Add(`{"op":"room","limit":1}` + "\n" + `{"op":"grant","want":1,"last":true}` + "\n" + `{"op":"deadlock","want":2}` + "\n" + `{"op":"stall"}`)
	f.Add(`{"op":"borrow","refused":true,"free":3}` + "\n" + `{"op":"holders","text":"\u001b"}` + "\n" + `{"op":"trim","bytes":-1}`)
	const budget, size = 8 * mib, 4096
	f.Fuzz(func(t *testing.T, lines string) {
		r := newBudgetRig(t, budget)
		a := r.tenantOn(r.Dev, MemberConfig{Name: "a", Evict: func(int) {}})
		weights := a.load(size, 1)
		for line := range strings.Lines(lines + "\n" + `{"op":"room","limit":8388608}`) {
			if m, err := receiveBudgetMessage(bytes.NewReader(framed(line))); err == nil {
				if m.Op == opGrant || m.Op == opBorrow {
					m.Bytes = 0 // A member believes its keeper's grants.
				}
				a.obey(a.keeper, m)
			}
		}
		defer a.begin()()
		a.Holds(weights, testkit.Noise(size, 1))
		testkit.Eventually(t, "the two agree on the grant", func() bool {
			held := r.statusOf("a").Held
			return held == a.grant.Bytes() && held >= a.Budget().Reserved()
		})
	})
}

// Whatever the file holds, the keeper starts, and leaves a file that tells the next one the same.
func FuzzListOfMembers(f *testing.F) {
	f.Add(`[{"token":"t","name":"a","pid":1,"birth":"","bytes":50},{"token":"u","name":"\u001b","bytes":70}]`)
	f.Add(`[{"name":"","bytes":1},{"name":"ended","pid":-1,"birth":"1","bytes":1},{"name":"a","bytes":-1},{"name":"a","bytes":9223372036854775807}]`)
	f.Add("[" + strings.Repeat(`{"name":"a","bytes":1},`, maxRollEntries) + "{}]")
	f.Add(`[{"name":"a","bytes":1,"clients":[{"pid":-1},{"pid":1,"birth":"x"}]},{"name":"b","bytes":1,"clients":[]}]`)
	socket := socketPath(f)
	f.Fuzz(func(t *testing.T, list string) {
		must.Do(os.WriteFile(socket+".members", []byte(list), 0o600))
		first, held := newTestKeeper(t, socket).statusNow(), 0
		for _, m := range first.Members {
			if held += m.Held; m.Held <= 0 || held <= 0 || m.State != "lost" || checkMemberName(m.Name) != nil {
				t.Errorf("it has the member %+v", m)
			}
		}
		if next := newTestKeeper(t, socket).statusNow(); held != first.Held || !reflect.DeepEqual(first, next) {
			t.Errorf("one keeper has %+v, and the next %+v", first, next)
		}
	})
}

// No request of a client changes the model, or leaves a lease or a client behind.
func FuzzOwnerHearsClient(f *testing.F) {
	f.Add(`{"op":"hello","version":1,"model":"a"}
{"op":"take","all":true,"describe":true}
{"op":"watch","generation":1}
{"op":"release","leases":[1]}
{"op":"status"}
{"op":"reload","model":"a","path":"/"}`)
	f.Add(`{"op":"hello","version":1,"member":true}
{"op":"join","token":"t","name":"a","total":1}
{"op":"want","want":1,"total":99999999}`)
	f.Fuzz(func(t *testing.T, lines string) {
		if len(lines) > maxHello {
			t.Skip("the socket might not hold it")
		}
		r := newSharer(t, withTestBudget(8*mib))
		generation := r.offerModel("a", 2, 7)
		l := must.Get(dial(r.Ctx, r.path))
		defer l.Close()
		var all []byte
		for line := range strings.Lines(lines) {
			all = append(all, framed(line)...)
		}
		_, _ = l.Write(all) // The owner may hang up at any point.
		_ = l.CloseWrite()
		r.OK(l.SetReadDeadline(time.Now().Add(timeout)))
		for {
			f, err := l.receiveReply()
			if errors.Is(err, os.ErrDeadlineExceeded) {
				t.Fatal("the owner has not ended the connection")
			} else if err != nil {
				break
			}
			closeAll(f.files)
		}
		r.awaitStats(Stats{})
		status := r.server.status()
		if want := []control.ModelStatus{{Name: "a", State: control.Loaded, Generation: generation, Tensors: 2, Bytes: 2}}; !slices.Equal(status.Models, want) || len(status.Members) > 0 {
			t.Errorf("the status is %+v", status)
		}
	})
}

// The lines answer each kind of request. They bring no descriptor, so no call may come by any memory.
func FuzzClientHearsOwner(f *testing.F) {
	f.Add(`{"more":true,"generation":3,"config":"e30K","metadata":{"a":"b"}}` + "\n" + `{"tensors":[{"name":"e","dtype":"uint8","shape":[0],"lease":1}]}`)
	f.Add(`{"more":true}` + "\n" + `{"generation":2,"chunks":[{"id":2,"size":4096}],"tensors":[{"name":"w","dtype":"uint8","shape":[1],"size":1,"chunk":2}]}`)
	f.Add(`{"more":true,"status":{"models":[{"name":"a"}]}}` + "\n" + `{"generation":9,"status":{"members":null}}`)
	f.Add(`{"error":{"code":"no-room"}}`)
	f.Fuzz(func(t *testing.T, lines string) {
		r := newSharer(t)
		path := socketPath(t)
		listener := must.Get(net.Listen("unix", path))
		defer listener.Close()
		go func() {
			for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
				l := link{conn.(*net.UnixConn), timeout}
				_, _ = l.receiveRequest() // The client may hang up at any point.
				_ = l.send(r.server.greeting())
				_, _ = l.receiveRequest()
				for line := range strings.Lines(lines) {
					_, _ = l.Write(framed(line))
				}
				l.Close()
			}
		}()
		withClient := func(use func(*Client) error) {
			client := must.Get(Attach(r.Ctx, r.Dev, path))
			defer client.Close()
			if err := use(client); errors.Is(err, context.DeadlineExceeded) {
				t.Error(err)
			}
		}
		withClient(func(client *Client) error {
			m, err := client.TakeModel(r.Ctx)
			for name, tensor := range m.Tensors {
				if err != nil || tensor.Buffer().Len() > 0 {
					t.Errorf("it has taken %q, with the error %v", name, err)
				}
			}
			return err
		})
		withClient(func(client *Client) error {
			generation, err := client.WaitForNewer(r.Ctx, 2)
			if (err == nil) != (generation > 2) {
				t.Errorf("it got the generation %d, and the error %v", generation, err)
			}
			return err
		})
		if status, err := control.Ask(r.Ctx, path, control.Request{Op: control.OpStatus}, timeout); err == nil && (status.Models == nil || status.Members == nil) {
			t.Errorf("%+v would have a null in its JSON", status)
		}
	})
}
