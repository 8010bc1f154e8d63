package multicast

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/group"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/ranks"
	"github.com/gpumem/gpumem/internal/testutil/faulty"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/internal/testutil/testranks"
)

// audited is a multicastRank whose test fails if its device has not given everything back by the end.
func audited(t *testing.T, r *testranks.Rank, name string, opts testdev.Options) (*multicastRank, *faulty.Device) {
	dev, drv, err := testdev.OpenWith(name, opts, nil)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		drv.FailNth(0)
		if err, left := dev.Close(), drv.Outstanding(); err != nil || len(left) > 0 {
			t.Errorf("closing the device gave %v, and left %q", err, left)
		}
	})
	return newMulticastRank(t, r, dev), drv
}

// life takes a Memory from Alloc to Close. It must end by itself, whatever fails.
func (p *multicastRank) life(resize bool, opts ...Option) error {
	m, err := Alloc(p.Ctx, p.Group, p.Dev, 1000, opts...)
	if err == nil {
		if err = p.sumOnce(m); err != nil {
			p.Fail(err) // An upload that fails is this rank's own news.
		} else if resize {
			err = m.Resize(p.Ctx, 2000)
		}
		err = errors.Join(err, m.Close(p.Ctx))
	}
	if p.Ctx.Err() != nil {
		p.Errorf("it ended only at the deadline, with %v", err)
	}
	return err
}

// aroundKernels passes the twin of each kernel to a function, on its stream.
type aroundKernels struct {
	driver.Device
	run func(twin func())
}

func (d aroundKernels) Launch(s driver.Stream, l *driver.Launch) error {
	wrapped := *l
	twin := l.Twin
	wrapped.Twin = func(args *driver.Args) { d.run(func() { twin(args) }) }
	return d.Device.Launch(s, &wrapped)
}

func TestTheSelfTestOutlivesACancelledAlloc(t *testing.T) {
	testdev.NeedLinux(t, "memory that ranks share")
	const size = 2
	var started sync.WaitGroup
	started.Add(size)
	testranks.Run(t, testranks.Config{Size: size}, func(t *testing.T, r *testranks.Rank) {
		ctx, cancel := context.WithCancel(r.Ctx)
		defer cancel()
		returned, ran := make(chan struct{}), make(chan bool, 1)
		late := func(twin func()) {
			survived := false
			defer func() { ran <- survived }()
			started.Done()
			started.Wait()
			cancel()
			<-returned
			twin()
			survived = true
		}
		wrap := func(inner driver.Device) driver.Device { return aroundKernels{inner, late} }
		dev := (*gpumem.Device)(must.Get(testdev.OpenCore("host", testdev.Options{Wrap: wrap})))
		_, err := Alloc(ctx, r.Group, dev, 1000, WithPath(Peer))
		time.Sleep(20 * time.Millisecond) // A release that came too soon would be in the background.
		close(returned)
		must.Fail(t, err, nil, "write through")
		if !<-ran {
			t.Error("the blocks were unmapped under the kernel")
		}
		must.Pass(t, dev.Close())
	})
}

// Asking for the peer path leaves no step whose failure the ranks can work round.
func TestFaultAtEachStep(t *testing.T) {
	testdev.NeedLinux(t, "memory that ranks share")
	for _, kill := range []bool{false, true} {
		t.Run(fmt.Sprint("kill=", kill), func(t *testing.T) {
			var failures atomic.Int64
			cfg := testranks.Config{Size: 3, Timeout: 10 * time.Second}
			run := func(rank, step int) (struck bool) {
				failures.Store(0)
				cfg.Fault = testranks.Fault{Rank: rank, Step: step, Kill: kill}
				struck = testranks.Run(t, cfg, func(t *testing.T, r *testranks.Rank) {
					if p, _ := audited(t, r, "", testdev.Options{}); p.life(!testdev.OnGPU, WithPath(Peer)) != nil {
						failures.Add(1)
					}
				})
				if got := failures.Load(); struck && got != int64(cfg.Size) || !struck && got != 0 || t.Failed() {
					t.Fatalf("%d ranks failed with %+v", got, cfg.Fault)
				}
				return struck
			}
			run(0, 0)
			defer leakCheck(t)()
			if testdev.OnGPU {
				for step := 2; run(step%cfg.Size, step); {
					step += 4
				}
				return
			}
			for rank := range cfg.Size {
				step := 1
				for run(rank, step) {
					step++
				}
				if step < 20 {
					t.Errorf("rank %d had only %d steps", rank, step)
				}
			}
		})
	}
}

func TestProcessKilledAtEachStep(t *testing.T) {
	const leastSteps = 15 // of a rank's life
	testdev.NeedLinux(t, "memory that ranks share")
	cfg := testranks.Config{Size: 2, Processes: true, Timeout: 15 * time.Second, Fault: testranks.Fault{Rank: 1, Step: 6, Kill: true}}
	fn := func(t *testing.T, r *testranks.Rank) {
		p, _ := audited(t, r, "", testdev.Options{})
		if err := p.life(false); err != nil || r.Fault.Step <= leastSteps {
			p.Fails(err, group.ErrFailed, fmt.Sprint("rank ", r.Fault.Rank))
		}
	}
	if testdev.OnGPU {
		testranks.Run(t, cfg, fn)
	} else if faults := testranks.Sweep(t, cfg, fn); faults < cfg.Size*leastSteps {
		t.Errorf("only %d faults struck", faults)
	}
}

// sweepDriver fails each driver call of each rank in turn, or every stride-th.
func sweepDriver(t *testing.T, cfg testranks.Config, stride int, open func(*testing.T, *testranks.Rank) (*multicastRank, *faulty.Device), opts ...Option) {
	cfg.Timeout = 10 * time.Second
	for rank := range cfg.Size {
		for nth, fired := 1+rank%stride, true; fired; nth += stride {
			testranks.Run(t, cfg, func(t *testing.T, r *testranks.Rank) {
				p, drv := open(t, r)
				if p.Me == rank {
					drv.FailNth(nth)
					defer func() { fired = drv.Fired() }()
				}
				// Only WithDeviceFault loses a device, and that hides another rank's cause.
				if err := p.life(false, opts...); err != nil && (len(opts) == 0 || !errors.Is(err, gpumem.ErrDeviceLost)) {
					p.Fails(err, nil, faulty.ErrInjected.Error())
				}
			})
			if t.Failed() || nth < 3 && !fired {
				t.Fatalf("with call %d of rank %d failing (reached: %t)", nth, rank, fired)
			}
		}
	}
}

func TestEachDriverCallFails(t *testing.T) {
	testdev.NeedLinux(t, "memory that ranks share")
	stride := 1
	if testdev.OnGPU {
		stride = 17
	}
	sweepDriver(t, testranks.Config{Size: 2}, stride, func(t *testing.T, r *testranks.Rank) (*multicastRank, *faulty.Device) {
		return audited(t, r, "", testdev.Options{})
	})
}

// A fault would cost a GPU's process its context, so this keeps to the host device.
func TestEachDriverCallFailsUnderDeviceFault(t *testing.T) {
	testdev.NeedLinux(t, "memory that ranks share")
	sweepDriver(t, testranks.Config{Size: 2}, 1, func(t *testing.T, r *testranks.Rank) (*multicastRank, *faulty.Device) {
		return audited(t, r, "host", testdev.Options{})
	}, WithDeviceFault())
}

// outliveRank queues sums that the last rank never joins, because it calls die.
func (p *multicastRank) outliveRank(die func()) {
	m := p.alloc(1000)
	p.OK(p.sumOnce(m))
	x, bystander := must.Get(TensorAt(must.Get(m.Local()), dtype.Float32, 0, 8)), p.NewStream()
	must.Get(x.Ptr(bystander))
	_ = p.Barrier(p.Ctx) // The last rank may have died by its end.
	last := p.Size() - 1
	if p.Me == last {
		time.Sleep(50 * time.Millisecond)
		die()
		_ = m.Close(p.Ctx)
		return
	}
	// The survivors queue different amounts, so that one's late signals lower the words of the other.
	for range 1 + 5*p.Me {
		if err := errors.Join(m.AllReduce(p.S, x), m.Wait(p.S, last)); err != nil {
			p.Fails(err, group.ErrFailed)
		}
	}
	culprit := fmt.Sprint("rank ", last)
	p.Fails(gpumem.Download(p.Ctx, p.S, make([]float32, 8), x), group.ErrFailed, culprit)
	p.Fails(p.S.Sync(p.Ctx), group.ErrFailed, culprit)
	reader := p.NewStream() // It has never touched the memory.
	p.Fails(gpumem.Download(p.Ctx, reader, make([]float32, 8), x), group.ErrFailed, culprit)
	late := p.NewStream()
	p.Fails(m.Wait(late, last), group.ErrFailed)
	p.Fails(late.Sync(p.Ctx), group.ErrFailed)
	p.Fails(m.Close(p.Ctx), group.ErrFailed)
	p.Fails(bystander.Sync(p.Ctx), group.ErrFailed)
	p.OK(p.Ctx.Err())
}

func (p *multicastRank) crash() { (*ranks.Group)(p.Group).Crash(testranks.ErrInjected) }

func TestRankDiesLater(t *testing.T) {
	t.Run("process", func(t *testing.T) {
		const step = 1000
		play(t, testranks.Config{Size: 3, Processes: true, Fault: testranks.Fault{Rank: 2, Step: step, Kill: true}}, func(p *multicastRank) {
			p.outliveRank(func() {
				for range step {
					_ = p.Step()
				}
			})
		})
	})
	for name, die := range map[string]func(*multicastRank){
		"goroutine":       (*multicastRank).crash,
		"closes device":   func(p *multicastRank) { p.OK(p.Dev.Close()) },
		"closes group":    func(p *multicastRank) { p.Fails(p.Close(), group.ErrFailed) },
		"fails by choice": func(p *multicastRank) { p.Fail(nil) },
	} {
		t.Run(name, func(t *testing.T) {
			play(t, testranks.Config{Size: 3}, func(p *multicastRank) { p.outliveRank(func() { die(p) }) })
		})
	}
}

// A rank that is released first signals the other, which must not take that for a finished sum.
func TestSlowRankHearsBeforeOthersRelease(t *testing.T) {
	if testdev.OnGPU {
		t.Skip("goroutine ranks on a GPU queue no wait whose signal is missing")
	}
	play(t, testranks.Config{Size: 2}, func(p *multicastRank) {
		if p.Me == 1 { // This runs before the memory's own callback.
			defer must.Get((*ranks.Group)(p.Group).OnFailure(func(error) { time.Sleep(400 * time.Millisecond) }))()
		}
		m := p.alloc(1)
		p.OK(m.Wait(p.S, 1-p.Me))
		p.OK(m.Signal(p.S, 1-p.Me))
		if err := p.Barrier(p.Ctx); err == nil && p.Me == 0 {
			time.Sleep(20 * time.Millisecond)
			p.Fail(nil)
		}
		p.Fails(p.S.Sync(p.Ctx), group.ErrFailed)
		p.Fails(m.Close(p.Ctx), group.ErrFailed)
	})
}

func TestACaptureThatNobodyAnnouncedIsRefused(t *testing.T) {
	testdev.NeedLinux(t, "memory that ranks share")
	testranks.Run(t, testranks.Config{Size: 1}, func(t *testing.T, r *testranks.Rank) {
		p, drv := audited(t, r, "", testdev.Options{})
		m := p.alloc(1000)
		drv.SetCapturing(driver.Stream(p.S.Handle()), true)
		p.Fails(m.Signal(p.S, 0), nil, "capturing")
		drv.SetCapturing(driver.Stream(p.S.Handle()), false)
		p.OK(errors.Join(p.sumOnce(m), m.Close(p.Ctx)))
	})
}
