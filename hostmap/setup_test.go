package hostmap_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"testing/fstest"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/hostmap"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/standin"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
)

// roundTrip sends noise to one block, copies it to another on the device, and reads that.
func roundTrip(ctx context.Context, a *hostmap.Allocator, s *gpumem.Stream, size int) error {
	from, err := a.Alloc(size)
	if err != nil {
		return err
	}
	defer from.Free()
	to, err := a.Alloc(size)
	if err != nil {
		return err
	}
	defer to.Free()
	sent, got := noise(size), make([]byte, size)
	for _, step := range []func() error{
		func() error { return second(from.WriteAt(sent, 0)) },
		func() error { return a.Flush(ctx, from.All()) },
		func() error { return to.Buffer().CopyFrom(s, from.Buffer()) },
		func() error { return a.Fetch(ctx, s, to.All()) },
		func() error { return second(to.ReadAt(got, 0)) },
	} {
		if err := step(); err != nil {
			return err
		}
	}
	if !bytes.Equal(got, sent) {
		return fmt.Errorf("%d bytes came back changed", size)
	}
	return nil
}

func scenario(cfg hostmap.Config) testdev.Scenario {
	return func(dev *gpumem.Device) error {
		s, err := dev.NewStream()
		if err != nil {
			return err
		}
		a, err := hostmap.New(context.Background(), dev, cfg)
		if err != nil {
			return err
		}
		return roundTrip(context.Background(), a, s, 1000)
	}
}

func TestEachDriverCallFailing(t *testing.T) {
	t.Run("auto", func(t *testing.T) { testdev.Sweep(t, scenario(hostmap.Config{})) })
	t.Run("managed", func(t *testing.T) { testdev.Sweep(t, scenario(hostmap.Config{Path: hostmap.Managed})) })
	t.Run("numa", func(t *testing.T) {
		lib := numaMachine(t, standin.Config{})
		testdev.SweepWith(t, "cuda:0", testdev.Options{Library: lib.Path}, nil, scenario(hostmap.Config{Path: hostmap.NUMA}))
	})
	t.Run("gdrcopy", func(t *testing.T) {
		lib := standin.New(t, standin.Config{})
		testdev.SweepWith(t, "cuda:0", testdev.Options{Library: lib.Path}, nil, scenario(forceGDR(lib.NewGDRCopy(standin.GDRConfig{}))))
	})
}

func TestEachGDRCopyCallFailing(t *testing.T) {
	lib := standin.New(t, standin.Config{})
	gdr := lib.NewGDRCopy(standin.GDRConfig{LibraryVersion: 206})
	for nth := 1; ; nth++ {
		gdr.Fail(nth)
		dev := openOn(t, lib, nil)
		err := errors.Join(scenario(forceGDR(gdr))(dev), dev.Close())
		if live := gdr.Live() + lib.Live(); live != "" {
			t.Fatalf("call %d failing left %s", nth, live)
		}
		if gdr.FailurePending() {
			must.Pass(t, err)
			return
		}
		if err != nil {
			must.Fail(t, err, nil, "gdr")
		}
	}
}

func TestChoice(t *testing.T) {
	const notNUMA = "not a NUMA node"
	for name, c := range map[string]struct {
		cuda    standin.Config
		node    int // 1 more than the GPU's
		gdr     standin.GDRConfig
		want    hostmap.Path
		reasons []string
	}{
		"numa":             {node: 1, want: hostmap.NUMA},
		"absent node":      {node: 1001, want: hostmap.GDRCopy, reasons: []string{"mbind for NUMA node 1000"}},
		"no registering":   {node: 1, cuda: standin.Config{RegisterResult: 801}, want: hostmap.GDRCopy, reasons: []string{"does not register"}},
		"aliased":          {node: 1, cuda: standin.Config{AliasRegistered: true}, want: hostmap.GDRCopy, reasons: []string{"another address"}},
		"old driver":       {cuda: standin.Config{Version: 12000}, want: hostmap.GDRCopy, reasons: []string{"older than CUDA 12.2"}},
		"gdrcopy 2.1":      {gdr: standin.GDRConfig{LibraryVersion: 201, ModuleVersion: 201}, want: hostmap.GDRCopy, reasons: []string{notNUMA}},
		"gdrcopy 3.0":      {gdr: standin.GDRConfig{LibraryVersion: 300, ModuleVersion: 300}, want: hostmap.GDRCopy, reasons: []string{notNUMA}},
		"dma-buf":          {gdr: standin.GDRConfig{LibraryVersion: 206, DMABuf: true}, want: hostmap.GDRCopy, reasons: []string{notNUMA}},
		"cached mapping":   {gdr: standin.GDRConfig{MappingType: 2}, want: hostmap.GDRCopy, reasons: []string{notNUMA}},
		"I/O mapping":      {gdr: standin.GDRConfig{MappingType: 3}, want: hostmap.Mirror, reasons: []string{notNUMA, "I/O memory"}},
		"old library":      {gdr: standin.GDRConfig{LibraryVersion: 200}, want: hostmap.Mirror, reasons: []string{notNUMA, "libgdrapi is version 2.0"}},
		"old module":       {gdr: standin.GDRConfig{ModuleVersion: 103}, want: hostmap.Mirror, reasons: []string{notNUMA, "module is version 1.3"}},
		"no module":        {gdr: standin.GDRConfig{NoModule: true}, want: hostmap.Mirror, reasons: []string{notNUMA, "/dev/gdrdrv"}},
		"mapping is wrong": {gdr: standin.GDRConfig{Disconnected: true}, want: hostmap.Mirror, reasons: []string{notNUMA, "came back changed"}},
	} {
		t.Run(name, func(t *testing.T) {
			lib := standin.New(t, c.cuda)
			if c.node > 0 {
				needNodeZero(t)
			}
			lib.SetMemoryNode(c.node - 1)
			cfg := hostmap.Config{GDRCopyLibrary: lib.NewGDRCopy(c.gdr).Path}
			r := newMapper(t, openOn(t, lib, nil), cfg)
			if r.a.Path() != c.want || r.a.Stats().Path != c.want.String() || r.a.Stats().Reason != r.a.Reason() {
				t.Fatalf("got %s", r.a.Stats().Path)
			}
			if (r.a.Reason() == "") != (len(c.reasons) == 0) {
				t.Errorf("the reason is %q", r.a.Reason())
			}
			for i, reason := range c.reasons {
				cfg.Path = hostmap.NUMA + hostmap.Path(i)
				must.Fail(t, errors.New(r.a.Reason()), nil, "not "+cfg.Path.String()+": ")
				must.Fail(t, errors.New(r.a.Reason()), nil, reason)
				err := second(hostmap.New(r.Ctx, r.Dev, cfg))
				must.Fail(t, err, nil, reason)
				if errors.Is(err, errors.ErrUnsupported) == strings.Contains(err.Error(), "changed") {
					t.Errorf("only a failed proof is not a lack of support: %v", err)
				}
			}
			must.Pass(t, roundTrip(r.Ctx, r.a, r.S, 5000))
		})
	}
}

func TestForcedPathNamesWhatIsMissing(t *testing.T) {
	dev := openOn(t, standin.New(t, standin.Config{NoManagedMemory: true}), nil)
	notLibrary := filepath.Join(t.TempDir(), "libtext.so")
	must.Pass(t, os.WriteFile(notLibrary, []byte("text"), 0o600))
	for want, cfg := range map[string]hostmap.Config{
		"managed-memory is not available": {Path: hostmap.Managed},
		"library not found":               {Path: hostmap.GDRCopy, GDRCopyLibrary: notLibrary + ".2"},
		"load " + notLibrary:              {Path: hostmap.GDRCopy, GDRCopyLibrary: notLibrary},
		"has no gdr_open":                 {Path: hostmap.GDRCopy, GDRCopyLibrary: standin.Build(t, fstest.MapFS{"a.c": {Data: []byte("int a;")}})},
	} {
		_, err := hostmap.New(t.Context(), dev, cfg)
		must.Fail(t, err, nil, want)
		must.Fail(t, err, errors.ErrUnsupported)
	}
}

// deaf loses every launch, as a GPU would whose kernels could not reach the memory.
type deaf struct{ driver.Device }

func (deaf) Launch(driver.Stream, *driver.Launch) error { return nil }

func TestEveryPathMustPassItsProof(t *testing.T) {
	for _, path := range []hostmap.Path{hostmap.NUMA, hostmap.GDRCopy, hostmap.Mirror, hostmap.Managed} {
		t.Run(path.String(), func(t *testing.T) {
			lib := standin.New(t, standin.Config{})
			if path == hostmap.NUMA {
				lib = numaMachine(t, standin.Config{})
			}
			cfg := hostmap.Config{Path: path, GDRCopyLibrary: lib.NewGDRCopy(standin.GDRConfig{}).Path}
			dev := openOn(t, lib, func(d driver.Device) driver.Device { return deaf{d} })
			must.Fail(t, second(hostmap.New(t.Context(), dev, cfg)), nil, "came back changed")
		})
	}
}

func TestAllocatorsOnTwoGPUsAtOnce(t *testing.T) {
	lib := standin.New(t, standin.Config{GPUs: 2})
	cfg := forceGDR(lib.NewGDRCopy(standin.GDRConfig{}))
	var group sync.WaitGroup
	for _, name := range []string{"cuda:0", "cuda:1"} {
		dev := must.Get(testdev.OpenCore(name, testdev.Options{Library: lib.Path}))
		defer func() { must.Pass(t, dev.Close()) }()
		for range 3 {
			group.Go(func() { must.Pass(t, scenario(cfg)((*gpumem.Device)(dev))) })
		}
	}
	group.Wait()
}

func TestLostDeviceStillCloses(t *testing.T) {
	lib := standin.New(t, standin.Config{})
	gdr := lib.NewGDRCopy(standin.GDRConfig{})
	r := newMapper(t, openOn(t, lib, nil), forceGDR(gdr))
	b := r.alloc(100)
	lib.Fault(700)
	must.Fail(t, r.a.Fetch(r.Ctx, r.S, b.All()), gpumem.ErrDeviceLost)
	must.Fail(t, r.a.Flush(r.Ctx, b.All()), gpumem.ErrDeviceLost)
	must.Pass(t, b.Free())
	must.Pass(t, r.a.Close())
}

func TestMirrorShowsInTheDevicesStatistics(t *testing.T) {
	r := newMapper(t, testdev.Open(t), hostmap.Config{Path: hostmap.Mirror})
	r.alloc(4 << 20)
	if kinds := r.Dev.Stats().Kinds; kinds[gpumem.GPU].Reserved != 4<<20 || kinds[gpumem.Pinned].Reserved != 4<<20 {
		t.Errorf("got %v", r.Dev.Stats())
	}
}

func TestNearest(t *testing.T) {
	near, err := hostmap.Nearest(testdev.Open(t))
	must.Pass(t, err)
	if near.Node < 0 && len(near.CPUs) > 0 {
		t.Errorf("got %+v", near)
	}
	if online, _ := os.ReadFile("/sys/devices/system/node/online"); string(online) == "0\n" && (near.Node != 0 || len(near.CPUs) == 0) {
		t.Errorf("a machine of one node gave %+v", near)
	}
}
