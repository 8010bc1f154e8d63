package share

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/testutil/faulty"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/standin"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
)

// roundTrip is an owner and its client on one device. The client reads, between two signals, what the owner writes.
func roundTrip(dev *gpumem.Device, path string) (channelPath string, err error) {
	defer func() {
		if cause := recover(); cause != nil {
			err = cause.(error)
		}
		// An error of the owner's reaches the client as text.
		if refused, ok := errors.AsType[*refusal](err); ok && strings.Contains(refused.Message, faulty.ErrInjected.Error()) {
			err = faulty.ErrInjected
		}
	}()
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	ours, theirs := must.Get(dev.NewStream()), must.Get(dev.NewStream())
	b := must.Get(must.Get(dev.NewAllocator(gpumem.AllocatorConfig{Shareable: true})).Alloc(ours, 64))
	defer b.Free()
	must.Do(b.Fill(ours, 1))
	server := must.Get(Listen(dev, path))
	must.Do(server.Publish(ctx, "x", testdev.AsBytes(b)))
	must.Do(server.Publish(ctx, "y", testdev.AsBytes(b), WithWrite()))
	client := must.Get(Attach(ctx, dev, path))
	taken, opened := must.Get(client.TakeAll(ctx)), must.Get(client.OpenChannel(ctx, ""))
	accepted := must.Get(server.Accept(ctx))
	must.Do(b.Fill(ours, 2))
	must.Do(accepted.Signal(ours))
	must.Do(opened.Wait(theirs))
	if data := must.Get(testdev.ReadAll(ctx, theirs, taken["x"].Buffer())); !bytes.Equal(data, bytes.Repeat([]byte{2}, 64)) {
		return "", fmt.Errorf("the client read %v", data)
	}
	must.Do(accepted.Wait(ours))
	must.Do(server.Close())
	if err := ours.Sync(ctx); !errors.Is(err, gpumem.ErrClosed) {
		return "", fmt.Errorf("the released stream reports %w", err)
	}
	return opened.Path() + "; " + opened.Reason(), nil
}

func TestEachDriverCallFails(t *testing.T) {
	path := socketPath(t)
	scenario := func(dev *gpumem.Device) error {
		_, err := roundTrip(dev, path)
		return err
	}
	t.Run("device", func(t *testing.T) { testdev.Sweep(t, scenario) })
	t.Run("standin", func(t *testing.T) {
		testdev.SweepWith(t, "cuda:0", testdev.Options{Library: standin.New(t, standin.Config{}).Path}, nil, scenario)
	})
}

func openStandIn(t *testing.T, cfg standin.Config) (*sharer, *standin.Driver) {
	lib := standin.New(t, cfg)
	path, dev := socketPath(t), testdev.OpenNamed(t, "cuda:0", testdev.Options{Library: lib.Path})
	return &sharer{Rig: testdev.Rig{Dev: dev}.For(t), path: path}, lib
}

func TestChannelsOnOtherDrivers(t *testing.T) {
	const notSupported = 801
	for _, c := range []struct {
		cfg  standin.Config
		path string
	}{
		{standin.Config{Version: 12000}, "stream memory operations"},
		{standin.Config{AliasRegistered: true}, "stream memory operations"},
		{standin.Config{RegisterResult: notSupported}, "the CPU, in stream order; the GPU cannot reach"},
	} {
		r, lib := openStandIn(t, c.cfg)
		path, err := roundTrip(r.Dev, r.path)
		if r.OK(err); !strings.HasPrefix(path, c.path) {
			t.Errorf("with %+v the path is %q", c.cfg, path)
		}
		if lib.Calls("cuMemsetD32Async") == 0 {
			t.Error("the chunk was not zeroed")
		}
	}
}

func TestSharingNeedsVirtualMemory(t *testing.T) {
	r, _ := openStandIn(t, standin.Config{NoVirtualMemory: true})
	_, err := r.Dev.NewAllocator(gpumem.AllocatorConfig{Shareable: true})
	r.Fails(err, errors.ErrUnsupported, "virtual memory")
	_, err = Listen(r.Dev, r.path)
	r.Fails(err, errors.ErrUnsupported)
}

func TestLegacyIPCOnStandIn(t *testing.T) {
	r, _ := openStandIn(t, standin.Config{})
	s, direct := must.Get(r.Dev.NewStream()), must.Get(r.Dev.NewAllocator(gpumem.AllocatorConfig{Strategy: gpumem.Direct}))
	b, pooled := must.Get(direct.Alloc(s, 512)), must.Get(s.Alloc(512))
	defer b.Free()
	defer pooled.Free()
	_, _, err := ExportIPC(r.Ctx, pooled)
	r.Fails(err, nil, "Strategy: Direct")

	view := must.Get(b.Slice(100, 3))
	r.OK(view.Fill(s, 8))
	h, release, err := ExportIPC(r.Ctx, view)
	r.OK(err)
	defer release()
	r.Fails(direct.Close(), gpumem.ErrBusy)
	opened := must.Get(OpenIPC(r.Dev, h))
	r.wantFilled(s, opened, 8)
	r.OK(opened.Free())

	h.Size = 413
	_, err = OpenIPC(r.Dev, h)
	r.Fails(err, nil, "outside its allocation")
	_, err = OpenIPC(r.Dev, IPCHandle{})
	r.Fails(err, nil, "another process")
}
