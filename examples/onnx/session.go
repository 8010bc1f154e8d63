package main

import (
	"context"
	"errors"

	"github.com/gpumem/gpumem"
)

// session is a model in ONNX Runtime: on the CUDA provider if its pool is of GPU memory, and else on the CPU's.
// The engine holds one allocator for each device, so open one session at a time.
type session struct {
	ort       *api
	stream    *gpumem.Stream
	pool      *gpumem.Allocator
	allocator *allocator

	env, memoryInfo, handle uintptr
	registered              bool
}

func openSession(ctx context.Context, ort *api, s *gpumem.Stream, pool *gpumem.Allocator, model []byte) (*session, error) {
	e := &session{ort: ort, stream: s, pool: pool}
	err := e.registerPool()
	if err == nil {
		err = e.load(ctx, model)
	}
	if err != nil {
		return nil, errors.Join(err, e.close())
	}
	return e, nil
}

func (e *session) onGPU() bool { return e.pool.Stats().Kind == gpumem.GPU }

func (e *session) registerPool() (err error) {
	const logErrors, deviceAllocator, defaultMemory = 3, 0, 0
	ort, place, ordinal := e.ort, "Cpu", 0
	if e.onGPU() {
		place, ordinal = "Cuda", ordinalOf(e.stream.Device())
	}
	if err := ort.check(ort.CreateEnv(logErrors, "gpumem", &e.env)); err != nil {
		return err
	}
	if err := ort.check(ort.CreateMemoryInfo(place, deviceAllocator, int32(ordinal), defaultMemory, &e.memoryInfo)); err != nil {
		return err
	}
	if e.allocator, err = newAllocator(e.stream, e.pool, e.memoryInfo); err != nil {
		return err
	}
	err = ort.check(ort.RegisterAllocator(e.env, e.allocator.forC))
	e.registered = err == nil
	return err
}

func (e *session) load(ctx context.Context, model []byte) error {
	ort := e.ort
	var options uintptr
	if err := ort.check(ort.CreateSessionOptions(&options)); err != nil {
		return err
	}
	defer ort.ReleaseSessionOptions(options)
	// Without this, a session ignores the registered allocator.
	if err := ort.check(ort.AddSessionConfigEntry(options, "session.use_env_allocators", "1")); err != nil {
		return err
	}
	if e.onGPU() {
		if err := e.stream.Device().Do(func() error { return useCUDA(ort, options, e.stream) }); err != nil {
			return err
		}
	}
	return e.call(ctx, func() status { return ort.CreateSessionFromArray(e.env, model, len(model), options, &e.handle) }, nil)
}

// run computes output from input, and returns when that is done. Both are contiguous, and of the pool's kind.
func (e *session) run(ctx context.Context, input, output gpumem.Tensor) error {
	ort := e.ort
	var binding, options uintptr
	err := errors.Join(ort.check(ort.CreateIoBinding(e.handle, &binding)), ort.check(ort.CreateRunOptions(&options)))
	defer ort.ReleaseIoBinding(binding)
	defer ort.ReleaseRunOptions(options)
	if err == nil {
		err = errors.Join(e.bind(ort.BindInput, binding, inputName, input), e.bind(ort.BindOutput, binding, outputName, output))
	}
	if err != nil {
		return err
	}
	stop := func() { ort.ReleaseStatus(ort.RunOptionsSetTerminate(options)) }
	if err = e.call(ctx, func() status { return ort.RunWithBinding(e.handle, options, binding) }, stop); err != nil {
		_, trimErr := e.allocator.unlimited.Trim(ctx, 0)
		return errors.Join(err, trimErr)
	}
	return nil
}

// bind lends the engine a tensor's memory, with no copy.
func (e *session) bind(as func(uintptr, string, uintptr) status, binding uintptr, name string, t gpumem.Tensor) error {
	ptr, err := t.Ptr(e.stream)
	if err != nil {
		return err
	}
	var shape []int64
	for _, extent := range t.Shape() {
		shape = append(shape, int64(extent))
	}
	var value uintptr
	made := e.ort.CreateTensorWithDataAsOrtValue(e.memoryInfo, ptr, t.Buffer().Len(), shape, len(shape), onnxFloat, &value)
	if err := e.ort.check(made); err != nil {
		return err
	}
	defer e.ort.ReleaseValue(value) // the binding keeps a reference
	return e.ort.check(as(binding, name, value))
}

// call is for functions that touch memory. It first waits for our stream, because the CPU provider works outside it,
// and so does the CUDA provider while it loads weights.
func (e *session) call(ctx context.Context, function func() status, stop func()) error {
	if err := e.stream.Sync(ctx); err != nil {
		return err
	}
	return e.stream.Device().Do(func() error {
		return e.allocator.watch(func() error { return e.ort.check(function()) }, stop)
	})
}

// close takes a half-opened session too, since the engine ignores the release of NULL.
func (e *session) close() error {
	err := e.stream.Device().Do(func() error {
		e.ort.ReleaseSession(e.handle)
		return nil
	})
	if e.registered {
		err = errors.Join(err, e.ort.check(e.ort.UnregisterAllocator(e.env, e.memoryInfo)))
	}
	e.ort.ReleaseEnv(e.env)
	e.ort.ReleaseMemoryInfo(e.memoryInfo)
	if e.allocator != nil {
		err = errors.Join(err, e.allocator.close())
	}
	return err
}
