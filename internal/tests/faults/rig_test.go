package faults

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"sync"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/group"
	"github.com/gpumem/gpumem/internal/ranks/rankstore"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
)

const (
	kib = 1 << 10
	mib = 1 << 20
)

// stop is the panic with which check ends a script.
type stop struct{ error }

func check(err error) {
	if err != nil {
		_, file, line, _ := runtime.Caller(1)
		panic(stop{fmt.Errorf("%s:%d: %w", filepath.Base(file), line, err)})
	}
}

func must[T any](value T, err error) T {
	if err != nil {
		_, file, line, _ := runtime.Caller(1)
		panic(stop{fmt.Errorf("%s:%d: %w", filepath.Base(file), line, err)})
	}
	return value
}

// attempt returns the error at which a script stops.
func attempt(script func()) (err error) {
	defer func() {
		cause := recover()
		if s, ok := cause.(stop); ok {
			err = s.error
		} else if cause != nil {
			panic(cause)
		}
	}()
	script()
	return nil
}

func errOf[T any](_ T, err error) error { return err }

// session adds to the rig what a script must give back before the device closes.
type session struct {
	testdev.Rig
	undo []func() error
}

func newSession(ctx context.Context, dev *gpumem.Device, s *gpumem.Stream) *session {
	return &session{Rig: testdev.Rig{TB: stopper{}, Ctx: ctx, Dev: dev, S: s}}
}

// stopper makes an error in the rig stop the script rather than the test, since errors are injected on purpose.
type stopper struct{ testing.TB }

func (stopper) Helper()           {}
func (stopper) Fatal(args ...any) { check(args[0].(error)) }

func (r *session) atEnd(undo func() error) { r.undo = append(r.undo, undo) }

func (r *session) end() (err error) {
	for _, undo := range slices.Backward(r.undo) {
		err = errors.Join(err, undo())
	}
	return err
}

func (r *session) tensorIn(a *gpumem.Allocator, dims ...int) gpumem.Tensor {
	x := must(a.NewTensor(r.S, dtype.Uint8, dims...))
	r.atEnd(x.Free)
	return x
}

func (r *session) tensor(dims ...int) gpumem.Tensor {
	return r.tensorIn(r.Dev.Allocator(gpumem.GPU), dims...)
}

// folder has a short path, as a socket needs.
func (r *session) folder() string {
	dir := must(os.MkdirTemp("", "fault"))
	r.atEnd(func() error { return os.RemoveAll(dir) })
	return dir
}

// together runs a script for each rank at once.
func together(size int, script func(rank int)) []error {
	errs := make([]error, size)
	var all sync.WaitGroup
	for rank := range size {
		all.Go(func() { errs[rank] = attempt(func() { script(rank) }) })
	}
	all.Wait()
	return errs
}

func (r *session) join(size int) []*group.Group {
	groups, store := make([]*group.Group, size), new(rankstore.Memory)
	check(errors.Join(together(size, func(rank int) {
		groups[rank] = must(group.Join(r.Ctx, group.WithStore(store, rank, size)))
	})...))
	for _, g := range groups {
		r.atEnd(g.Close)
	}
	return groups
}
