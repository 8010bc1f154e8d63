package faults

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"reflect"
	"testing/fstest"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/cabi"
	"github.com/gpumem/gpumem/dlpack"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/hostmap"
	"github.com/gpumem/gpumem/httpfs"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/multicast"
	"github.com/gpumem/gpumem/nccl"
	"github.com/gpumem/gpumem/safetensors"
	"github.com/gpumem/gpumem/share"
	"github.com/gpumem/gpumem/userbuf"
)

// overStaging is more than a stream's share of the staging memory.
const overStaging = 64 * mib

// waiters prepare everything before the stall, since a GPU's driver may block an allocation behind a running kernel.
var waiters = map[string]func(*victim){
	"Stream.Sync": func(v *victim) {
		for range 200 {
			v.park(v.sync)
		}
	},
	"Stream.Sync on other streams": func(v *victim) {
		for range 4 {
			other, e := v.NewStream(), must(v.Dev.NewEvent())
			for range 50 {
				v.park(func() error { return errors.Join(v.S.Record(e), other.Wait(e), other.Sync(v.Ctx)) })
			}
		}
	},
	"Event.Sync": func(v *victim) {
		e := must(v.Dev.NewEvent())
		v.atEnd(e.Close)
		v.park(func() error { check(v.S.Record(e)); return e.Sync(v.Ctx) })
	},
	"work behind Run": func(v *victim) {
		v.park(func() error {
			check(v.S.Run(func([][]byte) error { panic("a function ran behind the fault") }))
			return v.sync()
		})
	},
	"a graph": func(v *victim) {
		x := v.tensor(kib)
		g := must(v.NewStream().Capture(func() error { return nil }))
		v.atEnd(g.Close)
		v.park(func() error { v.touch(x); check(g.Launch(v.S)); return v.sync() })
	},
	"graphs of a pool": func(v *victim) {
		pool, other := must(v.Dev.NewGraphPool()), v.NewStream()
		v.atEnd(pool.Close)
		g := must(pool.Capture(other, func() error {
			scratch := must(other.Alloc(kib))
			return errors.Join(scratch.Fill(other, 1), scratch.Free())
		}))
		v.atEnd(g.Close)
		check(errors.Join(g.Launch(other), other.Sync(v.Ctx))) // The first launch may allocate.
		v.park(func() error { check(errors.Join(g.Launch(v.S), g.Launch(other))); return other.Sync(v.Ctx) })
	},
	"CopyRows": func(v *victim) {
		layers := []gpumem.TensorPair{{Dst: v.tensorIn(v.Dev.Allocator(gpumem.Pinned), 64, kib), Src: v.tensor(64, kib)}}
		rows := rand.Perm(64)
		check(errors.Join(v.S.CopyRows(layers, rows, rows), v.sync())) // The first call loads a kernel and pins its lists.
		v.park(func() error { check(v.S.CopyRows(layers, rows, rows)); return v.sync() })
	},
	"an engine's Alloc": func(v *victim) {
		a := v.NewAllocator(gpumem.AllocatorConfig{Kind: gpumem.Pinned, Limit: 2 * mib, MaxWait: 6 * deadline})
		engine, other := must(cabi.New(a)), v.NewStream()
		v.atEnd(engine.Close)
		ptr := must(engine.Alloc(v.S.Handle(), 2*mib, 0))
		v.park(func() error { check(engine.Free(ptr)); return errOf(engine.Alloc(other.Handle(), 2*mib, 0)) })
	},
	"later calls": laterCalls,
	// It learns of the loss only while it gives things back.
	"no waiter": func(v *victim) {
		for _, strategy := range []gpumem.Strategy{gpumem.Pool, gpumem.DriverPool, gpumem.Direct} {
			a := v.NewAllocator(gpumem.AllocatorConfig{Strategy: strategy})
			v.atEnd(a.Close)
			v.touch(v.tensorIn(a, kib))
		}
	},

	"Upload": func(v *victim) {
		x := v.tensor(overStaging)
		v.park(func() error { return gpumem.Upload(v.Ctx, v.S, x, make([]byte, overStaging)) })
		v.park(func() error { return errOf(x.Buffer().WriterAt(v.Ctx, v.S).WriteAt(make([]byte, overStaging), 0)) })
		v.park(func() error { return x.Buffer().UploadFrom(v.Ctx, v.S, bytes.NewReader(make([]byte, overStaging)), 0) })
	},
	"Download": func(v *victim) {
		x, pinned := v.tensor(8*mib), v.tensorIn(v.Dev.Allocator(gpumem.Pinned), 8*mib)
		for _, dst := range [][]byte{make([]byte, 8*mib), must(pinned.Buffer().Bytes())} {
			v.park(func() error { return gpumem.Download(v.Ctx, v.S, dst, x) })
		}
		v.park(func() error { return errOf(x.Buffer().ReaderAt(v.Ctx, v.S).ReadAt(make([]byte, 8), 0)) })
		v.park(func() error { return errOf(x.Text(v.Ctx, v.S)) })
	},
	"transfers of pinned tensors": func(v *victim) {
		x := v.tensorIn(v.Dev.Allocator(gpumem.Pinned), 8)
		v.park(func() error { return gpumem.Upload(v.Ctx, v.S, x, make([]byte, 8)) })
		v.park(func() error { return gpumem.Download(v.Ctx, v.S, make([]byte, 8), x) })
	},

	"Alloc of pending pinned memory": allocPending(gpumem.AllocatorConfig{Kind: gpumem.Pinned}),
	"Alloc of pending direct memory": allocPending(gpumem.AllocatorConfig{Strategy: gpumem.Direct}),
	"Trim of a pool":                 trimPending(gpumem.AllocatorConfig{}),
	"Trim of chunks":                 trimPending(gpumem.AllocatorConfig{ChunkSize: 2 * mib}),
	"Trim of the driver's pool":      trimPending(gpumem.AllocatorConfig{Strategy: gpumem.DriverPool}),
	"Trim of direct memory":          trimPending(gpumem.AllocatorConfig{Strategy: gpumem.Direct}),
	"AllocWait for a Free": func(v *victim) {
		a := v.NewAllocator(gpumem.AllocatorConfig{Limit: 2 * mib})
		v.tensorIn(a, 2*mib)
		for range 20 {
			v.park(func() error { return errOf(a.AllocWait(v.Ctx, v.S, mib)) })
		}
	},
	"AllocWaitAll for a Free": func(v *victim) {
		budget := v.fullBudget(func(*gpumem.Budget) {})
		first, second := v.NewAllocator(gpumem.AllocatorConfig{}), v.NewAllocator(gpumem.AllocatorConfig{Budget: budget})
		v.park(func() error {
			return errOf(gpumem.AllocWaitAll(v.Ctx, v.S, gpumem.Need{Allocator: first, Size: kib}, gpumem.Need{Allocator: second, Size: kib}))
		})
	},
	"Sleep": func(v *victim) {
		a := v.NewAllocator(gpumem.AllocatorConfig{})
		x := v.tensorIn(a, kib)
		v.park(func() error { v.touch(x); return a.Sleep(v.Ctx) })
	},
	"WakeWait for a Free": func(v *victim) {
		var a *gpumem.Allocator
		v.fullBudget(func(budget *gpumem.Budget) {
			a = v.NewAllocator(gpumem.AllocatorConfig{Budget: budget})
			v.tensorIn(a, kib)
			check(a.Sleep(v.Ctx))
		})
		v.park(func() error { return a.WakeWait(v.Ctx) })
	},

	"safetensors": func(v *victim) {
		tensors, path := map[string]gpumem.Tensor{"x": v.tensor(overStaging)}, filepath.Join(v.folder(), "saved")
		var file bytes.Buffer
		check(safetensors.Write(v.Ctx, v.S, &file, tensors))
		model := must(safetensors.NewModel(bytes.NewReader(file.Bytes()), int64(file.Len())))
		v.park(func() error { return errOf(model.Load(v.Ctx, v.S, v.Dev.Allocator(gpumem.GPU))) })
		v.park(func() error { return model.LoadInto(v.Ctx, v.S, tensors) })
		v.park(func() error { return safetensors.Save(v.Ctx, v.S, path, tensors) })
		v.park(func() error { return safetensors.Write(v.Ctx, v.S, io.Discard, tensors) })
	},
	"a conversion over HTTP": func(v *victim) {
		var file bytes.Buffer
		check(safetensors.Write(v.Ctx, v.S, &file, safetensors.Tensors{"x": v.keep(must(v.S.NewTensor(dtype.Float32, mib)))}))
		server := httptest.NewServer(http.FileServerFS(fstest.MapFS{smallModel: {Data: file.Bytes()}}))
		v.atEnd(func() error { server.Close(); return nil })
		fsys, name, err := httpfs.New(v.Ctx, server.URL+"/"+smallModel)
		check(err)
		v.atEnd(fsys.Close)
		model, halves := must(safetensors.OpenFS(fsys, name)), safetensors.Tensors{"x": v.keep(must(v.S.NewTensor(dtype.BFloat16, mib)))}
		v.atEnd(model.Close)
		load := func() error { return model.LoadInto(v.Ctx, v.S, halves, safetensors.WithConversion()) }
		check(load()) // The first call loads a kernel.
		v.park(load)
	},
	"dlpack.Export": func(v *victim) {
		x := v.tensorIn(v.Dev.Allocator(gpumem.Pinned), kib)
		v.park(func() error { return errOf(dlpack.Export(v.Ctx, v.S, x)) })
	},
	"hostmap.Fetch": func(v *victim) {
		a, block := v.mirror()
		v.park(func() error { return a.Fetch(v.Ctx, v.S, block.All()) })
	},
	// A flush waits only for the stream that its allocator keeps.
	"hostmap.Flush": func(v *victim) {
		a, block := v.mirror()
		own := (*gpumem.Stream)((*core.Stream)(reflect.ValueOf(a).Elem().FieldByName("stream").UnsafePointer()))
		e := must(v.Dev.NewEvent())
		v.park(func() error { check(errors.Join(v.S.Record(e), own.Wait(e))); return a.Flush(v.Ctx, block.All()) })
	},

	"share.Publish": func(v *victim) {
		server, _ := v.listen()
		x := v.tensorIn(v.NewAllocator(gpumem.AllocatorConfig{Shareable: true}), kib)
		v.park(func() error { v.touch(x); return server.Publish(v.Ctx, "x", x) })
	},
	"share.PublishModel": func(v *victim) {
		server, _ := v.listen()
		x := v.tensorIn(v.NewAllocator(gpumem.AllocatorConfig{Shareable: true}), kib)
		v.park(func() error {
			v.touch(x)
			return errOf(server.PublishModel(v.Ctx, "m", share.Model{Tensors: map[string]gpumem.Tensor{"x": x}}))
		})
	},
	// One member holds the whole budget in a turn that never ends. Another waits to wake, and a third to grow.
	"share's members": func(v *victim) {
		_, path := v.listen(share.WithBudget(2 * mib))
		fill := func() (m *share.Member, end func()) {
			m, a := v.member(path)
			_, end, err := m.BeginTurn(v.Ctx)
			check(err)
			v.atEnd(must(a.AllocWait(v.Ctx, v.S, 2*mib)).Free)
			return m, end
		}
		sleeper, end := fill()
		end()
		_, end = fill()
		v.atEnd(func() error { end(); return nil })
		_, growing := v.member(path)
		v.park(v.sync)
		v.park(func() error { _, _, err := sleeper.BeginTurn(v.Ctx); return err })
		v.park(func() error { return errOf(growing.AllocWait(v.Ctx, v.S, kib)) })
	},
	// What waits for another process hears of the loss from any call that waits for the device.
	"share's channels": func(v *victim) {
		server, path := v.listen()
		client := must(share.Attach(v.Ctx, v.Dev, path))
		v.atEnd(client.Close)
		opened, accepted, other := must(client.OpenChannel(v.Ctx, "")), must(server.Accept(v.Ctx)), v.NewStream()
		v.park(func() error { check(opened.Signal(v.S)); return v.sync() })
		v.park(func() error { check(accepted.Wait(other)); return other.Sync(v.Ctx) })
		v.park(func() error { return errOf(server.Accept(v.Ctx)) })
		for _, c := range []*share.Channel{opened, accepted} {
			v.park(func() error {
				select {
				case <-c.Done():
				case <-v.Ctx.Done():
				}
				return c.Err()
			})
		}
	},

	// Rank 1 waits only for rank 0, as one on a healthy GPU would.
	"multicast": func(v *victim) {
		groups, devs := v.join(2), v.withPeer()
		var memories [2]*multicast.Memory
		check(errors.Join(together(2, func(rank int) {
			memories[rank] = must(multicast.Alloc(v.Ctx, groups[rank], devs[rank], kib))
		})...))
		for _, m := range memories {
			v.atEnd(func() error { return unlessLost(m.Close(v.Ctx)) })
		}
		v.park(v.sync)
		v.park(func() error { check(memories[0].Barrier(v.S)); return v.sync() })
		v.park(func() error { return groups[1].Barrier(v.Ctx) })
	},
	"multicast in a graph": func(v *victim) {
		m, x, err := multicast.AllocTensor(v.Ctx, v.join(1)[0], v.Dev, dtype.BFloat16, []int{3, 8})
		check(err)
		v.atEnd(func() error { return unlessLost(m.Close(v.Ctx)) })
		other, norm := v.NewStream(), multicast.Norm{Weight: must(x.At(2)), Epsilon: 1}
		g := must(other.Capture(func() error { return m.AllReduceNorm(other, must(x.Slice(0, 1)), must(x.Slice(1, 1)), norm) }))
		v.atEnd(g.Close)
		check(errors.Join(g.Launch(other), other.Sync(v.Ctx))) // The first launch may allocate.
		v.park(func() error { check(g.Launch(v.S)); return v.sync() })
	},
	"userbuf.Acquire that grows": func(v *victim) {
		groups, devs := v.join(2), v.withPeer()
		var pools [2]*userbuf.Pool
		check(errors.Join(together(2, func(rank int) {
			pools[rank] = must(userbuf.New(v.Ctx, groups[rank], devs[rank], userbuf.Config{BufferSize: 2 * mib, MinSlots: 1}))
		})...))
		for _, p := range pools {
			v.atEnd(func() error { return unlessLost(p.Close(v.Ctx)) })
		}
		v.atEnd(must(pools[0].Acquire(v.Ctx, v.S, kib)).Free)
		v.park(v.sync)
		v.park(func() error { return errOf(pools[0].Acquire(v.Ctx, v.S, kib)) })
	},
	// Its name puts it last, since it waits for only two seconds.
	"userbuf.Acquire under a Hold": func(v *victim) {
		p := must(userbuf.New(v.Ctx, v.join(1)[0], v.Dev, userbuf.Config{BufferSize: kib}))
		v.atEnd(func() error { return unlessLost(p.Close(v.Ctx)) })
		b := must(p.Acquire(v.Ctx, v.S, kib))
		release := must(b.Hold())
		v.atEnd(func() error { release(); return nil })
		check(b.Free())
		v.park(v.sync)
		v.park(func() error { return errOf(p.Acquire(v.Ctx, v.S, kib)) })
	},
	"nccl work": func(v *victim) {
		comm, sum := v.communicator()
		v.atEnd(func() error { return unlessLost(comm.Close(v.Ctx)) })
		v.park(func() error { check(sum()); return v.sync() })
	},
	"nccl Close": func(v *victim) {
		comm, sum := v.communicator()
		v.park(func() error { check(sum()); return comm.Close(v.Ctx) })
	},
}

func (v *victim) sync() error { return v.S.Sync(v.Ctx) }

func (v *victim) touch(x gpumem.Tensor) { check(x.Buffer().Fill(v.S, 1)) }

func unlessLost(err error) error {
	if errors.Is(err, gpumem.ErrDeviceLost) {
		return nil
	}
	return err
}

// pending returns an allocator that is full, and what frees its memory behind the stall.
func (v *victim) pending(cfg gpumem.AllocatorConfig) (a *gpumem.Allocator, free func()) {
	a = v.NewAllocator(cfg)
	x := must(a.NewTensor(v.S, dtype.Uint8, 2*mib))
	return a, func() { v.touch(x); check(x.Free()) }
}

func allocPending(cfg gpumem.AllocatorConfig) func(*victim) {
	cfg.Limit, cfg.MaxWait = 2*mib, 6*deadline
	return func(v *victim) {
		a, free := v.pending(cfg)
		other := v.NewStream()
		v.park(func() error { free(); return errOf(a.Alloc(other, 2*mib)) })
	}
}

func trimPending(cfg gpumem.AllocatorConfig) func(*victim) {
	return func(v *victim) {
		a, free := v.pending(cfg)
		v.park(func() error { free(); return errOf(a.Trim(v.Ctx, 0)) })
	}
}

// fullBudget returns a budget that a live buffer has filled, after first has seen it empty.
func (v *victim) fullBudget(first func(*gpumem.Budget)) *gpumem.Budget {
	budget := must(gpumem.NewBudget(2 * mib))
	first(budget)
	v.tensorIn(v.NewAllocator(gpumem.AllocatorConfig{Budget: budget}), 2*mib)
	return budget
}

func (v *victim) mirror() (*hostmap.Allocator, *hostmap.Block) {
	a := must(hostmap.New(v.Ctx, v.Dev, hostmap.Config{Path: hostmap.Mirror}))
	v.atEnd(a.Close)
	block := must(a.Alloc(kib))
	v.atEnd(block.Free)
	return a, block
}

func (v *victim) listen(opts ...share.ListenOption) (*share.Server, string) {
	path := filepath.Join(v.folder(), "socket")
	server := must(share.Listen(v.Dev, path, opts...))
	v.atEnd(server.Close)
	return server, path
}

func (v *victim) withPeer() [2]*gpumem.Device {
	peer := v.machine.open()
	v.atEnd(peer.Close)
	return [2]*gpumem.Device{v.Dev, peer}
}

func (v *victim) communicator() (comm *nccl.Comm, sum func() error) {
	comm = must(nccl.New(v.Ctx, v.join(1)[0], v.Dev, v.machine.nccl...))
	dst, src := v.tensor(kib), v.tensor(kib)
	sum = func() error { return comm.Queue(v.Ctx, v.S, nccl.AllReduce(dst, src, nccl.Sum)) }
	check(errors.Join(sum(), v.sync())) // The first call may allocate.
	return comm, sum
}

func laterCalls(v *victim) {
	other, e, a := v.NewStream(), must(v.Dev.NewEvent()), v.NewAllocator(gpumem.AllocatorConfig{})
	x, y, pinned := v.tensorIn(a, kib), v.tensor(kib), v.tensorIn(v.Dev.Allocator(gpumem.Pinned), kib)
	check(must(other.Alloc(kib)).Free()) // so that the next would be warm
	check(errors.Join(other.Record(e), e.Sync(v.Ctx), other.Sync(v.Ctx)))
	v.park(v.sync)
	v.atEnd(func() (wrong error) {
		for call, err := range map[string]error{
			"Alloc":           errOf(other.Alloc(kib)),
			"AllocWait":       errOf(a.AllocWait(v.Ctx, other, kib)),
			"Resize":          errOf(y.Buffer().Resize(other, 4*mib)),
			"Trim":            errOf(a.Trim(v.Ctx, 0)),
			"Sleep":           a.Sleep(v.Ctx),
			"NewStream":       errOf(v.Dev.NewStream()),
			"NewEvent":        errOf(v.Dev.NewEvent()),
			"NewAllocator":    errOf(v.Dev.NewAllocator(gpumem.AllocatorConfig{})),
			"Available":       errOf(v.Dev.Available()),
			"Do":              v.Dev.Do(func() error { return nil }),
			"Sync":            other.Sync(v.Ctx),
			"Record":          other.Record(e),
			"Wait":            other.Wait(e),
			"Event.Sync":      e.Sync(v.Ctx),
			"Event.Done":      errOf(e.Done()),
			"Run":             other.Run(func([][]byte) error { return nil }),
			"Capture":         errOf(other.Capture(func() error { return nil })),
			"NewGraphPool":    errOf(v.Dev.NewGraphPool()),
			"CopyRows":        other.CopyRows([]gpumem.TensorPair{{Dst: x, Src: y}}, []int{0}, []int{1}),
			"Fill":            x.Buffer().Fill(other, 1),
			"CopyFrom":        x.CopyFrom(other, pinned),
			"Upload":          gpumem.Upload(v.Ctx, other, x, make([]byte, kib)),
			"Download":        gpumem.Download(v.Ctx, other, make([]byte, kib), x),
			"pinned Download": gpumem.Download(v.Ctx, other, make([]byte, kib), pinned),
		} {
			if !errors.Is(err, gpumem.ErrDeviceLost) {
				wrong = errors.Join(wrong, fmt.Errorf("%s returned %v", call, err)) //nolint:errorlint // It may be nil.
			}
		}
		return wrong
	})
}
