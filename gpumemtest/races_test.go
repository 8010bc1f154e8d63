package gpumemtest_test

import (
	"bytes"
	"context"
	"errors"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/gpumemtest"
)

const size = 64

type operation struct {
	name   string
	writes bool
	queue  func(r *rig, s *gpumem.Stream, x gpumem.Buffer)
}

var operations = []operation{
	{"fill", true, func(r *rig, s *gpumem.Stream, x gpumem.Buffer) { r.ok(x.Fill(s, 1)) }},
	{"copy", true, func(r *rig, s *gpumem.Stream, x gpumem.Buffer) { r.ok(x.CopyFrom(s, r.allocKind(gpumem.Host, size))) }},
	{"copy", false, func(r *rig, s *gpumem.Stream, x gpumem.Buffer) { r.ok(r.alloc(size).CopyFrom(s, x)) }},
	{"batch", true, func(r *rig, s *gpumem.Stream, x gpumem.Buffer) {
		r.ok(s.CopyBatch([]gpumem.Copy{{Dst: x, Src: r.alloc(size)}}))
	}},
	{"batch", false, func(r *rig, s *gpumem.Stream, x gpumem.Buffer) {
		r.ok(s.CopyBatch([]gpumem.Copy{{Dst: r.allocKind(gpumem.Host, size), Src: x}}))
	}},
	{"Run", true, func(r *rig, s *gpumem.Stream, x gpumem.Buffer) { r.ok(s.Run(nothing, x)) }},
	{"Run", false, func(r *rig, s *gpumem.Stream, x gpumem.Buffer) { r.ok(s.Run(nothing, x.AsReadOnly())) }},
	{"upload", true, func(r *rig, s *gpumem.Stream, x gpumem.Buffer) { r.upload(s, x) }},
	{"upload", true, func(r *rig, s *gpumem.Stream, x gpumem.Buffer) {
		r.ok(x.UploadFrom(r.ctx, s, bytes.NewReader(make([]byte, size)), 0))
	}},
	{"download", false, func(r *rig, s *gpumem.Stream, x gpumem.Buffer) { r.download(s, x) }},
}

func (o operation) heading() string {
	if o.writes {
		return "Written by " + o.name
	}
	return "Read by " + o.name
}

func TestEveryPairOfOperations(t *testing.T) {
	onHost(t)
	for _, first := range operations {
		for _, second := range operations {
			t.Run(first.heading()+", "+second.heading(), func(t *testing.T) {
				run := func(between func(*rig)) *fakeTB {
					return fakeTest(func(tb testing.TB) {
						r := newRig(tb)
						x := r.alloc(size)
						first.queue(r, r.a, x)
						between(r)
						second.queue(r, r.b, x)
					})
				}
				var want [][]string
				if (first.writes || second.writes) && first.name != "download" {
					want = [][]string{{"stream race on bytes [0:64]", first.heading(), second.heading()}}
				}
				run(func(r *rig) { r.drain(r.a) }).wantErrors(t, want...)
				run(func(r *rig) { r.ok(r.b.Wait(r.record(r.a))) }).wantErrors(t)
			})
		}
	}
}

func TestRaceReportStartsAtTheUsersFrames(t *testing.T) {
	onHost(t)
	var first, second string
	f := fakeTest(func(tb testing.TB) {
		r := newRig(tb)
		x := r.alloc(size)
		for range 100 {
			first, _ = here(), r.view(x, 8, 24).Fill(r.a, 1)
			second, _ = here(), r.b.Run(nothing, r.view(x, 16, 32))
		}
	})
	f.wantErrors(t, []string{"[16:32]", "allocated at gpumemtest_test.(*rig).alloc", "made at gpumemtest_test.(*rig).stream", first, second, "AsReadOnly"})
	for _, stack := range strings.Split(f.errors[0], "):\n")[1:] {
		if top, _, _ := strings.Cut(stack, "\n"); !strings.Contains(top, t.Name()) {
			t.Errorf("a stack starts with %s", top)
		}
	}
	t.Log(f.errors[0])
}

// Each of these comes between a fill of x on stream a and a fill of x on stream b.
var (
	orderings = map[string]func(r *rig, x gpumem.Buffer){
		"Sync":              func(r *rig, _ gpumem.Buffer) { r.ok(r.a.Sync(r.ctx)) },
		"Event.Sync":        func(r *rig, _ gpumem.Buffer) { r.ok(r.record(r.a).Sync(r.ctx)) },
		"Download":          func(r *rig, _ gpumem.Buffer) { r.download(r.a, r.alloc(1)) },
		"Upload to the CPU": func(r *rig, _ gpumem.Buffer) { r.upload(r.a, r.allocKind(gpumem.Pinned, 1)) },
		"UploadFrom the CPU": func(r *rig, _ gpumem.Buffer) {
			r.ok(r.allocKind(gpumem.Host, 1).UploadFrom(r.ctx, r.a, strings.NewReader("x"), 0))
		},
		"Event.Done": func(r *rig, _ gpumem.Buffer) {
			for e, done := r.record(r.a), false; !done; {
				done, _ = e.Done()
			}
		},
		"Sync on another goroutine": func(r *rig, _ gpumem.Buffer) {
			var wg sync.WaitGroup
			wg.Go(func() { _ = r.a.Sync(r.ctx) })
			wg.Wait()
		},
		"Sync that reports a fault": func(r *rig, _ gpumem.Buffer) {
			r.ok(r.a.Run(func([][]byte) error { return errors.New("wrong") }))
			_ = r.a.Sync(r.ctx)
		},
		"a third stream": func(r *rig, _ gpumem.Buffer) {
			r.ok(r.c.Wait(r.record(r.a)))
			r.ok(r.b.Wait(r.record(r.c)))
		},
		"Sync of a third stream": func(r *rig, _ gpumem.Buffer) {
			r.ok(r.c.Wait(r.record(r.a)))
			r.ok(r.c.Sync(r.ctx))
		},
		"Resize on a third stream": func(r *rig, x gpumem.Buffer) { r.own(x.Resize(r.c, 1<<20)) },
		"Sync of the same handle": func(r *rig, _ gpumem.Buffer) {
			twin, err := r.dev.AdoptStream(r.a.Handle())
			r.ok(err)
			r.ok(errors.Join(twin.Sync(r.ctx), twin.Close()))
		},
		"Sync of a peer": func(r *rig, x gpumem.Buffer) {
			peer := newRig(r.TB)
			r.ok(peer.alloc(size).CopyFromPeer(peer.a, x, r.a))
			r.ok(peer.a.Sync(r.ctx))
		},
	}
	lookalikes = map[string]func(r *rig, x gpumem.Buffer){
		"nothing":                  func(*rig, gpumem.Buffer) {},
		"Sync of the wrong stream": func(r *rig, _ gpumem.Buffer) { r.ok(r.b.Sync(r.ctx)) },
		"Wait the wrong way":       func(r *rig, _ gpumem.Buffer) { r.ok(r.a.Wait(r.record(r.b))) },
		"Close":                    func(r *rig, _ gpumem.Buffer) { r.ok(r.a.Close()) },
		"Resize in place":          func(r *rig, x gpumem.Buffer) { r.own(x.Resize(r.b, size)) },
		"an empty Download":        func(r *rig, _ gpumem.Buffer) { r.download(r.a, r.alloc(0)) },
		"an event that has moved": func(r *rig, _ gpumem.Buffer) {
			e := r.record(r.a)
			r.ok(r.c.Record(e))
			r.ok(r.b.Wait(e))
		},
		"a cancelled Sync": func(r *rig, _ gpumem.Buffer) {
			ctx, cancel := context.WithCancel(r.ctx)
			cancel()
			gpumemtest.Stall(r, r.a)
			_ = r.a.Sync(ctx)
		},
		"an UploadFrom that times out": func(r *rig, _ gpumem.Buffer) {
			ctx, cancel := context.WithTimeout(r.ctx, 10*time.Millisecond)
			defer cancel()
			gpumemtest.Stall(r, r.a)
			_ = r.allocKind(gpumem.Host, 1).UploadFrom(ctx, r.a, strings.NewReader("x"), 0)
		},
		"an event that is not done": func(r *rig, _ gpumem.Buffer) {
			gpumemtest.Stall(r, r.a)
			_, _ = r.record(r.a).Done()
		},
		"Trim, which waits for a fence": func(r *rig, _ gpumem.Buffer) {
			y := r.alloc(8 << 20)
			r.ok(errors.Join(y.Fill(r.a, 0), y.Free()))
			_, err := r.dev.Allocator(gpumem.GPU).Trim(r.ctx, 0)
			r.ok(err)
		},
		"reused memory, which makes b wait for a": func(r *rig, _ gpumem.Buffer) {
			gpumemtest.Stall(r, r.a)
			y := r.alloc(size)
			r.ok(errors.Join(y.Fill(r.a, 0), y.Free()))
			r.ok(r.alloc(size).Fill(r.b, 0))
		},
		"an Upload that waits for staging memory": func(r *rig, _ gpumem.Buffer) { r.upload(r.a, r.alloc(96<<20)) },
	}
)

func fillTwice(between func(*rig, gpumem.Buffer)) *fakeTB {
	return fakeTest(func(tb testing.TB) {
		r := newRig(tb)
		x := r.alloc(size)
		r.ok(x.Fill(r.a, 1))
		between(r, x)
		r.ok(x.Fill(r.b, 2))
	})
}

func TestWhatOrders(t *testing.T) {
	onHost(t)
	for name, between := range orderings {
		t.Run(name, func(t *testing.T) { fillTwice(between).wantErrors(t) })
	}
}

func TestWhatDoesNotOrder(t *testing.T) {
	onHost(t)
	for name, between := range lookalikes {
		t.Run(name, func(t *testing.T) { fillTwice(between).wantErrors(t, []string{"stream race"}) })
	}
}

func TestSleepOrders(t *testing.T) {
	onHost(t)
	needPages(t)
	fillTwice(func(r *rig, _ gpumem.Buffer) {
		pool := r.dev.Allocator(gpumem.GPU)
		r.ok(errors.Join(pool.Sleep(r.ctx), pool.Wake(r.ctx)))
	}).wantErrors(t)
}

func TestInterleavedColumns(t *testing.T) {
	onHost(t)
	columns := func(second int) *fakeTB {
		return fakeTest(func(tb testing.TB) {
			r := newRig(tb)
			dst, src := r.tensor(r.view(r.alloc(100+size), 100, size), 8, 8), r.tensor(r.alloc(size), 8, 8)
			r.ok(dst.CopyBlock(r.a, src, gpumem.Block{Dim: 1, Count: 4}))
			r.ok(dst.CopyBlock(r.b, src, gpumem.Block{Dim: 1, DstStart: second, Count: 4}))
		})
	}
	columns(4).wantErrors(t)
	columns(3).wantErrors(t, []string{"[103:104]"})
}

func TestOwnersShareAHistory(t *testing.T) {
	onHost(t)
	fakeTest(func(tb testing.TB) {
		r := newRig(tb)
		x := r.alloc(size)
		tail := r.own(r.view(x, 60, 4).Retain())
		r.ok(errors.Join(x.Fill(r.a, 0), x.Free(), tail.Fill(r.b, 0)))
	}).wantErrors(t, []string{"[60:64]"})
}

func TestPtrAndFailedCallsTouchNothing(t *testing.T) {
	onHost(t)
	r := newRig(t)
	x := r.alloc(size)
	r.ok(x.Fill(r.a, 0))
	_, err := x.Ptr(r.b)
	r.ok(err)
	r.ok(x.CopyFrom(r.b, x))
	if r.view(x, 0, 8).CopyFrom(r.b, r.view(x, 4, 8)) == nil || !errors.Is(x.AsReadOnly().Fill(r.b, 0), gpumem.ErrReadOnly) {
		t.Error("a bad call has succeeded")
	}
}

func TestGraphs(t *testing.T) {
	onHost(t)
	var captured, launched string
	withGraph := func(use func(r *rig, x gpumem.Buffer, g *gpumem.Graph)) *fakeTB {
		return fakeTest(func(tb testing.TB) {
			r := newRig(tb)
			x := r.alloc(size)
			use(r, x, r.capture(r.a, func() (err error) {
				scratch := r.alloc(size)
				captured, err = here(), x.CopyFrom(r.a, scratch)
				return errors.Join(err, scratch.Fill(r.a, 0), scratch.Free())
			}))
		})
	}
	withGraph(func(r *rig, x gpumem.Buffer, g *gpumem.Graph) {
		r.ok(x.Fill(r.b, 0)) // The capture ran nothing.
		r.ok(errors.Join(g.Launch(r.b), g.Launch(r.c), g.Launch(r.a), x.Fill(r.a, 0)))
	}).wantErrors(t)
	f := withGraph(func(r *rig, x gpumem.Buffer, g *gpumem.Graph) {
		launched, _ = here(), g.Launch(r.b)
		r.download(r.a, x)
	})
	f.wantErrors(t, []string{"Written by copy", captured, "graph launched at", launched, "Read by download"})
}

func TestManyRacesAreCutShort(t *testing.T) {
	onHost(t)
	f := fakeTest(func(tb testing.TB) {
		r := newRig(tb)
		x := r.alloc(size)
		r.ok(x.Fill(r.a, 0))
		atEachDepth(25, func() { r.ok(x.Fill(r.b, 0)) })
	})
	f.wantErrors(t, append(make([][]string, 20), []string{"20 of 25 races"})...)
}

func atEachDepth(depth int, fn func()) {
	if depth > 0 {
		fn()
		atEachDepth(depth-1, fn)
	}
}
