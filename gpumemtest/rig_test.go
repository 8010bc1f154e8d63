package gpumemtest_test

import (
	"context"
	"fmt"
	"os"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/gpumemtest"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
)

// fakeTB keeps what a test would have reported. Any method that it lacks panics.
type fakeTB struct {
	testing.TB
	ctx          context.Context
	cleanups     []func()
	errors, logs []string
}

func (f *fakeTB) Helper()                  {}
func (f *fakeTB) Context() context.Context { return f.ctx }
func (f *fakeTB) Cleanup(fn func())        { f.cleanups = append(f.cleanups, fn) }
func (f *fakeTB) Logf(format string, args ...any) {
	f.logs = append(f.logs, fmt.Sprintf(format, args...))
}
func (f *fakeTB) Error(args ...any)              { f.errors = append(f.errors, fmt.Sprint(args...)) }
func (f *fakeTB) Fatal(args ...any)              { f.Error(args...); runtime.Goexit() }
func (f *fakeTB) Fatalf(format string, a ...any) { f.Fatal(fmt.Sprintf(format, a...)) }

func (f *fakeTB) Setenv(key, value string) {
	old := os.Getenv(key)
	f.Cleanup(func() { _ = os.Setenv(key, old) })
	if err := os.Setenv(key, value); err != nil {
		f.Fatal(err)
	}
}

// fakeTest runs test and its cleanups as package testing would.
func fakeTest(test func(testing.TB)) *fakeTB {
	ctx, cancel := context.WithTimeout(context.Background(), 20*time.Second)
	f, ended := &fakeTB{ctx: ctx}, make(chan struct{})
	go func() {
		defer close(ended)
		defer func() {
			cancel()
			for _, fn := range slices.Backward(f.cleanups) {
				fn()
			}
		}()
		test(f)
	}()
	<-ended
	return f
}

// wantErrors takes, for each error, the texts that it holds in order.
func (f *fakeTB) wantErrors(t *testing.T, want ...[]string) {
	t.Helper()
	if len(f.errors) != len(want) {
		t.Fatalf("got %d errors, want %d:\n%s", len(f.errors), len(want), strings.Join(f.errors, "\n\n"))
	}
	for i, texts := range want {
		rest, found := f.errors[i], false
		for _, text := range texts {
			if _, rest, found = strings.Cut(rest, text); !found {
				t.Fatalf("error %d lacks %q in its place:\n%s", i, text, f.errors[i])
			}
		}
	}
}

func onHost(t *testing.T) { t.Setenv("GPUMEM_DEVICE", "host") }

// here is the caller's file and line, as a stack shows them.
func here() string {
	_, file, line, _ := runtime.Caller(1)
	return fmt.Sprintf("%s:%d", file, line)
}

// checked adds two more streams to a rig whose device gpumemtest watches.
type checked struct {
	testdev.Rig
	a, b, c *gpumem.Stream // a is S
}

func newChecked(tb testing.TB, opts ...gpumem.Option) *checked {
	r := testdev.RigOn(tb, gpumemtest.Open(tb, opts...))
	return &checked{r, r.S, r.NewStream(), r.NewStream()}
}

func (r *checked) alloc(size int) gpumem.Buffer { return r.Own(r.a.Alloc(size)) }

func (r *checked) tensor(b gpumem.Buffer, dims ...int) gpumem.Tensor {
	t, err := gpumem.AsTensor(b, dtype.Uint8, dims...)
	r.OK(err)
	return t
}

func (r *checked) record(s *gpumem.Stream) *gpumem.Event {
	e, err := r.Dev.NewEvent()
	r.OK(err)
	r.OK(s.Record(e))
	return e
}

func (r *checked) upload(s *gpumem.Stream, b gpumem.Buffer) {
	r.OK(gpumem.Upload(r.Ctx, s, r.tensor(b, b.Len()), make([]byte, b.Len())))
}

func (r *checked) capture(s *gpumem.Stream, fn func() error) *gpumem.Graph {
	g, err := s.Capture(fn)
	r.OK(err)
	return g
}

// drain lets the work on s finish in a way that orders nothing.
func (r *checked) drain(s *gpumem.Stream) {
	done := make(chan struct{})
	r.OK(s.Run(func([][]byte) error { close(done); return nil }))
	<-done
}

func nothing([][]byte) error { return nil }
