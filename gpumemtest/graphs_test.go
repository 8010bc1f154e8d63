package gpumemtest_test

import (
	"bytes"
	"errors"
	"strings"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/gpumemtest"
	"github.com/gpumem/gpumem/internal/testutil/must"
)

func (r *checked) captureIn(pool *gpumem.GraphPool, fn func() error) *gpumem.Graph {
	g, err := pool.Capture(r.a, fn)
	r.OK(err)
	return g
}

// through sets out to value by way of a temporary.
func (r *checked) through(s *gpumem.Stream, out gpumem.Buffer, value byte) error {
	b := r.alloc(out.Len())
	return errors.Join(b.Fill(s, value), out.CopyFrom(s, b), b.Free())
}

func TestRacesBetweenBranches(t *testing.T) {
	onHost(t)
	forked := func(work func(r *checked, x gpumem.Buffer) error) *fakeTB {
		return fakeTest(func(tb testing.TB) {
			r := newChecked(tb)
			x := r.alloc(size)
			g := r.capture(r.a, func() error {
				return errors.Join(x.Fill(r.a, 1), r.b.Wait(r.record(r.a)), work(r, x), r.a.Wait(r.record(r.b)), x.Fill(r.a, 2))
			})
			r.OK(g.Launch(r.c), g.Launch(r.b), x.Fill(r.b, 3))
		})
	}
	forked(func(r *checked, x gpumem.Buffer) error { return x.Fill(r.b, 4) }).wantErrors(t)
	forked(func(r *checked, x gpumem.Buffer) error { // The second temporary is the first one's memory.
		return errors.Join(r.through(r.a, r.alloc(size), 4), r.through(r.b, x, 5))
	}).wantErrors(t)
	forked(func(r *checked, x gpumem.Buffer) error {
		return errors.Join(x.Fill(r.b, 4), r.alloc(size).CopyFrom(r.a, x))
	}).wantErrors(t, []string{"stream race", "Written by fill", "Read by copy"})
	forked(func(r *checked, x gpumem.Buffer) error { // The wait for reused memory is no promise.
		return errors.Join(r.through(r.a, x, 4), r.through(r.b, x, 5))
	}).wantErrors(t, []string{"stream race", "Written by copy", "Written by copy"})
}

func TestAStackInACaptureHasNoInternalFrames(t *testing.T) {
	tb := fakeTest(func(tb testing.TB) {
		dev := gpumemtest.Open(tb)
		s := must.Get(dev.NewStream())
		must.Get(s.Capture(func() error { _, err := s.Alloc(size); return err }))
	})
	tb.wantErrors(t, []string{"never freed"}, []string{"leak", t.Name(), "(*Stream).Capture", t.Name()})
	if strings.Contains(tb.errors[1], "internal/core") {
		t.Error(tb.errors[1])
	}
}

func TestRacesWithAGraphPool(t *testing.T) {
	onHost(t)
	pooled := func(use func(r *checked, first, second *gpumem.Graph, x, result gpumem.Buffer)) *fakeTB {
		return fakeTest(func(tb testing.TB) {
			r := newChecked(tb)
			pool, x := must.Get(r.Dev.NewGraphPool()), r.alloc(size)
			var result gpumem.Buffer
			first := r.captureIn(pool, func() error { return r.through(r.a, x, 1) })
			second := r.captureIn(pool, func() error { result = r.alloc(size); return result.CopyFrom(r.a, x) })
			use(r, first, second, x, result)
		})
	}
	pooled(func(r *checked, first, second *gpumem.Graph, _, _ gpumem.Buffer) {
		r.OK(first.Launch(r.a), second.Launch(r.b), first.Launch(r.c))
	}).wantErrors(t)
	pooled(func(r *checked, first, second *gpumem.Graph, _, result gpumem.Buffer) {
		r.OK(second.Launch(r.a), r.alloc(size).CopyFrom(r.a, result), first.Launch(r.b), second.Launch(r.c))
	}).wantErrors(t)
	pooled(func(r *checked, _, second *gpumem.Graph, _, result gpumem.Buffer) {
		r.OK(second.Launch(r.a), r.alloc(size).CopyFrom(r.b, result))
	}).wantErrors(t, []string{"stream race", "Written by copy", "graph launched at", "Read by copy"})
	pooled(func(r *checked, _, second *gpumem.Graph, x, _ gpumem.Buffer) {
		r.OK(x.Fill(r.a, 2), second.Launch(r.b))
	}).wantErrors(t, []string{"stream race", "Written by fill", "Read by copy"})
}

func TestPoisonStaysOutOfGraphs(t *testing.T) {
	onHost(t)
	r := newChecked(t)
	out, copied := r.alloc(size), r.alloc(size)
	var in, result gpumem.Buffer
	g := r.capture(r.a, func() error {
		r.OK(r.through(r.a, out, 1))
		in, result = r.alloc(size), r.alloc(size)
		return errors.Join(copied.CopyFrom(r.a, in), result.Fill(r.a, 2))
	})
	r.Holds(in, bytes.Repeat([]byte{gpumemtest.Poison}, size))
	r.OK(in.Fill(r.a, 3), g.Launch(r.a), g.Launch(r.a), g.Close())
	for value, b := range []gpumem.Buffer{out, result, copied} {
		r.Holds(b, bytes.Repeat([]byte{byte(value + 1)}, size))
	}
}

func TestLeakedResultIsReported(t *testing.T) {
	var allocated string
	f := fakeTest(func(tb testing.TB) {
		r := newChecked(tb)
		out := r.alloc(size)
		r.captureIn(must.Get(r.Dev.NewGraphPool()), func() error {
			r.OK(r.through(r.a, out, 1))
			var result gpumem.Buffer
			allocated, result = here(), must.Get(r.a.Alloc(size))
			return result.Fill(r.a, 2)
		})
	})
	f.wantErrors(t, []string{"never freed: 1 buffer"}, []string{"leak: 1 buffer", allocated})
}
