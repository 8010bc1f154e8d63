package main

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/control"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/internal/testutil/testkit"
	"github.com/gpumem/gpumem/internal/testutil/testmodel"
	"github.com/gpumem/gpumem/share"
)

// beAMember has so many pages of noise. For each line "begin" it begins a turn, checks them and says "in", and for "end"
// it ends the turn and says "out".
func beAMember(socket, name, pages string) {
	ctx, dev, size := context.Background(), must.Get(gpumem.Open("")), must.Get(strconv.Atoi(pages))*testmodel.Page
	member := must.Get(share.Join(ctx, dev, socket, share.MemberConfig{Name: name, TurnSize: size}))
	pool := must.Get(dev.NewAllocator(gpumem.AllocatorConfig{Budget: member.Budget(), PageSize: testmodel.Page}))
	s, noise := must.Get(dev.NewStream()), testkit.Noise(size, os.Getpid())
	var held gpumem.Buffer
	for lines, first := bufio.NewScanner(os.Stdin), true; lines.Scan(); first = false {
		_, end, err := member.BeginTurn(ctx)
		must.Do(err)
		if first {
			held = must.Get(pool.Alloc(s, size))
			must.Do(gpumem.Upload(ctx, s, testdev.AsBytes(held), noise))
		}
		must.Do(testkit.Compare(must.Get(testdev.ReadAll(ctx, s, held)), noise))
		fmt.Println("in")
		lines.Scan()
		end()
		fmt.Println("out")
	}
}

func (s serving) member(name string, pages int) *process {
	return s.prepare("member", s.socket, name, strconv.Itoa(pages)).start()
}

func (p *process) tell(line string) *process {
	must.Get(fmt.Fprintln(p.stdin, line))
	return p
}

func (p *process) beginTurn() *process { return p.tell("begin").expect("in") }

func (p *process) endTurn() *process { return p.tell("end").expect("out") }

// shows waits until status has the process as a member in that state, holding and wanting so many pages.
func (s serving) shows(p *process, state string, held, wanted int) {
	s.Helper()
	want := control.MemberStatus{Name: p.Args[2], PID: p.Process.Pid, State: state, HeldBytes: held * testmodel.Page, WantedBytes: wanted * testmodel.Page}
	testkit.Eventually(s, fmt.Sprintf("status has %+v", want), func() bool { return slices.Contains(s.status().Members, want) })
}

func (s serving) wantText(text string, parts ...string) {
	s.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			s.Errorf("%q is missing from:\n%s", part, text)
		}
	}
}

// The test counts for itself the pages that are certainly on the device: a member's in its turn, and a model's with a client.
func TestModelsAndMembersNeverPassTheBudget(t *testing.T) {
	const budget, rounds = 4, 8
	s := newServing(t)
	s.serve("--budget", "8MiB", s.modelOf("a", 2, 1), s.modelOf("b", 3, 2)).
		expect("serving 2 models, 10.0 MiB, and a budget of 8.0 MiB, on ")
	var mu sync.Mutex
	inUse := 0
	use := func(pages int) {
		mu.Lock()
		defer mu.Unlock()
		if inUse += pages; inUse > budget {
			t.Errorf("%d pages are in use", inUse)
		}
	}
	hold := func(pages int) {
		use(pages)
		defer use(-pages)
		status, err := control.Ask(s.Ctx, s.socket, control.Request{Op: control.OpStatus}, time.Minute)
		if err != nil || status.HeldBytes > budget*testmodel.Page || status.HeldBytes < pages*testmodel.Page {
			t.Errorf("with %d pages in use, the status is %+v (%v)", pages, status, err)
		}
	}
	var users sync.WaitGroup
	for pages, name := range map[int]string{2: "a", 3: "b"} {
		member := s.member("beside "+name, pages)
		users.Go(func() {
			for range rounds {
				member.beginTurn()
				hold(pages)
				member.endTurn()
			}
		})
		users.Go(func() {
			for range rounds {
				client := s.attach(name)
				if _, err := s.take(client, byte(pages-1)); err != nil {
					t.Error(err)
				} else {
					hold(pages)
				}
				must.Do(client.Close())
			}
		})
	}
	users.Wait()
}

func TestAnIdleModelIsUnloadedForAMember(t *testing.T) {
	s := newServing(t)
	server := s.serve("--budget", "8MiB", s.model("a", 1)).expect("serving")
	s.serves("a", 1)
	member := s.member("large", 4).beginTurn()
	s.reaches("a", control.Unloaded, 0)
	member.endTurn()
	s.serves("a", 1)
	s.shows(member, "asleep", 0, 0)
	server.end(syscall.SIGTERM)
	s.wantText(server.stderr.String(), `"unloading to make room" model=a`)
}

func TestANewServerKeepsTheSharesOfAKilledOnesMembers(t *testing.T) {
	s := newServing(t)
	args := []string{"--budget", "8MiB", s.model("a", 1)}
	server := s.serve(args...).expect("serving")
	sleeper := s.member("sleeper", 3).beginTurn().endTurn()
	busy, stopped := s.member("busy", 2).beginTurn(), s.member("stopped", 2).beginTurn()
	stopped.stop()
	server.end(syscall.SIGKILL)
	busy.endTurn().beginTurn()

	s.serve(args...).expect("serving")
	s.shows(sleeper, "asleep", 0, 0)
	s.shows(busy, "in-turn", 2, 0)
	s.shows(stopped, "lost", 2, 0)
	client := s.attach("a")
	outcome := inBackground(func() error {
		_, err := s.take(client, 1)
		return err
	})
	s.reaches("a", control.Waiting, 1)
	stopped.end(syscall.SIGKILL)
	s.OK(outcome(), client.Close())
	busy.endTurn()
	sleeper.beginTurn()
}

func TestANewServerCountsTheModelThatAClientStillMaps(t *testing.T) {
	for _, signal := range []syscall.Signal{syscall.SIGTERM, syscall.SIGKILL} {
		s := newServing(t)
		args := []string{"--budget", "8MiB", s.modelOf("a", 3, 1)}
		server := s.serve(args...).expect("serving")
		client := s.prepare("client", s.socket, "a", "holding").start().expect("holding")
		server.end(signal)

		s.serve(args...).expect("serving")
		waiter := s.member("waiter", 2).tell("begin")
		s.shows(waiter, "waking", 0, 2)
		want := control.MemberStatus{Name: "clients of model a", PID: client.Process.Pid, State: "lost", HeldBytes: 3 * testmodel.Page}
		if status := s.status(); !slices.Contains(status.Members, want) || status.HeldBytes != want.HeldBytes {
			t.Fatalf("after %v the status is %+v", signal, status)
		}
		client.end(syscall.SIGKILL)
		waiter.expect("in")
	}
}

func TestAStoppedMemberIsNamedEverywhere(t *testing.T) {
	s := newServing(t)
	server := s.serve("--budget", "8MiB", "--http", "127.0.0.1:0").expect("serving a budget of 8.0 MiB, on ")
	url := regexp.MustCompile(`http://\S+`).FindString(must.Get(server.stdout.ReadString('\n')))
	const name, shown = "<i>\x1b[2J\nx", `<i>\x1b[2J\nx`
	stopped := s.member(name, 3).beginTurn()
	stopped.stop()
	waiter := s.member("waiter", 2).tell("begin")
	s.shows(stopped, "not-answering", 3, 0)
	s.shows(waiter, "waking", 0, 2)

	table := s.ask(0, "3 members, holding 6.0 MiB of a budget of 8.0 MiB", "status")
	metrics, page, asJSON := s.get(url+"metrics"), s.get(url), s.ask(0, `\u001b[2J\nx`, "status", "--json")
	s.wantText(strings.Join(strings.Fields(table), " "),
		fmt.Sprint(shown, " ", stopped.Process.Pid, " not-answering 6.0 MiB - -"), fmt.Sprint("waiter ", waiter.Process.Pid, " waking 0 B - 4.0 MiB"))
	s.wantText(metrics, `member="<i>\\x1b[2J\\nx",state="not-answering"} 1`, `member="waiter"} 4.194304e+06`, "gpumem_allocations_total")
	s.wantText(page, `&lt;i&gt;\x1b[2J\nx`, "not-answering")

	must.Do(stopped.Process.Signal(syscall.SIGCONT))
	stopped.endTurn()
	waiter.expect("in")
	s.shows(stopped, "asleep", 0, 0)
	server.end(syscall.SIGTERM)
	log := server.stderr.String()
	s.wantText(log, "a member has joined", "a member waits for memory", "a member is not answering", "member="+shown, "a member is asleep")
	if all := table + metrics + page + asJSON + log; strings.Contains(all, "\x1b") {
		t.Errorf("an escape got through:\n%q", all)
	}
}

func (s serving) get(url string) string {
	response := must.Get(http.DefaultClient.Do(must.Get(http.NewRequestWithContext(s.Ctx, http.MethodGet, url, nil))))
	defer response.Body.Close()
	return string(must.Get(io.ReadAll(response.Body)))
}

func TestSIGTERMWithMembersIsClean(t *testing.T) {
	s := newServing(t)
	server := s.serve("--budget", "8MiB", s.model("a", 1), s.modelOf("big", 4, 2)).expect("serving")
	s.serves("a", 1)
	busy, waiter := s.member("busy", 3).beginTurn(), s.member("waiter", 3).tell("begin")
	s.shows(waiter, "waking", 0, 3)
	client := s.attach("big")
	outcome := inBackground(func() error {
		_, err := s.take(client, 2)
		return err
	})
	s.reaches("big", control.Waiting, 1)

	if status := server.end(syscall.SIGTERM); status != 0 || strings.Contains(server.stderr.String(), "lost the budget's keeper") {
		t.Errorf("the exit status is %d, or the models' member did not leave first", status)
	}
	if _, err := os.Lstat(s.socket); err == nil || outcome() == nil {
		t.Error("the socket is still there, or the client got a model that had no room")
	}
	busy.endTurn().beginTurn().endTurn()
	server = s.serve("--budget", "8MiB", s.model("a", 1)).expect("serving")
	waiter.expect("in")

	kept := must.Get(s.take(s.attach("a"), 1))
	if status := server.end(syscall.SIGTERM); status != 0 {
		t.Errorf("with a client that holds a model, the exit status is %d", status)
	}
	s.OK(testmodel.Check(s.Ctx, s.S, kept, 1))
}

func TestBadBudgetsAndAddresses(t *testing.T) {
	s := newServing(t)
	s.ask(exitUsage, "--budget is 0", "serve", "--budget", "0")
	s.ask(exitUsage, "not a size", "serve", "--budget", "half")
	s.ask(exitFailure, "less than one page", "serve", "--budget", "60")
	s.ask(exitFailure, "more than the device's", "serve", "--budget", "1EiB")
	s.ask(exitFailure, "the budget is 2.0 MiB", "serve", "--budget", "2MiB", testmodel.Write("big", 2, 1))
	s.ask(exitFailure, "missing port", "serve", "--http", "9400")
	taken := must.Get(new(net.ListenConfig).Listen(s.Ctx, "tcp", "127.0.0.1:0"))
	defer taken.Close()
	s.ask(exitFailure, "in use", "serve", "--http", taken.Addr().String())

	s.serve().expect("serving")
	s.ask(0, `"members": []`, "status", "--json")
}
