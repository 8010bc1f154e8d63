//go:build linux

package selfcheck

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/testutil/standin"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/internal/testutil/testranks"
)

// tables are the lists of checks that a worker of this binary can be told to use.
var tables = map[string][]check{"unruly": unruly, "spoiled": spoiled()}

func TestMain(m *testing.M) {
	if table, isWorker := tables[os.Args[min(1, len(os.Args)-1)]]; isWorker {
		if err := work(context.Background(), os.Args[2], os.Stdout, table); err != nil {
			fmt.Fprintln(os.Stderr, err)
			os.Exit(1)
		}
		return
	}
	m.Run()
}

func runTable(t *testing.T, name string, timeout time.Duration) []Result {
	self, err := os.Executable()
	if err != nil {
		t.Fatal(err)
	}
	return run(t.Context(), Config{Worker: []string{self, name}, Device: "host", Ranks: 2, Timeout: timeout}, tables[name]).Checks
}

func onRankOne(fn func() error) func(*worker) (string, string, error) {
	return func(w *worker) (string, string, error) {
		if w.g.Rank() == 1 {
			return "odd", "", fn()
		}
		return "even", "fine", nil
	}
}

var unruly = []check{
	{"first", true, onRankOne(func() error { return nil })},
	{"hangs", true, onRankOne(func() error { time.Sleep(time.Hour); return nil })},
	{"lacks", true, onRankOne(func() error { return errors.ErrUnsupported })},
	{"crashes", true, onRankOne(func() error { panic("out of cheese") })},
	{"fails", true, onRankOne(func() error { return errors.New("a bad byte") })},
	{"quits", false, func(*worker) (string, string, error) { os.Exit(0); return "", "", nil }},
	{"last", false, onRankOne(nil)},
}

func TestOneCheckDoesNotStopTheRest(t *testing.T) {
	t.Parallel()
	want := []Result{
		{"first", OK, "even", "fine"},
		{"hangs", Failed, "", "not finished after 4s"},
		{"lacks", Unsupported, "odd", "unsupported"},
		{"crashes", Failed, "", "out of cheese"},
		{"fails", Failed, "odd", "rank 1: a bad byte"},
		{"quits", Failed, "", "without a result"},
		{"last", OK, "even", "fine"},
	}
	if got := runTable(t, "unruly", 4*time.Second); !slices.EqualFunc(got, want, func(got, want Result) bool {
		return got.Name == want.Name && got.Status == want.Status && got.Path == want.Path && strings.Contains(got.Detail, want.Detail)
	}) {
		t.Errorf("got %q", got)
	}
}

func TestCrashIsNamedThoughAnotherRanksOutputComesLate(t *testing.T) {
	j := &job{
		Config: Config{Timeout: time.Hour}, size: 2, deadline: time.NewTimer(time.Hour),
		report: new(Report), names: []string{"passes", "crashes"}, otherOutput: map[string][]string{},
	}
	passed := func(rank int) string {
		return fmt.Sprintf(`[%d] %s{"name":"passes","status":"ok","Rank":%[1]d}`, rank, messagePrefix)
	}
	for _, line := range []string{"[1] chatter", passed(1), "[1] panic: out of cheese", "[0] chatter", passed(0), "[0] rank 1 has gone"} {
		fmt.Fprintln(j, line)
	}
	j.finish(errors.New("rank 0 exited"))
	want := []Result{{"passes", OK, "", ""}, {"crashes", Failed, "", "rank 0 exited; [0] rank 1 has gone; [1] panic: out of cheese"}}
	if !slices.Equal(j.report.Checks, want) {
		t.Errorf("got %q", j.report.Checks)
	}
}

// spoiling changes a byte of each large copy, which leaves the small proofs of set-up alone.
type spoiling struct{ driver.Device }

func (d spoiling) Copy(s driver.Stream, dst, src uintptr, size int) error {
	if size < 4096 {
		return d.Device.Copy(s, dst, src, size)
	}
	return errors.Join(d.Device.Copy(s, dst, src, size), d.Run(s, func() { driver.Bytes(dst, size)[size/2] += 64 }))
}

func spoil(d driver.Device) driver.Device { return spoiling{d} }

func (w *worker) openWith(name string, opts testdev.Options) error {
	dev, err := testdev.OpenCore(name, opts)
	if w.dev = (*gpumem.Device)(dev); err == nil {
		w.s, err = w.dev.NewStream()
	}
	return err
}

// spoiled leaves out the checks that have planted faults of their own.
func spoiled() (table []check) {
	for _, c := range checks {
		if slices.Contains([]string{"pool", "copy", "share", "multicast", "userbuf"}, c.name) {
			table = append(table, check{c.name, c.ranks, func(w *worker) (string, string, error) {
				if err := w.openWith("host", testdev.Options{Wrap: spoil}); err != nil {
					return "", "", err
				}
				return c.run(w)
			}})
		}
	}
	return table
}

func TestChecksNoticeWrongBytes(t *testing.T) {
	t.Parallel()
	results := runTable(t, "spoiled", 30*time.Second)
	for _, r := range results {
		if r.Status != Failed || r.Path == "" || !strings.Contains(r.Detail, "wrong bytes") {
			t.Errorf("got %q", r)
		}
	}
	if len(results) != 5 {
		t.Errorf("got %q", results)
	}
}

func TestNCCLCheckOnTheStandIn(t *testing.T) {
	cuda := standin.New(t, standin.Config{GPUs: 3})
	t.Setenv("GPUMEM_NCCL", standin.NewNCCL(t, cuda, standin.NCCLConfig{}).Path)
	for _, sound := range []bool{true, false} {
		testranks.Run(t, testranks.Config{Size: 3}, func(t *testing.T, r *testranks.Rank) {
			w, name, opts := &worker{ctx: r.Ctx, g: r.Group}, fmt.Sprint("cuda:", r.Rank()), testdev.Options{Library: cuda.Path}
			if !sound {
				opts.Wrap = spoil
			}
			if err := w.openWith(name, opts); err != nil {
				t.Fatal(err)
			}
			defer w.dev.Close()
			path, detail, err := ncclCheck(w)
			if !strings.HasPrefix(path, "NCCL 2.") || sound != strings.HasSuffix(detail, "window") || sound != (err == nil) {
				t.Errorf("got %q, %q, %v", path, detail, err)
			}
			_ = r.Barrier(r.Ctx) // so that no rank closes its device under another
		})
	}
}
