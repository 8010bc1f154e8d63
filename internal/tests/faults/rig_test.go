package faults

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/group"
	"github.com/gpumem/gpumem/internal/ranks/rankstore"
)

const (
	kib = 1 << 10
	mib = 1 << 20
)

var onGPU = strings.HasPrefix(os.Getenv("GPUMEM_DEVICE"), "cuda")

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

// rig is a device, a stream, and what must be given back before the device closes.
type rig struct {
	ctx  context.Context
	dev  *gpumem.Device
	s    *gpumem.Stream
	undo []func() error
}

func (r *rig) atEnd(undo func() error) { r.undo = append(r.undo, undo) }

func (r *rig) end() (err error) {
	for _, undo := range slices.Backward(r.undo) {
		err = errors.Join(err, undo())
	}
	return err
}

func (r *rig) stream() *gpumem.Stream { return must(r.dev.NewStream()) }

func (r *rig) allocator(cfg gpumem.AllocatorConfig) *gpumem.Allocator {
	return must(r.dev.NewAllocator(cfg))
}

func (r *rig) tensorIn(a *gpumem.Allocator, dims ...int) gpumem.Tensor {
	x := must(a.NewTensor(r.s, dtype.Uint8, dims...))
	r.atEnd(x.Free)
	return x
}

func (r *rig) tensor(dims ...int) gpumem.Tensor {
	return r.tensorIn(r.dev.Allocator(gpumem.GPU), dims...)
}

// folder has a short path, as a socket needs.
func (r *rig) folder() string {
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

func (r *rig) join(size int) []*group.Group {
	groups, store := make([]*group.Group, size), new(rankstore.Memory)
	check(errors.Join(together(size, func(rank int) {
		groups[rank] = must(group.Join(r.ctx, group.WithStore(store, rank, size)))
	})...))
	for _, g := range groups {
		r.atEnd(g.Close)
	}
	return groups
}
