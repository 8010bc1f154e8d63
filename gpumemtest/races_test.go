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
	"github.com/gpumem/gpumem/internal/testutil/testdev"
)

const size = 64

type operation struct {
	name   string
	writes bool
	queue  func(r *checked, s *gpumem.Stream, x gpumem.Buffer)
}

var operations = []operation{
	{"fill", true, func(r *checked, s *gpumem.Stream, x gpumem.Buffer) { r.OK(x.Fill(s, 1)) }},
	{"copy", true, func(r *checked, s *gpumem.Stream, x gpumem.Buffer) { r.OK(x.CopyFrom(s, r.Alloc(gpumem.Host, size))) }},
	{"copy", false, func(r *checked, s *gpumem.Stream, x gpumem.Buffer) { r.OK(r.alloc(size).CopyFrom(s, x)) }},
	{"batch", true, func(r *checked, s *gpumem.Stream, x gpumem.Buffer) {
		r.OK(s.CopyBatch([]gpumem.Copy{{Dst: x, Src: r.alloc(size)}}))
	}},
	{"batch", false, func(r *checked, s *gpumem.Stream, x gpumem.Buffer) {
		r.OK(s.CopyBatch([]gpumem.Copy{{Dst: r.Alloc(gpumem.Host, size), Src: x}}))
	}},
	{"copy of rows", true, func(r *checked, s *gpumem.Stream, x gpumem.Buffer) {
		r.OK(s.CopyRows([]gpumem.TensorPair{{Dst: r.tensor(x, 1, size), Src: r.tensor(r.alloc(size), 1, size)}}, []int{0}, []int{0}))
	}},
	{"copy of rows", false, func(r *checked, s *gpumem.Stream, x gpumem.Buffer) {
		r.OK(s.CopyRows([]gpumem.TensorPair{{Dst: r.tensor(r.Alloc(gpumem.Host, size), 1, size), Src: r.tensor(x, 1, size)}}, []int{0}, []int{0}))
	}},
	{"Run", true, func(r *checked, s *gpumem.Stream, x gpumem.Buffer) { r.OK(s.Run(nothing, x)) }},
	{"Run", false, func(r *checked, s *gpumem.Stream, x gpumem.Buffer) { r.OK(s.Run(nothing, x.AsReadOnly())) }},
	{"upload", true, func(r *checked, s *gpumem.Stream, x gpumem.Buffer) { r.upload(s, x) }},
	{"upload", true, func(r *checked, s *gpumem.Stream, x gpumem.Buffer) {
		r.OK(x.UploadFrom(r.Ctx, s, bytes.NewReader(make([]byte, size)), 0))
	}},
	{"download", false, func(r *checked, s *gpumem.Stream, x gpumem.Buffer) { r.On(s).Read(x) }},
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
				run := func(between func(*checked)) *fakeTB {
					return fakeTest(func(tb testing.TB) {
						r := newChecked(tb)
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
				run(func(r *checked) { r.drain(r.a) }).wantErrors(t, want...)
				run(func(r *checked) { r.OK(r.b.Wait(r.record(r.a))) }).wantErrors(t)
			})
		}
	}
}

func TestRaceReportStartsAtTheUsersFrames(t *testing.T) {
	onHost(t)
	var first, second string
	f := fakeTest(func(tb testing.TB) {
		r := newChecked(tb)
		x := r.alloc(size)
		for range 100 {
			first, _ = here(), r.View(x, 8, 24).Fill(r.a, 1)
			second, _ = here(), r.b.Run(nothing, r.View(x, 16, 32))
		}
	})
	f.wantErrors(t, []string{"[16:32]", "allocated at gpumemtest_test.(*checked).alloc", "made at gpumemtest_test.newChecked", first, second, "AsReadOnly"})
	for _, stack := range strings.Split(f.errors[0], "):\n")[1:] {
		if top, _, _ := strings.Cut(stack, "\n"); !strings.Contains(top, t.Name()) {
			t.Errorf("a stack starts with %s", top)
		}
	}
	t.Log(f.errors[0])
}

// Each of these comes between a fill of x on stream a and a fill of x on stream b.
var (
	orderings = map[string]func(r *checked, x gpumem.Buffer){
		"Sync":              func(r *checked, _ gpumem.Buffer) { r.OK(r.a.Sync(r.Ctx)) },
		"Event.Sync":        func(r *checked, _ gpumem.Buffer) { r.OK(r.record(r.a).Sync(r.Ctx)) },
		"Download":          func(r *checked, _ gpumem.Buffer) { r.Read(r.alloc(1)) },
		"Upload to the CPU": func(r *checked, _ gpumem.Buffer) { r.upload(r.a, r.Alloc(gpumem.Pinned, 1)) },
		"UploadFrom the CPU": func(r *checked, _ gpumem.Buffer) {
			r.OK(r.Alloc(gpumem.Host, 1).UploadFrom(r.Ctx, r.a, strings.NewReader("x"), 0))
		},
		"Event.Done": func(r *checked, _ gpumem.Buffer) {
			for e, done := r.record(r.a), false; !done; {
				done, _ = e.Done()
			}
		},
		"Sync on another goroutine": func(r *checked, _ gpumem.Buffer) {
			var wg sync.WaitGroup
			wg.Go(func() { _ = r.a.Sync(r.Ctx) })
			wg.Wait()
		},
		"Sync that reports a fault": func(r *checked, _ gpumem.Buffer) {
			r.OK(r.a.Run(func([][]byte) error { return errors.New("wrong") }))
			_ = r.a.Sync(r.Ctx)
		},
		"a third stream": func(r *checked, _ gpumem.Buffer) {
			r.OK(r.c.Wait(r.record(r.a)))
			r.OK(r.b.Wait(r.record(r.c)))
		},
		"Sync of a third stream": func(r *checked, _ gpumem.Buffer) {
			r.OK(r.c.Wait(r.record(r.a)))
			r.OK(r.c.Sync(r.Ctx))
		},
		"Resize on a third stream": func(r *checked, x gpumem.Buffer) { r.Own(x.Resize(r.c, 1<<20)) },
		"Sync of the same handle": func(r *checked, _ gpumem.Buffer) {
			twin, err := r.Dev.AdoptStream(r.a.Handle())
			r.OK(err)
			r.OK(errors.Join(twin.Sync(r.Ctx), twin.Close()))
		},
		"Sync of a peer": func(r *checked, x gpumem.Buffer) {
			peer := newChecked(r.TB)
			r.OK(peer.alloc(size).CopyFromPeer(peer.a, x, r.a))
			r.OK(peer.a.Sync(r.Ctx))
		},
	}
	lookalikes = map[string]func(r *checked, x gpumem.Buffer){
		"nothing":                  func(*checked, gpumem.Buffer) {},
		"Sync of the wrong stream": func(r *checked, _ gpumem.Buffer) { r.OK(r.b.Sync(r.Ctx)) },
		"Wait the wrong way":       func(r *checked, _ gpumem.Buffer) { r.OK(r.a.Wait(r.record(r.b))) },
		"Close":                    func(r *checked, _ gpumem.Buffer) { r.OK(r.a.Close()) },
		"Resize in place":          func(r *checked, x gpumem.Buffer) { r.Own(x.Resize(r.b, size)) },
		"an empty Download":        func(r *checked, _ gpumem.Buffer) { r.Read(r.alloc(0)) },
		"an event that has moved": func(r *checked, _ gpumem.Buffer) {
			e := r.record(r.a)
			r.OK(r.c.Record(e))
			r.OK(r.b.Wait(e))
		},
		"a cancelled Sync": func(r *checked, _ gpumem.Buffer) {
			ctx, cancel := context.WithCancel(r.Ctx)
			cancel()
			gpumemtest.Stall(r, r.a)
			_ = r.a.Sync(ctx)
		},
		"an UploadFrom that times out": func(r *checked, _ gpumem.Buffer) {
			ctx, cancel := context.WithTimeout(r.Ctx, 10*time.Millisecond)
			defer cancel()
			gpumemtest.Stall(r, r.a)
			_ = r.Alloc(gpumem.Host, 1).UploadFrom(ctx, r.a, strings.NewReader("x"), 0)
		},
		"an event that is not done": func(r *checked, _ gpumem.Buffer) {
			gpumemtest.Stall(r, r.a)
			_, _ = r.record(r.a).Done()
		},
		"Trim, which waits for a fence": func(r *checked, _ gpumem.Buffer) {
			y := r.alloc(8 << 20)
			r.OK(errors.Join(y.Fill(r.a, 0), y.Free()))
			_, err := r.Dev.Allocator(gpumem.GPU).Trim(r.Ctx, 0)
			r.OK(err)
		},
		"reused memory, which makes b wait for a": func(r *checked, _ gpumem.Buffer) {
			gpumemtest.Stall(r, r.a)
			y := r.alloc(size)
			r.OK(errors.Join(y.Fill(r.a, 0), y.Free()))
			r.OK(r.alloc(size).Fill(r.b, 0))
		},
		"an Upload that waits for staging memory": func(r *checked, _ gpumem.Buffer) { r.upload(r.a, r.alloc(96<<20)) },
	}
)

func fillTwice(between func(*checked, gpumem.Buffer)) *fakeTB {
	return fakeTest(func(tb testing.TB) {
		r := newChecked(tb)
		x := r.alloc(size)
		r.OK(x.Fill(r.a, 1))
		between(r, x)
		r.OK(x.Fill(r.b, 2))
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
	testdev.NeedLinux(t, "pools of pages")
	fillTwice(func(r *checked, _ gpumem.Buffer) {
		pool := r.Dev.Allocator(gpumem.GPU)
		r.OK(errors.Join(pool.Sleep(r.Ctx), pool.Wake(r.Ctx)))
	}).wantErrors(t)
}

func TestInterleavedColumns(t *testing.T) {
	onHost(t)
	columns := func(second int) *fakeTB {
		return fakeTest(func(tb testing.TB) {
			r := newChecked(tb)
			dst, src := r.tensor(r.View(r.alloc(100+size), 100, size), 8, 8), r.tensor(r.alloc(size), 8, 8)
			r.OK(dst.CopyBlock(r.a, src, gpumem.Block{Dim: 1, Count: 4}))
			r.OK(dst.CopyBlock(r.b, src, gpumem.Block{Dim: 1, DstStart: second, Count: 4}))
		})
	}
	columns(4).wantErrors(t)
	columns(3).wantErrors(t, []string{"[103:104]"})
}

func TestOwnersShareAHistory(t *testing.T) {
	onHost(t)
	fakeTest(func(tb testing.TB) {
		r := newChecked(tb)
		x := r.alloc(size)
		tail := r.Own(r.View(x, 60, 4).Retain())
		r.OK(errors.Join(x.Fill(r.a, 0), x.Free(), tail.Fill(r.b, 0)))
	}).wantErrors(t, []string{"[60:64]"})
}

func TestPtrAndFailedCallsTouchNothing(t *testing.T) {
	onHost(t)
	r := newChecked(t)
	x := r.alloc(size)
	r.OK(x.Fill(r.a, 0))
	_, err := x.Ptr(r.b)
	r.OK(err)
	r.OK(x.CopyFrom(r.b, x))
	if r.View(x, 0, 8).CopyFrom(r.b, r.View(x, 4, 8)) == nil || !errors.Is(x.AsReadOnly().Fill(r.b, 0), gpumem.ErrReadOnly) {
		t.Error("a bad call has succeeded")
	}
}

func TestGraphs(t *testing.T) {
	onHost(t)
	var captured, launched string
	withGraph := func(use func(r *checked, x gpumem.Buffer, g *gpumem.Graph)) *fakeTB {
		return fakeTest(func(tb testing.TB) {
			r := newChecked(tb)
			x := r.alloc(size)
			use(r, x, r.capture(r.a, func() (err error) {
				scratch := r.alloc(size)
				captured, err = here(), x.CopyFrom(r.a, scratch)
				return errors.Join(err, scratch.Fill(r.a, 0), scratch.Free())
			}))
		})
	}
	withGraph(func(r *checked, x gpumem.Buffer, g *gpumem.Graph) {
		r.OK(x.Fill(r.b, 0)) // The capture ran nothing.
		r.OK(errors.Join(g.Launch(r.b), g.Launch(r.c), g.Launch(r.a), x.Fill(r.a, 0)))
	}).wantErrors(t)
	f := withGraph(func(r *checked, x gpumem.Buffer, g *gpumem.Graph) {
		launched, _ = here(), g.Launch(r.b)
		r.Read(x)
	})
	f.wantErrors(t, []string{"Written by copy", captured, "graph launched at", launched, "Read by download"})
}

func TestManyRacesAreCutShort(t *testing.T) {
	onHost(t)
	f := fakeTest(func(tb testing.TB) {
		r := newChecked(tb)
		x := r.alloc(size)
		r.OK(x.Fill(r.a, 0))
		atEachDepth(25, func() { r.OK(x.Fill(r.b, 0)) })
	})
	f.wantErrors(t, append(make([][]string, 20), []string{"20 of 25 races"})...)
}

func atEachDepth(depth int, fn func()) {
	if depth > 0 {
		fn()
		atEachDepth(depth-1, fn)
	}
}
