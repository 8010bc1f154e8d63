package observe_test

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strconv"
	"sync"
	"syscall"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/internal/testutil/testkit"
	"github.com/gpumem/gpumem/observe"
	"github.com/gpumem/gpumem/trace"
)

func TestLogHoldsTheKindsAskedFor(t *testing.T) {
	r := newWorkload(t)
	var gpu, pinned bytes.Buffer
	gpuLog := must.Get(observe.StartLog(r.Dev, &gpu, observe.LogConfig{}))
	pinnedLog := must.Get(observe.StartLog(r.Dev, &pinned, observe.LogConfig{Kinds: []gpumem.Kind{gpumem.Pinned}}))
	r.work(t)
	keep(t, r.serveRequest(0))
	keep(t, must.Get(r.Dev.Allocator(gpumem.Pinned).Alloc(nil, 7)))
	must.Pass(t, errors.Join(gpuLog.Close(), pinnedLog.Close(), gpuLog.Close()))
	if got := summarize(t, gpu.Bytes()); got != workSummary {
		t.Errorf("the default log has %+v", got)
	}
	if got := summarize(t, pinned.Bytes()); got != (summary{allocs: 1, live: 7}) {
		t.Errorf("the log of pinned memory has %+v", got)
	}
	result, err := trace.Replay(t.Context(), r.Dev, must.Get(trace.Read(&gpu)), trace.ReplayConfig{WarmPasses: -1})
	if err != nil || result.PeakLive != 65*mib {
		t.Errorf("the replay gave %+v, %v", result, err)
	}
}

func TestHistoryThatWrapsOrBeginsLateIsWhole(t *testing.T) {
	for _, limit := range []int{1, 2, 5, 1000} {
		r := newWorkload(t)
		keep(t, r.serveRequest(3))
		early := r.serveRequest(kib)
		h := must.Get(observe.StartHistory(r.Dev, observe.HistoryConfig{Events: limit}))
		r.work(t)
		must.Pass(t, early.Free())
		log, snapshot := summarize(t, written(t, h.WriteLog)), summarize(t, written(t, h.WriteSnapshot))
		if log != snapshot || log.live != workSummary.live+3 || log.allocs-log.frees != 3 {
			t.Errorf("with room for %d, the log has %+v and the snapshot %+v", limit, log, snapshot)
		}
		if events := log.allocs + log.frees + log.failures; events > limit+4 {
			t.Errorf("with room for %d, there are %d events", limit, events)
		}
	}
}

// churn passes buffers between goroutines, which resize, share and free them, so that addresses change hands.
func churn(t *testing.T, r workload, passed chan gpumem.Buffer) {
	s := must.Get(r.Dev.NewStream())
	defer s.Close()
	for range 1500 {
		var opts []gpumem.AllocOption
		if rand.IntN(200) == 0 && r.Dev.Require(gpumem.FeatureVirtualMemory) == nil {
			opts = append(opts, gpumem.WithMaxSize(mib))
		}
		passed <- must.Get(r.Dev.Allocator(gpumem.Kind(rand.IntN(2))).Alloc(s, 1+rand.IntN(kib)))
		passed <- must.Get(r.Dev.Allocator(gpumem.GPU).Alloc(s, 1+rand.IntN(kib), opts...))
		for range 2 {
			b := <-passed
			switch rand.IntN(4) {
			case 0:
				b = must.Get(b.Resize(s, rand.IntN(2*kib)))
			case 1:
				first := b
				b = must.Get(b.Retain())
				_ = first.Free()
			}
			if err := b.Free(); err != nil {
				t.Error(err)
			}
		}
	}
}

func TestRecordingsStayInOrderWhileObserversComeAndGo(t *testing.T) {
	r := newWorkload(t)
	kinds := []gpumem.Kind{gpumem.GPU, gpumem.Host}
	passed, done := make(chan gpumem.Buffer, 8), make(chan struct{})
	var workers sync.WaitGroup
	for range 4 {
		workers.Go(func() { churn(t, r, passed) })
	}
	go func() { workers.Wait(); close(done) }()
	var out bytes.Buffer
	log, p := must.Get(observe.StartLog(r.Dev, &out, observe.LogConfig{Kinds: kinds})), r.profile(kib)
	for running := true; running; {
		h := must.Get(observe.StartHistory(r.Dev, observe.HistoryConfig{Events: 50, Kinds: kinds}))
		written(t, h.WriteSnapshot)
		must.Pass(t, h.Close())
		if got := summarize(t, written(t, h.WriteLog)); got.live < 0 || got.frees > got.allocs {
			t.Errorf("a history has %+v", got)
		}
		select {
		case <-done:
			running = false
		default:
		}
	}
	must.Pass(t, log.Close())
	if got := summarize(t, out.Bytes()); got.live != 0 || got.allocs != got.frees || got.allocs == 0 {
		t.Errorf("the log has %+v", got)
	}
	for _, site := range p.Sites() {
		if site.InUseBytes != 0 {
			t.Errorf("%v still holds %d bytes", site, site.InUseBytes)
		}
	}
}

// poolResource draws on another allocator.
type poolResource struct{ workload }

func (p poolResource) Alloc(request gpumem.Request) (gpumem.Region, error) {
	b := p.loadWeights(request.Size)
	return gpumem.Region{Ptr: must.Get(b.Ptr(p.S)), Size: request.Size, Tag: b}, nil
}

func (poolResource) Free(region gpumem.Region) error { return region.Tag.(gpumem.Buffer).Free() }

func TestMemoryOfNestedAllocatorsIsRecordedOnce(t *testing.T) {
	r := newWorkload(t)
	h := must.Get(observe.StartHistory(r.Dev, observe.HistoryConfig{}))
	inner := must.Get(r.Dev.NewAllocator(gpumem.AllocatorConfig{Resource: poolResource{r}}))
	keep(t, must.Get(inner.Alloc(r.S, kib)))
	must.Pass(t, must.Get(inner.Alloc(r.S, kib)).Free())
	if got := summarize(t, written(t, h.WriteLog)); got != (summary{allocs: 1, live: r.pool.Stats().InUse}) {
		t.Errorf("the log has %+v", got)
	}
}

func TestFullDiskStopsOnlyTheRecording(t *testing.T) {
	full, err := os.OpenFile("/dev/full", os.O_WRONLY, 0)
	if err != nil {
		t.Skip(err)
	}
	defer full.Close()
	r := newWorkload(t)
	log, h := must.Get(observe.StartLog(r.Dev, full, observe.LogConfig{})), must.Get(observe.StartHistory(r.Dev, observe.HistoryConfig{}))
	r.work(t)
	_, profileErr := r.profile(0).WriteTo(full)
	for i, err := range []error{log.Close(), log.Err(), h.WriteLog(full), h.WriteSnapshot(full), profileErr} {
		if !errors.Is(err, syscall.ENOSPC) {
			t.Errorf("call %d gave %v", i, err)
		}
	}
}

// memoryViz runs PyTorch's own script. Its flame graphs are left alone, since it would download a tool for them.
func memoryViz(t *testing.T, command string, snapshot []byte) string {
	t.Helper()
	const script = `import importlib.util, os, runpy
runpy.run_path(os.path.join(os.path.dirname(importlib.util.find_spec("torch").origin), "cuda", "_memory_viz.py"), run_name="__main__")`
	path := filepath.Join(t.TempDir(), "snapshot.pickle")
	must.Pass(t, os.WriteFile(path, snapshot, 0o600))
	out := testdev.Run(t, testdev.Python(t, "torch"), "-c", script, command, path)
	if out.ExitCode != 0 {
		t.Fatalf("%s failed:\n%s", command, out.Stderr)
	}
	return out.Stdout
}

func TestPyTorchOpensTheSnapshot(t *testing.T) {
	r := newWorkload(t)
	h := must.Get(observe.StartHistory(r.Dev, observe.HistoryConfig{}))
	r.work(t)
	direct := must.Get(r.Dev.NewAllocator(gpumem.AllocatorConfig{Name: "\xff直", Strategy: gpumem.Direct}))
	keep(t, must.Get(direct.Alloc(r.S, 2*mib)))
	snapshot := written(t, h.WriteSnapshot)
	testkit.Eventually(t, "a chunk that the failure freed is back", func() bool { return r.pool.Stats().Reserved <= 128*mib })
	reserved := strconv.Itoa(r.pool.Stats().Reserved/mib + 2)
	wantText(t, memoryViz(t, "stats", snapshot), "total_allocated: 66.0MiB", "total_reserved: "+reserved+".0MiB")
	wantText(t, memoryViz(t, "trace", snapshot), "34 entries", ":64.0MiB]", "raise OutOfMemoryError # 512.0MiB")
	wantText(t, string(snapshot), "observe_test.workload.loadWeights", "rig_test.go")
}

func TestHistoryKeepsWhatWasLiveAtClose(t *testing.T) {
	dev := must.Get(gpumem.Open("host"))
	h := must.Get(observe.StartHistory(dev, observe.HistoryConfig{}))
	must.Get(must.Get(dev.NewStream()).Alloc(mib))
	if err := dev.Close(); !errors.Is(err, gpumem.ErrLeak) {
		t.Fatal(err)
	}
	must.Pass(t, h.Close())
	events := must.Get(trace.Read(bytes.NewReader(written(t, h.WriteSnapshot)))).Events
	if len(events) != 1 || events[0].Size != mib || filepath.Ext(events[0].Stack.Frames[0].Function) != "."+t.Name() {
		t.Errorf("the history is %+v", events)
	}
}

// The samples hold workload.work, as the first release wrote it. They are never written again.
func TestStoredFilesStillOpen(t *testing.T) {
	read := func(name string) []byte { return must.Get(os.ReadFile(filepath.Join("testdata", name))) }
	for _, name := range []string{"work.csv", "work.pickle"} {
		if got := summarize(t, read(name)); got != workSummary {
			t.Errorf("%s has %+v", name, got)
		}
	}
	checkWorkProfile(t, read("work.pb.gz"))
	wantText(t, memoryViz(t, "stats", read("work.pickle")), "total_allocated: 64.0MiB")
}
