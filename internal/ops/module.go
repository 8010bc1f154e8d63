package ops

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"

	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/kernels"
	"github.com/gpumem/gpumem/internal/mem/timeline"
	"github.com/gpumem/gpumem/internal/sys/backlog"
	"github.com/gpumem/gpumem/internal/sys/prune"
)

var (
	errNoModule     = errors.New("the module is nil; get one from Device.LoadModule")
	errModuleClosed = fmt.Errorf("the module is %w", core.ErrClosed)
)

// loadedCode is a device's modules.
type loadedCode struct {
	builtin   *kernels.Loader
	unloading sync.WaitGroup
	oneUnload sync.Mutex // an unload can block in the driver, and many at once would each hold a thread

	mu   sync.Mutex
	open map[*Module]struct{}
}

// unloadAll is for a device that takes no more calls, and whose work has finished.
func (c *loadedCode) unloadAll(releases *backlog.Backlog) {
	c.mu.Lock()
	open := slices.Collect(maps.Keys(c.open))
	c.mu.Unlock()
	for _, m := range open {
		m.shut()
	}
	c.unloading.Wait()
	c.builtin.Close(releases)
}

// Module is a user's image, loaded.
type Module struct {
	dev    *core.Device
	handle driver.Module

	finding sync.Mutex // held across the driver's call, which may be long
	kernels map[string]*Kernel

	mu      sync.Mutex
	users   int // calls under way, and graphs; the last one out of a closed module unloads it
	closed  bool
	streams map[*timeline.Timeline]bool // that have launched from it
	passes  prune.Schedule
}

// LoadModule loads PTX, a cubin or a fatbin.
func LoadModule(d *core.Device, image []byte) (*Module, error) {
	if err := d.Enter(); err != nil {
		return nil, err
	}
	defer d.Exit()
	if err := d.Driver().Supports(driver.FeatureKernels); err != nil {
		return nil, err
	}
	handle, err := d.Driver().Optional().LoadModule(image)
	if err != nil {
		return nil, err
	}
	m := &Module{dev: d, handle: handle, kernels: map[string]*Kernel{}, streams: map[*timeline.Timeline]bool{}}
	stateOf(d).code.mu.Lock()
	defer stateOf(d).code.mu.Unlock()
	stateOf(d).code.open[m] = struct{}{}
	return m, nil
}

// enter keeps the module loaded and its device open until exit. It notes s, if any, as a user.
func (m *Module) enter(s *core.Stream) error {
	if m == nil || m.dev == nil {
		return errNoModule
	}
	if err := m.dev.Enter(); err != nil {
		return err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.closed {
		m.dev.Exit()
		return errModuleClosed
	}
	m.users++
	if s != nil {
		m.addStream(s)
	}
	return nil
}

func (m *Module) exit() {
	m.Release()
	m.dev.Exit()
}

// addStream needs m.mu.
func (m *Module) addStream(s *core.Stream) {
	if m.streams[s.Timeline()] {
		return
	}
	if m.passes.Due(len(m.streams)) {
		m.streams = prune.Map(&m.passes, m.streams, func(line *timeline.Timeline, _ bool) bool { return line.Ended() })
	}
	m.streams[s.Timeline()] = true
}

// NoteLaunch implements core.Resident.
func (m *Module) NoteLaunch(s *core.Stream) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.addStream(s)
}

// Retain keeps a module that the caller has entered loaded until Release.
func (m *Module) Retain() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.users++
}

// Release ends a Retain.
func (m *Module) Release() {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.users--; m.closed && m.users == 0 {
		m.unloadLater()
	}
}

// Kernel finds a kernel by name.
func (m *Module) Kernel(name string) (*Kernel, error) {
	if err := m.enter(nil); err != nil {
		return nil, err
	}
	defer m.exit()
	if name == "" || strings.ContainsRune(name, 0) {
		return nil, errors.New("the name is empty or holds a NUL")
	}
	m.finding.Lock()
	defer m.finding.Unlock()
	if m.kernels[name] == nil {
		info, err := m.dev.Driver().Optional().FindFunction(m.handle, name)
		if err != nil {
			return nil, err
		}
		m.kernels[name] = &Kernel{module: m, name: name, info: info}
	}
	return m.kernels[name], nil
}

// Close does not wait. The module is unloaded once its launches have run.
func (m *Module) Close() {
	if m != nil && m.dev.Enter() == nil {
		defer m.dev.Exit()
		m.shut()
	}
}

func (m *Module) shut() {
	m.mu.Lock()
	defer m.mu.Unlock()
	if !m.closed && m.users == 0 {
		m.unloadLater()
	}
	m.closed = true
}

// unloadLater needs m.mu. Even an idle module is left to another goroutine, since the driver may wait for other work.
func (m *Module) unloadLater() {
	d := m.dev
	marks := make([]timeline.Mark, 0, len(m.streams))
	for line := range m.streams {
		marks = append(marks, line.Now())
	}
	stateOf(d).code.mu.Lock()
	delete(stateOf(d).code.open, m)
	stateOf(d).code.mu.Unlock()
	stateOf(d).code.unloading.Go(func() {
		if core.AwaitAll(marks) != nil {
			d.Releases().Add(m.unload) // for when the device has drained
			return
		}
		d.Releases().Do(m.unload)
	})
}

func (m *Module) unload() error {
	stateOf(m.dev).code.oneUnload.Lock()
	defer stateOf(m.dev).code.oneUnload.Unlock()
	return m.dev.Driver().Optional().UnloadModule(m.handle)
}
