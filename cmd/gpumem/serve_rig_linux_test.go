package main

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/control"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/internal/testutil/testkit"
	"github.com/gpumem/gpumem/internal/testutil/testmodel"
	"github.com/gpumem/gpumem/share"
)

const roleVariable = "GPUMEM_TEST_ROLE"

// TestMain lets the test binary be the command, a client or a member in another process, so the race detector covers those too.
func TestMain(m *testing.M) {
	switch os.Getenv(roleVariable) {
	case "command":
		main()
	case "client":
		beAClient(os.Args[1], os.Args[2], os.Args[3])
	case "member":
		beAMember(os.Args[1], os.Args[2], os.Args[3])
	default:
		os.Exit(m.Run())
	}
}

// beAClient attaches, takes and waits for a newer generation. It says so and stays where it is once it gets to lastStep.
func beAClient(socket, model, lastStep string) {
	ctx := context.Background()
	reach := func(step string) {
		if step == lastStep {
			fmt.Println(step)
			_, _ = io.Copy(io.Discard, os.Stdin)
			os.Exit(0)
		}
	}
	client := must.Get(share.AttachWith(ctx, must.Get(gpumem.Open("")), socket, share.WithModel(model)))
	reach("attached")
	taken := must.Get(client.TakeModel(ctx))
	reach("holding")
	go func() { _, _ = client.WaitForNewer(ctx, taken.Generation) }()
	must.Get(client.List(ctx))
	reach("watching")
}

// serving is a folder for models and a socket, which is also the working folder.
type serving struct {
	testdev.Rig
	t      *testing.T
	socket string
}

func newServing(t *testing.T) serving {
	folder := must.Get(os.MkdirTemp("", "serve"))
	t.Cleanup(func() { os.RemoveAll(folder) })
	must.Do(os.Chmod(folder, 0o755)) // for another user
	t.Chdir(folder)
	return serving{testdev.NewRig(t), t, filepath.Join(folder, "s")}
}

// model writes a model of one page, and returns NAME=PATH.
func (s serving) model(name string, value byte) string { return s.modelOf(name, 1, value) }

func (s serving) modelOf(name string, pages int, value byte) string {
	return name + "=" + must.Get(filepath.Abs(testmodel.Write(name, pages, value)))
}

type process struct {
	*exec.Cmd
	t      *testing.T
	stdin  io.Writer
	stdout *bufio.Reader
	stderr strings.Builder
}

func (s serving) prepare(role string, args ...string) *process {
	p := &process{Cmd: exec.CommandContext(s.Ctx, "/proc/self/exe", args...), t: s.t}
	p.Env, p.Stderr, p.Dir = append(os.Environ(), roleVariable+"="+role, "GORACE=atexit_sleep_ms=0"), &p.stderr, "/"
	p.stdin = must.Get(p.StdinPipe())
	p.stdout = bufio.NewReader(must.Get(p.StdoutPipe()))
	return p
}

func (p *process) start() *process {
	must.Do(p.Start())
	p.t.Cleanup(func() {
		if p.end(syscall.SIGKILL); strings.Contains(p.stderr.String(), "DATA RACE") || p.t.Failed() {
			p.t.Errorf("%q printed:\n%s", p.Args[1:], &p.stderr)
		}
	})
	return p
}

func (s serving) serve(args ...string) *process {
	return s.prepare("command", append([]string{"serve", "--socket", s.socket}, args...)...).start()
}

func (p *process) expect(text string) *process {
	p.t.Helper()
	if line, err := p.stdout.ReadString('\n'); !strings.Contains(line, text) {
		p.t.Fatalf("got the line %q (%v), want %q", line, err, text)
	}
	return p
}

// stop returns once the process has stopped.
func (p *process) stop() {
	must.Do(p.Process.Signal(syscall.SIGSTOP))
	var status syscall.WaitStatus
	must.Get(syscall.Wait4(p.Process.Pid, &status, syscall.WUNTRACED, nil))
}

// end sends the signal, unless that is 0, and returns the exit status.
func (p *process) end(signal syscall.Signal) int {
	_ = p.Process.Signal(signal) // It may have ended already.
	_ = p.Wait()
	return p.ProcessState.ExitCode()
}

// ask runs a command against the server, and wants the exit status and words in its output.
func (s serving) ask(wantStatus int, words string, command string, args ...string) string {
	s.Helper()
	status, stdout, stderr := call(s.t, append([]string{command, "--socket", s.socket}, args...)...)
	if status != wantStatus || !strings.Contains(stdout+stderr, words) {
		s.Fatalf("%s %q: status %d, %q and %q; want %d and %q", command, args, status, stdout, stderr, wantStatus, words)
	}
	return stdout + stderr
}

func (s serving) status() control.Status {
	return callJSON[control.Status](s.t, "status", "--socket", s.socket)
}

// reaches waits until the model has that state and so many clients.
func (s serving) reaches(name, state string, clients int) {
	s.Helper()
	testkit.Eventually(s, fmt.Sprintf("%s is %s with %d clients", name, state, clients), func() bool {
		for _, m := range s.status().Models {
			if m.Name == name {
				return m.State == state && m.Clients == clients
			}
		}
		return false
	})
}

func (s serving) attach(model string) *share.Client {
	return must.Get(share.AttachWith(s.Ctx, s.Dev, s.socket, share.WithModel(model)))
}

func (s serving) take(client *share.Client, value byte) (share.Model, error) {
	m, err := client.TakeModel(s.Ctx)
	if err == nil {
		err = testmodel.Check(s.Ctx, s.S, m, value)
	}
	return m, err
}

// serves checks that a new client gets the model that holds value.
func (s serving) serves(model string, value byte) {
	s.Helper()
	client := s.attach(model)
	defer client.Close()
	_, err := s.take(client, value)
	s.OK(err)
}

func inBackground(work func() error) (outcome func() error) {
	done := make(chan error, 1)
	go func() { done <- work() }()
	return func() error { return <-done }
}
