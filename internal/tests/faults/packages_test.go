package faults

import (
	"bytes"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/cabi"
	"github.com/gpumem/gpumem/dlpack"
	"github.com/gpumem/gpumem/hostmap"
	"github.com/gpumem/gpumem/internal/testutil/standin"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/observe"
	"github.com/gpumem/gpumem/share"
	"github.com/gpumem/gpumem/trace"
)

func TestSweepDLPack(t *testing.T) {
	testdev.NeedLinux(t, "these features")
	script := func(r *session) {
		theirs := r.NewStream()
		for _, kind := range []gpumem.Kind{gpumem.GPU, gpumem.Pinned} {
			a := r.NewAllocator(gpumem.AllocatorConfig{Kind: kind})
			r.atEnd(func() error { return r.closeOnceReleased(a) })
			x := r.tensorIn(a, 64)
			data := r.scribble(x)
			versioned := must(dlpack.Export(r.Ctx, r.S, x, dlpack.WithConsumerStream(dlpack.StreamOf(theirs))))
			check(r.holds(theirs, r.keep(must(dlpack.Import(theirs, versioned))).Buffer(), data))
			legacy := must(dlpack.ExportLegacy(r.Ctx, r.S, x))
			imported := r.keep(must(dlpack.ImportLegacy(theirs, legacy, dlpack.WithProducerStream(dlpack.StreamOf(r.S)))))
			check(r.holds(theirs, imported.Buffer(), data))
		}
	}
	sweepWithTheStandIn(t, script)
}

// closeOnceReleased outwaits an import's deleter, which runs on another goroutine if its work is not known to have ended.
func (r *session) closeOnceReleased(a *gpumem.Allocator) error {
	for ; ; time.Sleep(time.Millisecond) {
		if err := a.Close(); !errors.Is(err, gpumem.ErrBusy) || r.Ctx.Err() != nil {
			return err
		}
	}
}

func TestSweepEngine(t *testing.T) {
	sweep(t, func(r *session) {
		engine, other := must(cabi.New(r.NewAllocator(gpumem.AllocatorConfig{}))), r.NewStream()
		r.atEnd(engine.Close)
		ptr := must(engine.Alloc(r.S.Handle(), kib, 4*kib))
		r.atEnd(func() error { return engine.Free(ptr) })
		b := must(engine.Buffer(ptr + 1))
		check(errors.Join(b.Fill(r.S, 3), r.S.Sync(r.Ctx), engine.RecordStream(ptr, other.Handle())))
		check(r.holds(other, b, same(3, kib-1)))
	})
}

func TestSweepLegacyIPC(t *testing.T) {
	sweepStandIn(t, standin.New(t, standin.Config{}), func(r *session) {
		x := r.tensorIn(r.NewAllocator(gpumem.AllocatorConfig{Strategy: gpumem.Direct}), 512)
		data := r.scribble(x)
		handle, release, err := share.ExportIPC(r.Ctx, x.Buffer())
		check(err)
		r.atEnd(func() error { release(); return nil })
		opened := must(share.OpenIPC(r.Dev, handle))
		r.atEnd(opened.Free)
		check(r.holds(r.S, opened, data))
	})
}

func TestSweepWithdrawal(t *testing.T) {
	testdev.NeedLinux(t, "these features")
	sweep(t, func(r *session) {
		a, path := r.NewAllocator(gpumem.AllocatorConfig{Shareable: true}), filepath.Join(r.folder(), "socket")
		x := r.tensorIn(a, 64)
		data, server := r.scribble(x), must(share.Listen(r.Dev, path))
		r.atEnd(server.Close)
		check(server.Publish(r.Ctx, "x", x))
		client := must(share.Attach(r.Ctx, r.Dev, path))
		r.atEnd(client.Close)
		taken, err := client.Take(r.Ctx, "x")
		check(fromText(err))
		r.keep(taken)
		check(server.Withdraw("x"))
		check(r.holds(r.S, taken.Buffer(), data))
		must(a.Trim(r.Ctx, 0))
	})
}

func TestSweepHostmapTrimAndClose(t *testing.T) {
	sweep(t, func(r *session) {
		must(hostmap.Nearest(r.Dev))
		a := must(hostmap.New(r.Ctx, r.Dev, hostmap.Config{Path: hostmap.Mirror}))
		r.atEnd(a.Close)
		block := must(a.Alloc(kib))
		check(errors.Join(block.Buffer().Fill(r.S, 1), block.Free()))
		must(a.Trim(r.Ctx, 0))
		check(expect(a.Stats().Reserved == 0, "Trim left memory"))
	})
}

func TestSweepObservers(t *testing.T) {
	sweep(t, func(r *session) {
		history, profile := must(observe.StartHistory(r.Dev, observe.HistoryConfig{})), must(observe.StartProfile(r.Dev, observe.ProfileConfig{}))
		r.atEnd(history.Close)
		r.atEnd(profile.Close)
		var text bytes.Buffer
		log := must(observe.StartLog(r.Dev, &text, observe.LogConfig{}))
		r.atEnd(log.Close)
		other := r.NewStream()
		b := must(r.S.Alloc(kib))
		check(errors.Join(b.Fill(other, 1), b.Free()))
		r.tensor(3 * mib)
		check(errors.Join(log.Close(), history.WriteSnapshot(io.Discard), history.WriteLog(io.Discard), errOf(profile.WriteTo(io.Discard))))
		check(expect(len(must(trace.Read(&text)).Events) == 3, "the log is wrong"))

		registry, page := prometheus.NewRegistry(), httptest.NewRecorder()
		check(registry.Register(observe.NewCollector(r.Dev)))
		check(expect(len(must(registry.Gather())) > 0, "there are no metrics"))
		handler := observe.NewHandler(r.Dev, observe.HandlerConfig{History: history, Profile: profile})
		handler.ServeHTTP(page, httptest.NewRequestWithContext(r.Ctx, http.MethodGet, "/", nil))
		check(expect(page.Code == http.StatusOK, "there is no page"))
	})
}

func TestSweepReplay(t *testing.T) {
	recorded := &trace.Trace{Events: []trace.Event{
		{Action: trace.Allocate, Pointer: 1, Size: 3 * mib, Stream: 1},
		{Action: trace.Allocate, Pointer: 2, Size: kib, Stream: 2},
		{Action: trace.Free, Pointer: 1, Size: 3 * mib, Stream: 2},
		{Action: trace.Allocate, Pointer: 3, Size: mib, Stream: 1},
	}}
	t.Run("Replay", func(t *testing.T) {
		sweep(t, func(r *session) {
			result := must(trace.Replay(r.Ctx, r.Dev, recorded, trace.ReplayConfig{Verify: true}))
			check(expect(result.Replayed == 4, "events were lost"))
		})
	})
	t.Run("Fit", func(t *testing.T) {
		sweep(t, func(r *session) {
			result := must(trace.Fit(r.Ctx, r.Dev, &trace.Trace{Events: recorded.Events[:1]}, trace.ReplayConfig{WarmPasses: 1}))
			check(expect(result.Stats.Limit == 4*mib, "the limit is wrong"))
		})
	})
}
