package core

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/kernels"
	"github.com/gpumem/gpumem/internal/mem/timeline"
)

var (
	errNoModule     = errors.New("the module is nil; get one from Device.LoadModule")
	errModuleClosed = fmt.Errorf("the module is %w", ErrClosed)
)

// loadedCode is a device's modules.
type loadedCode struct {
	builtin   *kernels.Loader
	unloading sync.WaitGroup
	oneUnload sync.Mutex // an unload can block in the driver, and many at once would each hold a thread

	mu   sync.Mutex
	open map[*Module]struct{}
}

func (d *Device) initCode() {
	d.code.builtin, d.code.open = kernels.NewLoader(d.drv, d.info), map[*Module]struct{}{}
}

// unloadCode is for a device whose gate is empty and whose work has finished.
func (d *Device) unloadCode() {
	for _, m := range keys(&d.code.mu, d.code.open) {
		m.shut()
	}
	d.code.unloading.Wait()
	d.code.builtin.Close(&d.releases)
}

// Module is a user's image, loaded.
type Module struct {
	dev    *Device
	handle driver.Module

	finding sync.Mutex // held across the driver's call, which may be long
	kernels map[string]*Kernel

	mu      sync.Mutex
	users   int // calls under way, and graphs; the last one out of a closed module unloads it
	closed  bool
	streams []*timeline.Timeline // that have launched from it
}

// LoadModule loads PTX, a cubin or a fatbin.
func (d *Device) LoadModule(image []byte) (*Module, error) {
	if err := d.Enter(); err != nil {
		return nil, err
	}
	defer d.Exit()
	if err := d.drv.Supports(driver.FeatureKernels); err != nil {
		return nil, err
	}
	handle, err := d.drv.LoadModule(image)
	if err != nil {
		return nil, err
	}
	m := &Module{dev: d, handle: handle, kernels: map[string]*Kernel{}}
	d.code.mu.Lock()
	defer d.code.mu.Unlock()
	d.code.open[m] = struct{}{}
	return m, nil
}

// enter keeps the module loaded and its device open until exit. It notes s, if any, as a user.
func (m *Module) enter(s *Stream) error {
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
	m.drop()
	m.dev.Exit()
}

// addStream needs m.mu.
func (m *Module) addStream(s *Stream) {
	if !slices.Contains(m.streams, s.timeline) {
		m.streams = append(slices.DeleteFunc(m.streams, (*timeline.Timeline).Ended), s.timeline)
	}
}

func (m *Module) noteLaunch(s *Stream) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.addStream(s)
}

// retain keeps a module that the caller has entered loaded until drop.
func (m *Module) retain() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.users++
}

func (m *Module) drop() {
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
		info, err := m.dev.drv.FindFunction(m.handle, name)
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
	marks := make([]timeline.Mark, len(m.streams))
	for i, line := range m.streams {
		marks[i] = line.Now()
	}
	d.code.mu.Lock()
	delete(d.code.open, m)
	d.code.mu.Unlock()
	d.code.unloading.Go(func() {
		if AwaitAll(marks) != nil {
			d.releases.Add(m.unload) // for when the device has drained
			return
		}
		d.releases.Do(m.unload)
	})
}

func (m *Module) unload() error {
	m.dev.code.oneUnload.Lock()
	defer m.dev.code.oneUnload.Unlock()
	return m.dev.drv.UnloadModule(m.handle)
}
