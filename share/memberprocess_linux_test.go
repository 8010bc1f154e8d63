package share

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/sys/unixsock"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/internal/testutil/testkit"
)

// Two of these models do not fit together.
const modelSize, oneModel = 10 * mib, 16 * mib

func init() {
	roles["member"], roles["keeper"], roles["joiner"], roles["slow to exit"] = beMember, beKeeper, tryToJoin, exitSlowly
	if os.Getenv(roleVariable) == "slow to exit" {
		runtime.LockOSThread() // to the first thread
	}
}

// exitSlowly looks like a killed process of which one thread is still in the GPU's driver.
func exitSlowly(ctx context.Context, path string) {
	l, _, err := connect(ctx, path)
	must.Do(err)
	ask(l, request{Op: opJoin, Token: "t", Name: "child", Total: modelSize})
	go func() {
		for !unixsock.Exiting(os.Getpid()) {
			time.Sleep(time.Millisecond)
		}
		l.Close()
		awaitDeath()
	}()
	_, _, _ = syscall.Syscall(syscall.SYS_EXIT, 0, 0, 0) // It ends this thread alone.
}

func beKeeper(_ context.Context, path string) {
	must.Get(Listen(must.Get(gpumem.Open("")), path, withTestBudget(oneModel)))
	fmt.Println("ready")
	awaitDeath()
}

func tryToJoin(ctx context.Context, path string) {
	_, err := Join(ctx, must.Get(gpumem.Open("")), path, MemberConfig{})
	fmt.Println("error:", err)
}

// beMember obeys lines. After "halt METHOD N" it stops itself at the Nth such call of the driver.
func beMember(ctx context.Context, path string) {
	dev, driver, err := testdev.OpenWrapped("")
	must.Do(err)
	m, s := must.Get(Join(ctx, dev, path, MemberConfig{Name: "child"})), must.Get(dev.NewStream())
	pool := must.Get(dev.NewAllocator(gpumem.AllocatorConfig{Budget: m.Budget(), MaxWait: timeout}))
	var model gpumem.Buffer
	var end func()
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); fmt.Println("done") {
		switch words := strings.Fields(lines.Text()); words[0] {
		case "begin":
			_, end, err = m.BeginTurn(ctx)
			must.Do(err)
		case "end":
			end()
		case "load":
			model = must.Get(pool.Alloc(s, modelSize))
			must.Do(model.Fill(s, 9))
		case "check":
			if strings.Count(string(must.Get(testdev.ReadAll(ctx, s, model))), "\x09") != modelSize {
				panic("the model has other bytes")
			}
		case "halt":
			var calls atomic.Int32
			driver.FailWhen(func(method string) error {
				if method == words[1] && strconv.Itoa(int(calls.Add(1))) == words[2] {
					runtime.LockOSThread() // Another thread would take the signal too late.
					defer runtime.UnlockOSThread()
					must.Do(syscall.Tgkill(os.Getpid(), syscall.Gettid(), syscall.SIGSTOP))
				}
				return nil
			})
		case "fork": // as a DataLoader does, whose worker then has the connection too
			m.mu.Lock()
			heir := exec.Command("cat")
			must.Do(must.Get(m.keeper.SyscallConn()).Control(func(fd uintptr) {
				heir.ExtraFiles = []*os.File{os.NewFile(uintptr(must.Get(syscall.Dup(int(fd)))), "")}
			}))
			m.mu.Unlock()
			heir.Stdin = os.NewFile(3, "lifeline")
			must.Do(heir.Start())
		}
	}
}

// puppet is a child that takes orders.
type puppet struct {
	*child
	input      io.Writer
	unanswered int
}

func (r *budgetRig) puppet(role string) *puppet {
	cmd := exec.CommandContext(r.Ctx, "/proc/self/exe", r.path)
	lifeline, keep, err := os.Pipe() // ends what the child starts
	r.OK(err)
	defer lifeline.Close()
	cmd.Env, cmd.Stderr, cmd.ExtraFiles = append(os.Environ(), roleVariable+"="+role), os.Stderr, []*os.File{lifeline}
	p := &puppet{input: must.Get(cmd.StdinPipe())}
	p.child = &child{&sharer{Rig: r.Rig}, cmd, bufio.NewReader(must.Get(cmd.StdoutPipe()))}
	r.OK(cmd.Start())
	r.Cleanup(func() { p.kill(); keep.Close() })
	return p
}

func (p *puppet) order(line string) {
	must.Get(fmt.Fprintln(p.input, line))
	p.unanswered++
}

func (p *puppet) do(lines ...string) *puppet {
	p.r.Helper()
	for _, line := range lines {
		p.order(line)
	}
	for ; p.unanswered > 0; p.unanswered-- {
		p.expect("done")
	}
	return p
}

func (p *puppet) signal(s syscall.Signal) { p.r.OK(p.cmd.Process.Signal(s)) }

func (p *puppet) stop() {
	p.signal(syscall.SIGSTOP)
	p.awaitStop()
}

func (p *puppet) awaitStop() {
	var status syscall.WaitStatus
	if _, err := syscall.Wait4(p.cmd.Process.Pid, &status, syscall.WUNTRACED, nil); err != nil || !status.Stopped() {
		p.r.Fatalf("the child did not stop: %v, %v", status, err)
	}
}

func (t *tenant) fillInTurn(value byte) gpumem.Buffer {
	defer t.begin()()
	b := t.alloc(modelSize)
	t.OK(b.Fill(t.S, value))
	return b
}

func (t *tenant) wantFilledInTurn(b gpumem.Buffer, value byte) {
	t.Helper()
	defer t.begin()()
	(&sharer{Rig: t.Rig}).wantFilled(t.S, b, value)
}

// Each step stops the child while it has memory that the survivor needs, and returns the survivor's wait.
var haltingSteps = map[string]func(r *budgetRig, p *puppet, survivor *tenant) <-chan error{
	"idle": func(r *budgetRig, p *puppet, survivor *tenant) <-chan error {
		p.stop()
		return survivor.turnLater(r.Ctx)
	},
	"in a turn": func(r *budgetRig, p *puppet, survivor *tenant) <-chan error {
		p.do("begin")
		waiter := survivor.turnLater(r.Ctx)
		r.awaitWaiting("survivor")
		p.stop()
		p.order("end")
		return waiter
	},
	"before its first piece": func(r *budgetRig, p *puppet, survivor *tenant) <-chan error {
		defer p.do("halt Unmap 1").awaitStop()
		return survivor.turnLater(r.Ctx)
	},
	"with a piece half released": func(r *budgetRig, p *puppet, survivor *tenant) <-chan error {
		defer p.do("halt ReleasePage 2").awaitStop()
		return survivor.turnLater(r.Ctx)
	},
	"waking": func(r *budgetRig, p *puppet, survivor *tenant) <-chan error {
		survivor.begin()()
		p.do("halt Map 2").order("begin")
		p.order("end")
		p.awaitStop()
		return survivor.turnLater(r.Ctx)
	},
}

func TestAMemberIsStoppedOrKilledAtEveryStep(t *testing.T) {
	for step, halt := range haltingSteps {
		for _, fate := range []string{"killed", "continued"} {
			t.Run(step+", "+fate, func(t *testing.T) {
				if testdev.OnGPU && (fate == "continued" || step != "waking" && step != "before its first piece") {
					t.Skip("a process is slow to start on a GPU, and the host device has all the steps")
				}
				t.Parallel()
				r := newBudgetRig(t, oneModel, impatient)
				survivor := r.tenant(MemberConfig{Name: "survivor"})
				model := survivor.fillInTurn(5)
				p := r.puppet("member").do("begin", "load", "end")
				r.awaitState("survivor", "asleep")
				waiter := halt(r, p, survivor)
				r.awaitState("child", "not-answering")
				r.awaitEvent("not answering.* member=child")
				r.stillWaiting(waiter)
				late := r.tenant(MemberConfig{})
				_, err := late.newPool(grace).Alloc(late.S, modelSize)
				r.Fails(err, gpumem.ErrOutOfMemory, `"child" holds`, "not-answering")
				if held := r.server.BudgetStatus().Held; held > oneModel {
					t.Errorf("%d bytes are held", held)
				}
				if fate == "killed" {
					p.signal(syscall.SIGKILL)
					r.awaitState("child", "")
				} else {
					p.signal(syscall.SIGCONT)
				}
				r.OK(<-waiter)
				survivor.wantFilledInTurn(model, 5)
				if fate == "continued" {
					p.do("begin", "check", "end")
				}
			})
		}
	}
}

func TestAKilledMembersShareReturnsThoughItsChildHasTheConnection(t *testing.T) {
	inParallelOnHost(t)
	r := newBudgetRig(t, oneModel)
	p := r.puppet("member").do("load", "fork")
	waiter := r.tenant(MemberConfig{Name: "waiter"}).allocLater(r.Ctx, modelSize)
	r.awaitWaiting("waiter")
	p.kill()
	r.OK(<-waiter)
}

func TestAMemberKeepsItsShareForAsLongAsItTakesToExit(t *testing.T) {
	inParallelOnHost(t)
	r := newBudgetRig(t, oneModel, func(s *budgetSettings) { s.absence = 0 })
	p := r.puppet("slow to exit")
	r.awaitState("child", "lost")
	waiter := r.tenant(MemberConfig{Name: "waiter"}).allocLater(r.Ctx, modelSize)
	r.awaitWaiting("waiter")
	r.stillWaiting(waiter)
	p.signal(syscall.SIGKILL)
	r.OK(<-waiter)
	if unixsock.Exiting(p.cmd.Process.Pid) || unixsock.Exiting(os.Getpid()) {
		t.Error("a process that has ended, or one that runs, is taken to be exiting")
	}
}

func TestTheKeeperIsKilledAndTheNextKeepsAStoppedMembersShare(t *testing.T) {
	inParallelOnHost(t)
	r := newIdleBudgetRig(t)
	keeper := r.puppet("keeper")
	keeper.expect("ready")
	stopped := r.puppet("member").do("load")
	a := r.tenant(MemberConfig{Name: "a"})
	held := a.alloc(2 * mib)
	stopped.stop()
	keeper.kill()

	a.Free(held)
	end := a.begin()
	a.Free(a.alloc(mib))
	_, err := a.newPool(grace).Alloc(a.S, modelSize)
	r.Fails(err, gpumem.ErrOutOfMemory, "keeper has gone")
	waiter := a.allocLater(r.Ctx, modelSize)

	r.listen(oneModel, func(s *budgetSettings) { s.absence = 0 })
	r.awaitState("a", "in-turn")
	r.awaitWaiting("a")
	r.stillWaiting(waiter)
	if got := r.statusOf("child"); got.State != "lost" || got.Held < modelSize || got.PID != stopped.cmd.Process.Pid {
		t.Fatalf("the stopped member is %+v", got)
	}
	r.OK(r.server.Close())
	r.listen(oneModel)
	stopped.signal(syscall.SIGCONT)
	r.awaitState("child", "running")
	r.stillWaiting(waiter)
	stopped.do("check").kill()
	r.OK(<-waiter)
	end()
	r.OK(a.pool.Close(), a.Close())
	testkit.Eventually(t, "the roll is gone", func() bool { return len(must.Get(os.ReadDir(filepath.Dir(r.path)))) == 1 })
}

func TestAStoppedMemberKeepsNobodyFromFreeMemory(t *testing.T) {
	for _, state := range []string{"not-answering", "lost"} {
		t.Run(state, func(t *testing.T) {
			inParallelOnHost(t)
			r := newBudgetRig(t, oneModel, impatient)
			stopped := r.puppet("member").do("load")
			if stopped.stop(); state == "lost" {
				r.OK(r.server.Close())
				r.listen(oneModel)
			}
			r.awaitState("child", state)
			big := r.tenant(MemberConfig{Name: "big"}).allocLater(r.Ctx, modelSize)
			r.awaitWaiting("big")
			r.OK(<-r.tenant(MemberConfig{Name: "small"}).allocLater(r.Within(time.Second).Ctx, 2*mib))
			stopped.kill()
			r.OK(<-big)
		})
	}
}

func TestANewKeeperWaitsForReportsEvenWithNoRoll(t *testing.T) {
	inParallelOnHost(t)
	r := newBudgetRig(t, oneModel)
	r.tenant(MemberConfig{Name: "old"}).alloc(modelSize)
	r.OK(r.server.Close(), os.WriteFile(r.path+".members", []byte("[{"), 0o600))
	r.listen(oneModel, func(s *budgetSettings) { s.timing.Grace = time.Hour })
	r.stillWaiting(r.tenant(MemberConfig{Name: "new"}).allocLater(r.Within(time.Second).Ctx, 2*mib))
	testkit.Eventually(t, "the old member has reported", func() bool { return r.statusOf("old").Held >= modelSize })
	r.awaitEvent("could not read the list")
}

func TestTheKeeperIsStoppedOrKilledDuringASwitch(t *testing.T) {
	for _, fate := range []string{"killed", "continued"} {
		t.Run(fate, func(t *testing.T) {
			if testdev.OnGPU && fate == "continued" {
				t.Skip("a process is slow to start on a GPU")
			}
			r := newIdleBudgetRig(t)
			keeper := r.puppet("keeper")
			keeper.expect("ready")
			waker := r.tenant(MemberConfig{Name: "waker"})
			sleeper, driver := r.watchedTenant("sleeper")
			first, second := waker.fillInTurn(1), sleeper.fillInTurn(2)
			begun, halted := make(chan struct{}), make(chan struct{})
			var calls atomic.Int32
			driver.FailWhen(func(method string) error {
				if method == "Unmap" && calls.Add(1) == 1 {
					close(begun)
					<-halted
				}
				return nil
			})
			waiter := waker.turnLater(r.Ctx)
			<-begun
			keeper.stop()
			close(halted)

			sleeper.setPatience(grace)
			_, err := sleeper.newPool(grace).Alloc(sleeper.S, 14*mib)
			r.Fails(err, gpumem.ErrOutOfMemory, "keeper is not answering")
			r.stillWaiting(waiter)
			if fate == "killed" {
				keeper.kill()
				r.listen(oneModel)
			} else {
				keeper.signal(syscall.SIGCONT)
			}
			r.OK(<-waiter)
			sleeper.wantFilledInTurn(second, 2)
			waker.wantFilledInTurn(first, 1)
		})
	}
}

func TestTheSharingRulesDecideWhoMayJoin(t *testing.T) {
	r := newIdleSharer(t)
	user := r.unprivileged()
	if user == nil || !r.OnHost() {
		t.Skip("it needs root, and the host device")
	}
	for allowed, want := range map[int]string{nobody + 1: "does not let user", nobody: "error: <nil>"} {
		server := must.Get(Listen(r.Dev, r.path, withTestBudget(oneModel), WithUsers(allowed)))
		r.startAs(user, "joiner", r.path).expect(want)
		r.OK(server.Close())
	}
}
