package faults

import (
	"context"
	_ "embed"
	"errors"
	"fmt"
	"maps"
	"os"
	"regexp"
	"runtime"
	"runtime/pprof"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"
	"unsafe"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/testutil/standin"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/internal/testutil/testranks"
	"github.com/gpumem/gpumem/nccl"
)

const (
	parkingTime  = time.Second // for each kind; a call that the driver itself blocks takes all of it
	settlingTime = 100 * time.Millisecond
	deadline     = 10 * time.Second
)

//go:embed testdata/fault.ptx
var faultPTX []byte

// machine is where a loss is staged.
type machine struct {
	open func() *gpumem.Device
	// doomed returns a stream whose work from the call of stall on never runs.
	doomed func(*gpumem.Device) *gpumem.Stream
	// stall returns what causes the loss.
	stall func() (lose func())
	nccl  []nccl.Option
}

// cudaMachine gives all its devices one stream, on which a kernel faults once the CPU sets a flag. Nothing but the
// driver tells them of that.
func cudaMachine(t *testing.T, name string, opts testdev.Options) machine {
	open := func() *gpumem.Device { return (*gpumem.Device)(must(testdev.OpenCore(name, opts))) }
	dev := open()
	s, module := must(dev.NewStream()), must(dev.LoadModule(faultPTX))
	kernel, flag := must(module.Kernel("store_when_set")), must(dev.Allocator(gpumem.Pinned).Alloc(s, 4))
	word := (*atomic.Uint32)(unsafe.Pointer(&must(flag.Bytes())[0]))
	word.Store(0)
	t.Cleanup(func() {
		if err := errors.Join(flag.Free(), module.Close(), dev.Close()); err != nil {
			t.Errorf("closing the device whose kernel faulted: %v", err)
		}
	})
	return machine{
		open:   open,
		doomed: func(other *gpumem.Device) *gpumem.Stream { return must(other.AdoptStream(s.Handle())) },
		stall: func() func() {
			const unmapped = uintptr(8)
			one := gpumem.Dim3{X: 1, Y: 1, Z: 1}
			check(s.Launch(kernel, gpumem.LaunchConfig{Grid: one, Block: one}, flag, unmapped))
			return func() { word.Store(1) }
		},
	}
}

// A fault ends CUDA for the whole process, so it happens in a child.
func TestLossOnAGPU(t *testing.T) {
	if !testdev.OnGPU {
		t.Skip("$GPUMEM_DEVICE names no GPU")
	}
	child := testranks.Config{Size: 1, Processes: true, Env: testdev.NCCLEnv(), Timeout: 80 * time.Second}
	testranks.Run(t, child, func(t *testing.T, _ *testranks.Rank) { loseUnderWaiters(t, cudaMachine(t, "", testdev.Options{})) })
}

func TestLossOnTheStandIn(t *testing.T) {
	const illegalAddress = 700
	lib := standin.New(t, standin.Config{})
	collectives := standin.NewNCCL(t, lib, standin.NCCLConfig{})
	m := cudaMachine(t, "cuda:0", testdev.Options{Library: lib.Path})
	m.nccl = []nccl.Option{nccl.WithLibrary(collectives.Path)}
	loseUnderWaiters(t, m)
	lib.Fault(illegalAddress) // It has happened; this excuses what a lost context keeps.
}

func TestLossOnTheHostDevice(t *testing.T) {
	testdev.NeedLinux(t, "these features")
	var streams []*gpumem.Stream
	loseUnderWaiters(t, machine{
		open: func() *gpumem.Device { return must(gpumem.Open("host")) },
		doomed: func(dev *gpumem.Device) *gpumem.Stream {
			streams = append(streams, must(dev.NewStream()))
			return streams[len(streams)-1]
		},
		stall: func() func() {
			var resumes []func()
			for _, s := range streams {
				resumes = append(resumes, testdev.Stall(t, s))
			}
			return func() {
				for i, s := range streams {
					_ = (*core.Device)(s.Device()).Driver().Latch().Trip(errors.New("a test's fault"))
					resumes[i]()
				}
			}
		},
	})
}

// victim is one kind of waiter. Each has a device of its own, so that none learns of the loss from another kind.
type victim struct {
	*session
	machine *machine
	name    string
	waits   []func() error
	errs    chan error
}

// park adds a call that is made after the stall, and must block until the loss.
func (v *victim) park(wait func() error) { v.waits = append(v.waits, wait) }

func (v *victim) call(wait func() error) {
	var err error
	if stopped := attempt(func() { err = wait() }); stopped != nil {
		err = stopped
	}
	v.errs <- err
}

var parked = regexp.MustCompile(`^goroutine (\d+) \[(select|chan receive|sleep|sync\.WaitGroup\.Wait)`)

// start returns once it has seen each call blocked, for one that came after the loss would prove nothing.
func (v *victim) start(t *testing.T) {
	v.errs = make(chan error, len(v.waits))
	for _, wait := range v.waits {
		go v.call(wait)
	}
	seen, frame := map[string]bool{}, fmt.Sprintf("(*victim).call(%p", v)
	for start := time.Now(); len(seen)+len(v.errs) < len(v.waits); time.Sleep(time.Millisecond) {
		if time.Since(start) > parkingTime {
			t.Logf("%s: only %d of %d calls were seen blocked", v.name, len(seen), len(v.waits))
			return
		}
		for stack := range strings.SplitSeq(string(stacks[:runtime.Stack(stacks, true)]), "\n\n") {
			if state := parked.FindStringSubmatch(stack); state != nil && strings.Contains(stack, frame) {
				seen[state[1]] = true
			}
		}
	}
}

var stacks = make([]byte, 4*mib)

func loseUnderWaiters(t *testing.T, m machine) {
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	victims := prepareVictims(ctx, t, &m)

	lose := sync.OnceFunc(m.stall())
	defer lose()
	for _, v := range victims {
		v.start(t)
	}
	time.Sleep(settlingTime)
	for _, v := range victims {
		if early := len(v.errs); early > 0 {
			t.Errorf("%s: %d of %d calls did not wait", v.name, early, len(v.waits))
		}
	}

	lose()
	start := time.Now()
	defer time.AfterFunc(deadline, cancel).Stop() // A call that hangs then shows as a cancelled one.
	defer time.AfterFunc(3*deadline, func() {
		_ = pprof.Lookup("goroutine").WriteTo(os.Stderr, 1)
		panic("a call has outlasted the loss and its context")
	}).Stop()
	calls := 0
	for _, v := range victims {
		for i := range v.waits {
			if err := <-v.errs; !errors.Is(err, gpumem.ErrDeviceLost) {
				t.Errorf("%s: call %d of %d returned %v", v.name, i+1, len(v.waits), err)
			}
			calls++
		}
	}
	if took := time.Since(start); took > deadline {
		t.Errorf("the last call returned after %v", took)
	} else {
		t.Logf("%d calls of %d kinds had returned %v after the fault", calls, len(victims), took)
	}
	for _, v := range victims {
		if err := errors.Join(v.end(), v.S.Close(), v.Dev.Close()); err != nil {
			t.Errorf("%s: giving back: %v", v.name, err)
		}
	}
}

func prepareVictims(ctx context.Context, t *testing.T, m *machine) (victims []*victim) {
	for _, name := range slices.Sorted(maps.Keys(waiters)) {
		v := &victim{session: newSession(ctx, m.open(), nil), machine: m, name: name}
		v.S = m.doomed(v.Dev)
		switch err := attempt(func() { waiters[name](v) }); {
		case errors.Is(err, errors.ErrUnsupported):
			t.Logf("left out %s: %v", name, err)
		case err != nil:
			t.Errorf("%s: preparing: %v", name, err)
		}
		victims = append(victims, v)
	}
	return victims
}
