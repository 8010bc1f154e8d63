package kernels

import (
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/sys/backlog"
)

// Loader loads kernels on one device as they are needed.
type Loader struct {
	dev       driver.Device
	twins     bool
	functions [mostKernels]atomic.Uintptr // by index; 0 until loaded

	mu      sync.Mutex // held while loading, which does not delay kernels that are loaded
	modules map[*source]driver.Module
}

// NewLoader makes no driver call.
func NewLoader(dev driver.Device, info driver.Info) *Loader {
	return &Loader{dev: dev, twins: info.CPUStreams, modules: map[*source]driver.Module{}}
}

// Load returns k's function, which is 0 where twins run. The first time, it may wait for all work on the device.
func (l *Loader) Load(k *Kernel) (driver.Function, error) {
	slot := &l.functions[k.index]
	if f := slot.Load(); f != 0 || l.twins {
		return driver.Function(f), nil
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if f := slot.Load(); f != 0 {
		return driver.Function(f), nil
	}
	f, err := l.find(k)
	if err != nil {
		return 0, fmt.Errorf("load the library's kernel %s: %w", k.name, err)
	}
	slot.Store(uintptr(f))
	return f, nil
}

func (l *Loader) find(k *Kernel) (driver.Function, error) {
	if err := l.dev.Supports(driver.FeatureKernels); err != nil {
		return 0, err
	}
	module, loaded := l.modules[k.source]
	if !loaded {
		var err error
		if module, err = l.dev.Optional().LoadModule([]byte(k.source.ptx)); err != nil {
			return 0, err
		}
		l.modules[k.source] = module
	}
	info, err := l.dev.Optional().FindFunction(module, k.name)
	return info.Function, err
}

// Prepare makes launch a run of k, loading it if need be.
func (l *Loader) Prepare(launch *driver.Launch, k *Kernel, shape driver.Shape, args ...uint64) (err error) {
	if len(args) != k.params {
		return fmt.Errorf("the library's kernel %s takes %d arguments, not %d", k.name, k.params, len(args))
	}
	launch.Twin, launch.Shape = k.twin, shape
	launch.Args.Reset()
	for _, word := range args {
		launch.Args.AddWord(word)
	}
	launch.Function, err = l.Load(k)
	return err
}

// Close unloads everything. All launches have finished.
func (l *Loader) Close(releases *backlog.Backlog) {
	for _, module := range l.modules {
		releases.Do(func() error { return l.dev.Optional().UnloadModule(module) })
	}
}
