package gpumem_test

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/testutil/faulty"
	"github.com/gpumem/gpumem/internal/testutil/standin"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
)

func twoStandIns(t *testing.T, link standin.Link) (to, from streamPair, lib *standin.Driver) {
	lib = standin.New(t, standin.Config{GPUs: 2})
	lib.SetLink(link)
	return standInPair(t, lib, 0), standInPair(t, lib, 1), lib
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

func (d twin) Optional() driver.Extensions {
	extensions := d.Device.Optional()
	extensions.Peers = twinPeers{extensions.Peers, d.unlinked}
	return extensions
}

type twinPeers struct {
	driver.Peers
	unlinked error
}

func (p twinPeers) EnablePeer(driver.Peer) error { return p.unlinked }

func oneGPUAsTwo(t *testing.T, unlinked error) (to, from streamPair) {
	if from = newPair(t); from.Dev.Info().Backend == "host" {
		t.Skip("this needs a GPU")
	}
	to = openPair(t, "", testdev.Options{Wrap: func(drv driver.Device) driver.Device { return twin{drv, unlinked} }})
	to.equal("the path is direct", need(to.Dev.PeerPath(from.Dev))(t).Direct, unlinked == nil)
	return to, from
}

func eachPairOfDevices(t *testing.T, test func(to, from streamPair)) {
	host := func(t *testing.T) streamPair { return openPair(t, "host", testdev.Options{}) }
	for name, open := range map[string]func(t *testing.T) (to, from streamPair){
		"two opens": func(t *testing.T) (streamPair, streamPair) { return newPair(t), newPair(t) },
		"to host":   func(t *testing.T) (streamPair, streamPair) { return host(t), newPair(t) },
		"from host": func(t *testing.T) (streamPair, streamPair) { return newPair(t), host(t) },
		"linked": func(t *testing.T) (streamPair, streamPair) {
			to, from, _ := twoStandIns(t, standin.Linked)
			return to, from
		},
		"unlinked": func(t *testing.T) (streamPair, streamPair) {
			to, from, _ := twoStandIns(t, standin.Unlinked)
			return to, from
		},

		"one GPU as two, direct": func(t *testing.T) (streamPair, streamPair) { return oneGPUAsTwo(t, nil) },
		"one GPU as two, staged": func(t *testing.T) (streamPair, streamPair) { return oneGPUAsTwo(t, errors.ErrUnsupported) },
	} {
		t.Run(name, func(t *testing.T) { test(open(t)) })
	}
}

func (r streamPair) copyFromPeer(dst gpumem.Buffer, from streamPair, src gpumem.Buffer) {
	r.Helper()
	want := from.scribble(src)
	r.OK(dst.CopyFromPeer(r.S, src, from.S))
	r.Holds(dst, want)
}

func TestCopyFromPeer(t *testing.T) {
	eachPairOfDevices(t, func(to, from streamPair) {
		for _, dstKind := range everyKind {
			for _, srcKind := range everyKind {
				to.copyFromPeer(to.Alloc(dstKind, 1001), from, from.Alloc(srcKind, 1001))
			}
		}
		const threePieces = 17<<20 + 3
		to.copyFromPeer(to.Alloc(gpumem.GPU, threePieces), from, from.View(from.Alloc(gpumem.GPU, threePieces+5), 5, threePieces))
		to.copyFromPeer(to.Alloc(gpumem.GPU, 0), from, from.Alloc(gpumem.GPU, 0))
		configs := []gpumem.AllocatorConfig{{Strategy: gpumem.Direct}, {Strategy: gpumem.DriverPool}, {ChunkSize: 2 << 20}}
		if from.Dev.Require(gpumem.FeatureSharing) == nil {
			configs = append(configs, gpumem.AllocatorConfig{Shareable: true})
		}
		for _, config := range configs {
			src := from.Own(from.NewAllocator(config).Alloc(from.S, 99))
			to.copyFromPeer(to.Alloc(gpumem.GPU, 99), from, src)
		}
	})
}

// foreignPage wraps a page that is mapped for its own GPU alone, as an attached tensor or a multicast view is.
func (r streamPair) foreignPage(writable bool) (b gpumem.Buffer, contents []byte) {
	r.Helper()
	drv, size := (*core.Device)(r.Dev).Driver().Optional(), (*core.Device)(r.Dev).Info().PageSize
	addr, err := drv.Reserve(size)
	r.OK(err)
	page, err := drv.CreateSharedPage(size)
	r.OK(err)
	r.OK(drv.Map(addr, size, page), drv.ReleasePage(page), drv.Grant(addr, size))
	b = r.Own(r.Dev.Wrap(addr, 4096, gpumem.WithRelease(func() {
		if err := errors.Join(drv.Unmap(addr, size), drv.Unreserve(addr, size)); err != nil {
			r.Error(err)
		}
	})))
	contents = r.scribble(b)
	if r.Sync(r.S); !writable {
		r.OK(drv.GrantRead(addr, size))
	}
	return b, contents
}

func TestCopyFromPeerOpensWrappedPages(t *testing.T) {
	for _, c := range []struct{ writable, refused bool }{{true, false}, {false, false}, {true, true}} {
		t.Run(fmt.Sprintf("%+v", c), func(t *testing.T) {
			const invalidDevice = 101
			to, from, lib := twoStandIns(t, standin.Linked)
			src, want := from.foreignPage(c.writable)
			dst := to.Alloc(gpumem.GPU, src.Len())
			to.equal("the path is direct", need(to.Dev.PeerPath(from.Dev))(t).Direct, true)
			if c.refused {
				lib.Fail("cuMemSetAccess", 1, invalidDevice)
			}
			before := lib.Calls("cuMemcpyPeerAsync")
			to.OK(dst.CopyFromPeer(to.S, src, from.S))
			to.Holds(dst, want)
			to.equal("the copy was staged", lib.Calls("cuMemcpyPeerAsync") == before, c.refused)
		})
	}
}

func TestCopyFromPeerIsInTheOrderOfBothStreams(t *testing.T) {
	eachPairOfDevices(t, func(to, from streamPair) {
		const size = 4096
		dst, src, later := to.Alloc(gpumem.GPU, size), from.Alloc(gpumem.GPU, size), from.Alloc(gpumem.GPU, size)
		to.copyFromPeer(dst, from, src)
		from.OK(later.CopyFrom(from.S, src), later.Fill(from.S, 0)) // A first use of either may wait.

		want := from.scribble(later)
		from.Sync(from.S)
		resume := from.Stall(from.S)
		to.OK(src.CopyFrom(from.S, later), dst.CopyFromPeer(to.S, src, from.S))
		to.settle()
		resume()
		to.Holds(dst, want)

		want = from.scribble(src)
		from.Sync(from.S)
		resume = to.Stall(to.S)
		to.OK(dst.CopyFromPeer(to.S, src, from.S), src.Free(), later.Free())
		reused := from.Alloc(gpumem.GPU, size)
		from.OK(reused.Fill(from.S, 0), reused.Free())
		closed := make(chan error, 1)
		go func() { closed <- from.Dev.Close() }()
		to.settle()
		if len(closed) > 0 {
			to.Error("the source's device closed under a queued copy")
		}
		resume()
		to.OK(<-closed)
		to.Holds(dst, want)
	})
}

func TestPeerPath(t *testing.T) {
	for link, reason := range map[standin.Link]string{
		standin.Linked: "arrived intact", standin.Unlinked: "no peer access", standin.Lossy: "wrong bytes",
	} {
		t.Run(reason, func(t *testing.T) {
			to, from, lib := twoStandIns(t, link)
			path := need(to.Dev.PeerPath(from.Dev))(t)
			if path.Direct != (link == standin.Linked) || !strings.Contains(path.Reason, reason) {
				t.Errorf("got %+v", path)
			}
			before := lib.Calls("cuMemcpyPeerAsync")
			to.copyFromPeer(to.Alloc(gpumem.GPU, 64), from, from.Alloc(gpumem.GPU, 64))
			to.equal("the copy was direct", lib.Calls("cuMemcpyPeerAsync") == before+1, path.Direct)
			to.equal("the path to another Open", need(to.Dev.PeerPath(standInPair(t, lib, 1).Dev))(t), path)
		})
	}
}

func TestCopyFromPeerRefusals(t *testing.T) {
	to, from := newPair(t), newPair(t)
	dst, src := to.Alloc(gpumem.GPU, 8), from.Alloc(gpumem.GPU, 8)
	to.refused(dst.CopyFromPeer(from.S, src, to.S), "destination", "another device")
	to.refused(dst.CopyFromPeer(to.S, src, to.S), "source", "another device")
	to.refused(dst.CopyFromPeer(to.S, src, nil), "source", "stream is nil")
	to.refused(dst.CopyFromPeer(to.S, from.View(src, 0, 4), from.S), "4 bytes and the destination 8")
	to.refused(errorOf(to.Dev.PeerPath(nil)), "device is nil")
	to.OK(src.Free())
	to.refused(dst.CopyFromPeer(to.S, src, from.S), gpumem.ErrFreed)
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
	var rigs [2]streamPair
	var wrappers [2]*faulty.Device
	for i := range rigs {
		dev, wrapper, err := testdev.OpenWith(fmt.Sprint("cuda:", i), testdev.Options{Library: lib.Path}, (*faulty.Device).ExpectPeers)
		rigs[i], wrappers[i] = streamPair{Rig: testdev.RigOn(t, need(dev, err)(t))}, wrapper
	}
	to, from := rigs[0], rigs[1]
	src, landed, dst := from.Alloc(gpumem.GPU, 256), to.Alloc(gpumem.GPU, 256), to.Alloc(gpumem.GPU, 256)
	want := from.scribble(src)
	work := func() error {
		if err := landed.CopyFromPeer(to.S, src, from.S); err != nil {
			return err
		}
		return to.S.CopyBatch(blockCopies(t, dst, landed, 16))
	}
	wrappers[side].FailNth(nth)
	err := work()
	fired = wrappers[side].Fired()
	wrappers[side].FailNth(0)
	if errors.Is(err, faulty.ErrInjected) {
		err = work()
	}
	to.OK(err)
	to.Holds(dst, want)
	to.OK(src.Free(), landed.Free(), dst.Free(), to.Dev.Close(), from.Dev.Close())
	to.equal(fmt.Sprint("left after failing call ", nth), append(wrappers[0].Outstanding(), wrappers[1].Outstanding()...), []string{})
	return fired
}
