package observe_test

import (
	"bytes"
	"errors"
	"io"
	"math"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime/debug"
	"strings"
	"testing"

	"github.com/google/pprof/profile"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/observe"
)

func profileBytes(t *testing.T, p *observe.Profile) []byte {
	return written(t, func(w io.Writer) error { _, err := p.WriteTo(w); return err })
}

// checkWorkProfile wants the exact figures of workload.work.
func checkWorkProfile(t *testing.T, data []byte) {
	t.Helper()
	parsed, err := profile.Parse(bytes.NewReader(data))
	must.Pass(t, err)
	got := map[string][4]int64{}
	for _, s := range parsed.Sample {
		name := filepath.Ext(s.Location[0].Line[0].Function.Name) + " " + s.Label["allocator"][0] + " " + s.Label["kind"][0]
		sum := got[name]
		for i, value := range s.Value {
			sum[i] += value
		}
		got[name] = sum
	}
	kind := gpumem.GPU.String()
	if len(got) != 2 || got[".loadWeights kv "+kind] != [4]int64{1, 64 * mib, 1, 64 * mib} ||
		got[".serveRequest kv "+kind] != [4]int64{11, 10*mib + 1000, 1, 1000} {
		t.Errorf("the profile has %v", got)
	}
}

func TestProfileOfEveryAllocationIsExact(t *testing.T) {
	r := newWorkload(t)
	p := r.profile(1)
	r.work(t)
	checkWorkProfile(t, profileBytes(t, p))
	if sites := p.Sites(); len(sites) != 3 || !strings.HasPrefix(sites[0].String(), "observe_test.workload.loadWeights (rig_test.go:") {
		t.Errorf("the sites are %v, want one for each line of work that succeeds", sites)
	}
	must.Pass(t, p.Close())
	keep(t, r.loadWeights(mib))
	checkWorkProfile(t, profileBytes(t, p))
}

func TestGoToolPprofOpensFileAndURL(t *testing.T) {
	if _, err := exec.LookPath("go"); err != nil {
		t.Skip("needs Go")
	}
	r := newWorkload(t)
	p := r.profile(1)
	r.work(t)
	path := filepath.Join(t.TempDir(), "gpu.pb.gz")
	must.Pass(t, os.WriteFile(path, profileBytes(t, p), 0o600))
	server := httptest.NewServer(p)
	defer server.Close()
	t.Setenv("PPROF_TMPDIR", t.TempDir())
	for want, args := range map[string][]string{
		`(?s)Type: inuse_space.*\n +64MB [^\n]*loadWeights`: {"-top", path},
		`\n +11 [^\n]*serveRequest`:                         {"-top", "-sample_index=alloc_objects", server.URL},
		`(?s)allocator: Total.*: kv\n.*kind: Total`:         {"-tags", path},
	} {
		out, err := exec.CommandContext(t.Context(), "go", append([]string{"tool", "pprof"}, args...)...).CombinedOutput()
		if err != nil || !regexp.MustCompile(want).Match(out) {
			t.Errorf("pprof %v gave %v, and no match for %s in:\n%s", args, err, want, out)
		}
	}
}

func TestEveryWayToAllocateStartsAtTheUsersFrame(t *testing.T) {
	testdev.NeedLinux(t, "growth in place")
	r := newWorkload(t)
	small := keep(t, r.loadWeights(1))
	growing := keep(t, must.Get(r.pool.Alloc(r.S, 1, gpumem.WithMaxSize(64*mib))))
	p := r.profile(1)
	must.Get(small.Resize(r.S, kib))
	must.Get(growing.Resize(r.S, 2*kib))
	keep(t, must.Get(r.S.NewTensor(dtype.Uint8, 3*kib)).Buffer())
	keep(t, must.Get(r.pool.AllocWait(t.Context(), r.S, 4*kib, gpumem.WithZeros())))
	keep(t, must.Get(r.Dev.Allocator(gpumem.Pinned).Alloc(nil, 5*kib)))
	keep(t, must.Get(must.Get(r.Dev.NewAllocator(gpumem.AllocatorConfig{Strategy: gpumem.Direct})).Alloc(r.S, 6*kib)))
	sites := p.Sites()
	if len(sites) != 7 || sites[6].InUseBytes != 0 || sites[6].AllocObjects != 2 || len(sites[6].Frames) != 0 {
		t.Fatalf("got %v, want six lines and the two earlier buffers", sites)
	}
	for i, site := range sites[:6] {
		if site.InUseBytes != int64(6-i)*kib || !strings.HasSuffix(site.Frames[0].Function, t.Name()) {
			t.Errorf("%v holds %d bytes, want this test and %d KiB", site, site.InUseBytes, 6-i)
		}
	}
}

func TestSamplingIsUnbiased(t *testing.T) {
	r := newWorkload(t)
	p := r.profile(64 * kib)
	const rounds = 100_000
	for range rounds {
		must.Pass(t, r.loadWeights(100*kib).Free())
		must.Pass(t, r.serveRequest(4*kib).Free())
	}
	for _, site := range p.Sites() {
		size := 4.0 * kib
		if strings.Contains(site.String(), "loadWeights") {
			size = 100 * kib
		}
		chance := -math.Expm1(-size / (64 * kib))
		tolerance := 6 * math.Sqrt((1-chance)/chance/rounds) // six standard deviations
		if math.Abs(float64(site.AllocObjects)/rounds-1) > tolerance || math.Abs(float64(site.AllocBytes)/size/rounds-1) > tolerance || site.InUseBytes != 0 {
			t.Errorf("%v has %d objects, %d bytes and %d in use; want about %d of %g", site, site.AllocObjects, site.AllocBytes, site.InUseBytes, rounds, size)
		}
	}
	if len(p.Sites()) != 2 {
		t.Errorf("the sites are %v", p.Sites())
	}
}

func TestUnsampledCallsMakeNoGarbage(t *testing.T) {
	r := newWorkload(t)
	r.profile(math.MaxInt)
	if garbage := testing.AllocsPerRun(1000, func() { _ = r.serveRequest(kib).Free() }); garbage != 0 {
		t.Errorf("%v allocations for each pair", garbage)
	}
}

func TestOutOfMemoryAndLeaksNameTheirSites(t *testing.T) {
	defer debug.SetGCPercent(debug.SetGCPercent(-1))
	r := newWorkload(t)
	p := r.profile(0)
	namesake := r
	namesake.pool = must.Get(r.Dev.NewAllocator(gpumem.AllocatorConfig{Name: "kv"}))
	keep(t, namesake.loadWeights(100*mib))
	r.loadWeights(16 * mib)
	for range 30 {
		r.serveRequest(8 * mib)
	}
	holders := regexp.MustCompile(`serveRequest \(rig_test.go:\d+\) with 240\S* MiB, \S+loadWeights \S+ with 16\S* MiB$`)
	if _, err := r.pool.Alloc(r.S, mib); !errors.Is(err, gpumem.ErrOutOfMemory) || !holders.MatchString(err.Error()) {
		t.Errorf("a full pool gave %v", err)
	}
	if err := r.pool.Close(); !errors.Is(err, gpumem.ErrLeak) || !holders.MatchString(err.Error()) {
		t.Errorf("Close gave %v", err)
	}
	must.Pass(t, p.Close())
	if err := namesake.pool.Close(); !errors.Is(err, gpumem.ErrLeak) || strings.Contains(err.Error(), "holders") {
		t.Errorf("with the profile closed, Close gave %v", err)
	}
}

func TestBadArguments(t *testing.T) {
	r := newWorkload(t)
	closed := must.Get(gpumem.Open("host"))
	must.Pass(t, closed.Close())
	second := func(_ any, err error) error { return err }
	for _, c := range []struct {
		want string
		err  error
	}{
		{"device is nil", second(observe.StartProfile(nil, observe.ProfileConfig{}))},
		{"device is nil", second(observe.StartHistory(nil, observe.HistoryConfig{}))},
		{"device is closed", second(observe.StartLog(closed, io.Discard, observe.LogConfig{}))},
		{"-1 is negative", second(observe.StartProfile(r.Dev, observe.ProfileConfig{SampleRate: -1}))},
		{"-1, is negative", second(observe.StartHistory(r.Dev, observe.HistoryConfig{Events: -1}))},
		{"not a kind", second(observe.StartHistory(r.Dev, observe.HistoryConfig{Kinds: []gpumem.Kind{9}}))},
		{"writer is nil", second(observe.StartLog(r.Dev, nil, observe.LogConfig{}))},
		{"writer is nil", second(r.profile(0).WriteTo(nil))},
		{"never started", second((*observe.Profile)(nil).WriteTo(io.Discard))},
		{"never started", new(observe.History).WriteSnapshot(io.Discard)},
		{"never started", (*observe.Log)(nil).Err()},
	} {
		if c.err == nil || !strings.Contains(c.err.Error(), c.want) {
			t.Errorf("got %v, want %q", c.err, c.want)
		}
	}
}
