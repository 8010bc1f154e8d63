package gpumem_test

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/testutil/faulty"
	"github.com/gpumem/gpumem/internal/testutil/standin"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
)

func twoStandIns(t *testing.T, link standin.Link) (to, from rig, lib *standin.Driver) {
	lib = standin.New(t, standin.Config{GPUs: 2})
	lib.SetLink(link)
	return standInRig(t, lib, 0), standInRig(t, lib, 1), lib
}

// twin poses as a second GPU, so that one real GPU runs the calls of both paths between two.
type twin struct {
	driver.Device
	unlinked error
}

func (d twin) Info() driver.Info {
	info := d.Device.Info()
	info.Ordinal++
	return info
}

func (d twin) EnablePeer(driver.Peer) error { return d.unlinked }

func oneGPUAsTwo(t *testing.T, unlinked error) (to, from rig) {
	if from = newRig(t); from.dev.Info().Backend == "host" {
		t.Skip("this needs a GPU")
	}
	to = rigOn(t, "", testdev.Options{Wrap: func(drv driver.Device) driver.Device { return twin{drv, unlinked} }})
	to.equal("the path is direct", need(to.dev.PeerPath(from.dev))(t).Direct, unlinked == nil)
	return to, from
}

func eachPairOfDevices(t *testing.T, test func(to, from rig)) {
	host := func(t *testing.T) rig { return rigOn(t, "host", testdev.Options{}) }
	for name, open := range map[string]func(t *testing.T) (to, from rig){
		"two opens": func(t *testing.T) (rig, rig) { return newRig(t), newRig(t) },
		"to host":   func(t *testing.T) (rig, rig) { return host(t), newRig(t) },
		"from host": func(t *testing.T) (rig, rig) { return newRig(t), host(t) },
		"linked":    func(t *testing.T) (rig, rig) { to, from, _ := twoStandIns(t, standin.Linked); return to, from },
		"unlinked":  func(t *testing.T) (rig, rig) { to, from, _ := twoStandIns(t, standin.Unlinked); return to, from },

		"one GPU as two, direct": func(t *testing.T) (rig, rig) { return oneGPUAsTwo(t, nil) },
		"one GPU as two, staged": func(t *testing.T) (rig, rig) { return oneGPUAsTwo(t, errors.ErrUnsupported) },
	} {
		t.Run(name, func(t *testing.T) { test(open(t)) })
	}
}

func (r rig) copyFromPeer(dst gpumem.Buffer, from rig, src gpumem.Buffer) {
	r.Helper()
	want := from.scribble(src)
	r.ok(dst.CopyFromPeer(r.s, src, from.s))
	r.holds(dst, want)
}

func TestCopyFromPeer(t *testing.T) {
	eachPairOfDevices(t, func(to, from rig) {
		for _, dstKind := range everyKind {
			for _, srcKind := range everyKind {
				to.copyFromPeer(to.alloc(dstKind, 1001), from, from.alloc(srcKind, 1001))
			}
		}
		const threePieces = 17<<20 + 3
		to.copyFromPeer(to.alloc(gpumem.GPU, threePieces), from, from.view(from.alloc(gpumem.GPU, threePieces+5), 5, threePieces))
		to.copyFromPeer(to.alloc(gpumem.GPU, 0), from, from.alloc(gpumem.GPU, 0))
		configs := []gpumem.AllocatorConfig{{Strategy: gpumem.Direct}, {Strategy: gpumem.DriverPool}, {ChunkSize: 2 << 20}}
		if from.dev.Require(gpumem.FeatureSharing) == nil {
			configs = append(configs, gpumem.AllocatorConfig{Shareable: true})
		}
		for _, config := range configs {
			src := from.own(from.allocator(config).Alloc(from.s, 99))
			to.copyFromPeer(to.alloc(gpumem.GPU, 99), from, src)
		}
	})
}

func TestCopyFromPeerIsInTheOrderOfBothStreams(t *testing.T) {
	eachPairOfDevices(t, func(to, from rig) {
		const size = 4096
		dst, src, later := to.alloc(gpumem.GPU, size), from.alloc(gpumem.GPU, size), from.alloc(gpumem.GPU, size)
		to.copyFromPeer(dst, from, src)
		from.ok(later.CopyFrom(from.s, src), later.Fill(from.s, 0)) // A first use of either may wait.

		want := from.scribble(later)
		from.sync()
		resume := from.stall(from.s)
		to.ok(src.CopyFrom(from.s, later), dst.CopyFromPeer(to.s, src, from.s))
		to.settle()
		resume()
		to.holds(dst, want)

		want = from.scribble(src)
		from.sync()
		resume = to.stall(to.s)
		to.ok(dst.CopyFromPeer(to.s, src, from.s), src.Free(), later.Free())
		reused := from.alloc(gpumem.GPU, size)
		from.ok(reused.Fill(from.s, 0), reused.Free())
		closed := make(chan error, 1)
		go func() { closed <- from.dev.Close() }()
		to.settle()
		if len(closed) > 0 {
			to.Error("the source's device closed under a queued copy")
		}
		resume()
		to.ok(<-closed)
		to.holds(dst, want)
	})
}

func TestPeerPath(t *testing.T) {
	for link, reason := range map[standin.Link]string{
		standin.Linked: "arrived intact", standin.Unlinked: "no peer access", standin.Lossy: "wrong bytes",
	} {
		t.Run(reason, func(t *testing.T) {
			to, from, lib := twoStandIns(t, link)
			path := need(to.dev.PeerPath(from.dev))(t)
			if path.Direct != (link == standin.Linked) || !strings.Contains(path.Reason, reason) {
				t.Errorf("got %+v", path)
			}
			before := lib.Calls("cuMemcpyPeerAsync")
			to.copyFromPeer(to.alloc(gpumem.GPU, 64), from, from.alloc(gpumem.GPU, 64))
			to.equal("the copy was direct", lib.Calls("cuMemcpyPeerAsync") == before+1, path.Direct)
			to.equal("the path to another Open", need(to.dev.PeerPath(standInRig(t, lib, 1).dev))(t), path)
		})
	}
}

func TestCopyFromPeerRefusals(t *testing.T) {
	to, from := newRig(t), newRig(t)
	dst, src := to.alloc(gpumem.GPU, 8), from.alloc(gpumem.GPU, 8)
	to.refused(dst.CopyFromPeer(from.s, src, to.s), "destination", "another device")
	to.refused(dst.CopyFromPeer(to.s, src, to.s), "source", "another device")
	to.refused(dst.CopyFromPeer(to.s, src, nil), "source", "stream is nil")
	to.refused(dst.CopyFromPeer(to.s, from.view(src, 0, 4), from.s), "4 bytes and the destination 8")
	to.refused(errorOf(to.dev.PeerPath(nil)), "device is nil")
	to.ok(src.Free())
	to.refused(dst.CopyFromPeer(to.s, src, from.s), gpumem.ErrFreed)
}

// The stand-in fails the test if anything is left, or is released under queued work.
func TestKernelsBatchesAndPeersSurviveEachFailedCall(t *testing.T) {
	for _, link := range []standin.Link{standin.Linked, standin.Unlinked} {
		for side := range 2 {
			t.Run(fmt.Sprint(link, side), func(t *testing.T) {
				lib := standin.New(t, standin.Config{GPUs: 2})
				lib.SetLink(link)
				nth := 1
				for failOneCall(t, lib, side, nth) {
					nth++
				}
				if nth == 1 {
					t.Error("no call was made to fail")
				}
			})
		}
	}
}

func failOneCall(t *testing.T, lib *standin.Driver, side, nth int) (fired bool) {
	var rigs [2]rig
	var wrappers [2]*faulty.Device
	for i := range rigs {
		dev, wrapper, err := testdev.OpenWith(fmt.Sprint("cuda:", i), testdev.Options{Library: lib.Path}, (*faulty.Device).ExpectPeers)
		rigs[i], wrappers[i] = rig{T: t, dev: need(dev, err)(t), s: testdev.NewStream(t, dev)}, wrapper
	}
	to, from := rigs[0], rigs[1]
	src, landed, dst := from.alloc(gpumem.GPU, 256), to.alloc(gpumem.GPU, 256), to.alloc(gpumem.GPU, 256)
	want := from.scribble(src)
	work := func() error {
		if err := landed.CopyFromPeer(to.s, src, from.s); err != nil {
			return err
		}
		return to.s.CopyBatch(blockCopies(t, dst, landed, 16))
	}
	wrappers[side].FailNth(nth)
	err := work()
	fired = wrappers[side].Fired()
	wrappers[side].FailNth(0)
	if errors.Is(err, faulty.ErrInjected) {
		err = work()
	}
	to.ok(err)
	to.holds(dst, want)
	to.ok(src.Free(), landed.Free(), dst.Free(), to.dev.Close(), from.dev.Close())
	to.equal(fmt.Sprint("left after failing call ", nth), append(wrappers[0].Outstanding(), wrappers[1].Outstanding()...), []string{})
	return fired
}
