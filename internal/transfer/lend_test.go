package transfer_test

import (
	"bytes"
	"errors"
	"sync"
	"sync/atomic"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/ops"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/internal/testutil/testkit"
)

const hungSize = 1000

// hang starts loads that fill b, each on the stream that on gives, and returns when all hang in their readers or their
// progress functions. finish lets them go on.
func (r copier) hang(b gpumem.Buffer, want []byte, inProgress bool, on func() copier) (finish func() error) {
	var all errgroup.Group
	var hung atomic.Int64
	gate, file, count := make(chan struct{}), bytes.NewReader(want), len(want)/hungSize
	wait := func(here bool) {
		if here {
			hung.Add(1)
			<-gate
		}
	}
	finish = sync.OnceValue(func() error { close(gate); return all.Wait() })
	r.Cleanup(func() { _ = finish() })
	for i := range count {
		r := on()
		load := ops.LoadItem{Dst: inner(r.View(b, i*hungSize, hungSize)), Offset: int64(i * hungSize), Src: readerFunc(func(p []byte, at int64) (int, error) {
			wait(!inProgress)
			return file.ReadAt(p, at)
		})}
		all.Go(func() error { return r.load(func(int) { wait(inProgress) }, load) })
	}
	testkit.Eventually(r, "every load hangs", func() bool { return int(hung.Load()) == count })
	return finish
}

// transfersGoThrough tries each path, with a strided load since that has scratch memory of its own.
func (r copier) transfersGoThrough() {
	for _, size := range []int{64, 5 * mib} {
		b, want := r.Alloc(gpumem.GPU, size), testkit.Noise(2*size, size)
		r.OK(r.upload(b, want[size:]))
		r.Holds(b, want[size:])
		r.OK(b.UploadFrom(r.Ctx, r.S, bytes.NewReader(want), 0))
		r.Holds(b, want[:size])
	}
	b := r.Alloc(gpumem.GPU, 3)
	r.OK(r.load(nil, ops.LoadItem{Dst: inner(b), Src: bytes.NewReader([]byte("a-b-c")), Width: 1, Pitch: 2}))
	r.Holds(b, []byte("abc"))
}

func TestHungLoadsStopNobody(t *testing.T) {
	for name, c := range map[string]struct{ ownStreams, inProgress bool }{
		"one stream": {}, "a stream each": {ownStreams: true}, "in progress": {inProgress: true},
	} {
		t.Run(name, func(t *testing.T) {
			r, want := newCopier(t), testkit.Noise(2*defaults.Slots*hungSize, 1)
			b, streams := r.Alloc(gpumem.GPU, len(want)), []*gpumem.Stream{r.S}
			finish := r.hang(b, want, c.inProgress, func() copier {
				if c.ownStreams {
					streams = append(streams, r.NewStream())
				}
				return copier{r.On(streams[len(streams)-1])}
			})
			r.transfersGoThrough()
			r.onNewStream().transfersGoThrough()
			r.trimStaging()
			r.stagingIsAtMost(defaults.Slots * defaults.SlotSize)
			r.OK(finish())
			r.Sync(streams...)
			r.Holds(b, want)
		})
	}
}

func TestHungReadersGetNoneOfTheReserve(t *testing.T) {
	r := copierOn(t, testdev.OpenNamed(t, "host", testdev.Options{}))
	want := testkit.Noise(2*defaults.Reserve*hungSize, 1)
	b, scrap := r.Alloc(gpumem.GPU, len(want)), r.Alloc(gpumem.GPU, 1)
	for range defaults.Slots - defaults.Reserve {
		other := r.onNewStream()
		other.Stall(other.S)
		r.OK(other.upload(other.Alloc(gpumem.GPU, 1), want[:1]))
	}
	finish := r.hang(b, want, false, func() copier { return r })
	r.OK(r.onNewStream().upload(scrap, want[:1]))
	r.transfersGoThrough()
	r.OK(finish())
	r.Holds(b, want)
}

func TestEachDriverCallFailsBesideHungReaders(t *testing.T) {
	want := testkit.Noise((defaults.StreamReadSlots+2)*hungSize, 1)
	testdev.SweepSample(t, func(dev *gpumem.Device) error {
		s, err := dev.NewStream()
		if err != nil {
			return err
		}
		b, err := s.Alloc(len(want))
		if err != nil {
			return err
		}
		defer b.Free()
		var all errgroup.Group
		var arrived sync.WaitGroup // Each reader hangs until every load has reached its own or failed.
		arrived.Add(len(want) / hungSize)
		for at := 0; at < len(want); at += hungSize {
			all.Go(func() error {
				arrive := sync.OnceFunc(arrived.Done)
				defer arrive()
				part, err := b.Slice(at, hungSize)
				return errors.Join(err, part.UploadFrom(t.Context(), s, readerFunc(func(p []byte, at int64) (int, error) {
					arrive()
					arrived.Wait()
					return copy(p, want[at:]), nil
				}), int64(at)))
			})
		}
		if err := all.Wait(); err != nil {
			return err
		}
		got, err := testdev.ReadAll(t.Context(), s, b)
		if err != nil {
			return err
		}
		return testkit.Compare(got, want)
	})
}
