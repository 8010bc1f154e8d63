package share

import (
	"bufio"
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/kernels"
	"github.com/gpumem/gpumem/internal/ops"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
)

const (
	roleVariable = "SHARE_TEST_ROLE"
	nobody       = 65534
	manyTensors  = 10_000
	scribbleSize = 4096
)

// roles are what the test binary does as another process. Each prints lines for the test to read.
var roles = map[string]func(ctx context.Context, arg string){
	"worker": work, "owner": own, "reader": readAll, "hoarder": hoard, "knocker": knock, "opener": openHandle,
	"scribbler": scribble, "lingerer": linger,
}

func TestMain(m *testing.M) {
	role := roles[os.Getenv(roleVariable)]
	if role == nil {
		os.Exit(m.Run())
	}
	// As in an ordinary container: few descriptors, and no reaching into another process for its own.
	must.Do(syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: 1024, Max: 1024}))
	if os.Geteuid() == nobody {
		must.Do(unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0))
	}
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	role(ctx, os.Args[1])
}

func awaitDeath() { _, _ = io.Copy(io.Discard, os.Stdin) }

func join(ctx context.Context, path string) (*Client, *gpumem.Stream) {
	dev := must.Get(gpumem.Open(must.Get(FindDevice(ctx, path))))
	return must.Get(Attach(ctx, dev, path)), must.Get(dev.NewStream())
}

// work copies "in" to "out" three times, each at the owner's signal.
func work(ctx context.Context, path string) {
	client, s := join(ctx, path)
	tensors, channel := must.Get(client.TakeAll(ctx)), must.Get(client.OpenChannel(ctx, "batches"))
	for range 3 {
		must.Do(channel.Wait(s))
		must.Do(tensors["out"].CopyFrom(s, tensors["in"]))
		must.Do(channel.Signal(s))
	}
	awaitDeath()
}

// own publishes many numbered elements.
func own(ctx context.Context, path string) {
	dev := must.Get(gpumem.Open(""))
	s, pool := must.Get(dev.NewStream()), must.Get(dev.NewAllocator(gpumem.AllocatorConfig{Shareable: true}))
	server := must.Get(Listen(dev, path))
	for i := range manyTensors {
		t := must.Get(pool.NewTensor(s, dtype.Uint32, 1024))
		must.Do(gpumem.Fill(s, t, uint32(i)))
		must.Do(server.Publish(ctx, fmt.Sprint(i), t))
	}
	fmt.Println("ready")
	awaitDeath()
}

func readAll(ctx context.Context, path string) {
	client, s := join(ctx, path)
	tensors, values := must.Get(client.TakeAll(ctx)), make([]uint32, 1024)
	must.Do(gpumem.Download(ctx, s, values, tensors["9999"]))
	must.Do(s.Device().Close())
	fmt.Println(len(tensors), values[1023])
}

// scribble has a kernel, which no check of the API's stands before, copy "source" over "open" and then over "guarded".
func scribble(ctx context.Context, path string) {
	client, s := join(ctx, path)
	tensors := must.Get(client.TakeAll(ctx))
	for _, name := range []string{"open", "guarded"} {
		const piece = 256 // Many small ranges go to a kernel, not to a copy engine.
		dst, src := must.Get(tensors[name].Ptr(s)), must.Get(tensors["source"].Ptr(s))
		var pieces []kernels.Range
		for at := uintptr(0); at < scribbleSize; at += piece {
			pieces = append(pieces, kernels.Range{Dst: dst + at, Src: src + at, Size: piece})
		}
		err := errors.Join(ops.CopyRanges((*core.Stream)(s), pieces), s.Sync(ctx))
		fmt.Printf("%s: failed %t, device lost %t: %q\n", name, err != nil, errors.Is(err, gpumem.ErrDeviceLost), fmt.Sprint(err))
	}
}

// hoard needs no device, so it starts quickly on a GPU too.
func hoard(ctx context.Context, path string) {
	l, _, err := connect(ctx, path)
	must.Do(err)
	ask(l, request{Op: opTake, All: true})
	must.Do(l.send(request{Op: opChannel}))
	f := must.Get(l.receiveReply())
	defer closeAll(f.files)
	defer l.Close()
	fmt.Println("ready")
	awaitDeath()
}

func knock(ctx context.Context, path string) {
	_, _, err := connect(ctx, path)
	fmt.Println(err)
}

func openHandle(ctx context.Context, arg string) {
	var h IPCHandle
	var handle string
	must.Get(fmt.Sscan(arg, &handle, &h.Offset, &h.Size))
	must.Get(hex.Decode(h.Handle[:], []byte(handle)))
	dev := must.Get(gpumem.Open(""))
	b := must.Get(OpenIPC(dev, h))
	data := must.Get(testdev.ReadAll(ctx, must.Get(dev.NewStream()), b))
	must.Do(b.Free())
	must.Do(dev.Close())
	fmt.Printf("%d\n", data)
}

type child struct {
	r      *sharer
	cmd    *exec.Cmd
	output *bufio.Reader
}

func (r *sharer) start(role, arg string) *child { return r.startAs(nil, role, arg) }

func (r *sharer) startAs(user *syscall.Credential, role, arg string) *child {
	r.Helper()
	cmd := exec.CommandContext(r.Ctx, "/proc/self/exe", arg)
	cmd.Env, cmd.Stderr, cmd.Dir = append(os.Environ(), roleVariable+"="+role), os.Stderr, "/"
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: user}
	must.Get(cmd.StdinPipe())
	c := &child{r, cmd, bufio.NewReader(must.Get(cmd.StdoutPipe()))}
	r.OK(cmd.Start())
	r.Cleanup(c.kill)
	return c
}

func (c *child) expect(text string) *child {
	c.r.Helper()
	if line, err := c.output.ReadString('\n'); !strings.Contains(line, text) {
		c.r.Fatalf("the child printed %q (%v), want %q", line, err, text)
	}
	return c
}

func (c *child) kill() {
	_ = c.cmd.Process.Kill()
	_ = c.cmd.Wait()
}
