package share

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testkit"
)

// linger takes everything and hangs up, but stays alive.
func linger(ctx context.Context, path string) {
	l, _, err := connect(ctx, path)
	must.Do(err)
	ask(l, request{Op: opTake, All: true})
	l.Close()
	fmt.Println("ready")
	awaitDeath()
}

// newFullSharer has one chunk: a live buffer of 512 KiB, and 1.5 MiB published as "x".
func newFullSharer(t *testing.T, opts ...PublishOption) *sharer {
	r := newSharer(t)
	r.OK(r.pool.SetLimit(2 * mib))
	r.Own(r.pool.Alloc(r.S, mib/2))
	r.offer("x", 3*mib/2, 1, opts...)
	return r
}

func (r *sharer) wantRetired(reason string) {
	r.Helper()
	r.Sync(r.S)
	testkit.Eventually(r, "the memory is retired", func() bool {
		return slices.ContainsFunc(must.Get(r.pool.Segments()), func(s gpumem.Segment) bool { return s.State == gpumem.SegmentRetired })
	})
	_, err := r.pool.Alloc(r.S, mib)
	r.Fails(err, gpumem.ErrOutOfMemory, "512.0 KiB is in use by 1 buffer, 1.5 MiB is retired (1.5 MiB "+reason+"), and 0 B of the 2.0 MiB limit is free")
	want := gpumem.Breakdown{InUse: mib / 2, Retired: 3 * mib / 2, RetiredReason: "1.5 MiB " + reason}
	oom, _ := errors.AsType[*gpumem.OutOfMemoryError](err)
	for _, got := range []gpumem.Breakdown{oom.Breakdown, r.pool.Stats().Breakdown, r.Dev.Stats().Kinds[gpumem.GPU].Breakdown} {
		if got != want {
			r.Errorf("got %+v, want %+v", got, want)
		}
	}
	for _, line := range []string{r.pool.Stats().String(), r.pool.Stats().Usage.String(), r.Dev.Stats().String()} {
		if strings.Count(line, "1.5 MiB retired (1.5 MiB "+reason+")") != 1 {
			r.Errorf("%q does not name the retired bytes once", line)
		}
	}
}

func (r *sharer) wantBack() {
	r.Helper()
	r.Own(r.pool.AllocWait(r.Ctx, r.S, 3*mib/2))
	if got := r.pool.Stats().Breakdown; got != (gpumem.Breakdown{InUse: 2 * mib}) {
		r.Errorf("got %+v", got)
	}
}

const (
	untilExit = "comes back when the clients that never released it are seen to exit"
	forGood   = "was writable by clients that never released it"
)

func TestReadOnlyMemoryComesBackAfterSIGTERM(t *testing.T) {
	for _, withdrawFirst := range []bool{true, false} {
		r := newFullSharer(t)
		worker := r.start("hoarder", r.path).expect("ready")
		if withdrawFirst {
			r.OK(r.server.Withdraw("x"))
		}
		r.OK(worker.cmd.Process.Signal(syscall.SIGTERM))
		if _ = worker.cmd.Wait(); !withdrawFirst {
			r.awaitStats(Stats{Published: 1})
			r.OK(r.server.Withdraw("x"))
		}
		r.wantBack()
	}
}

func TestReadOnlyMemoryStaysRetiredWhileAnyReaderLives(t *testing.T) {
	r := newFullSharer(t)
	first, second := r.start("lingerer", r.path).expect("ready"), r.start("hoarder", r.path).expect("ready")
	r.OK(r.server.Close())
	r.wantRetired(untilExit)
	first.kill()
	_, err := r.pool.AllocWait(r.Within(2*slowestPoll).Ctx, r.S, mib)
	r.Is(err, context.DeadlineExceeded)
	r.wantRetired(untilExit)
	second.kill()
	r.wantBack()
}

func TestWritableMemoryStaysRetired(t *testing.T) {
	r := newFullSharer(t, WithWrite())
	r.start("hoarder", r.path).expect("ready").kill()
	r.awaitStats(Stats{Published: 1})
	r.OK(r.server.Withdraw("x"))
	time.Sleep(grace)
	r.wantRetired(forGood)
}

func TestReaderExitsAfterItsChunkHasGone(t *testing.T) {
	r := newSharer(t)
	r.offer("x", mib, 1)
	worker := r.start("lingerer", r.path).expect("ready")
	r.awaitStats(Stats{Published: 1})
	r.OK(r.server.Withdraw("x"))
	r.Sync(r.S)
	testkit.Eventually(r, "the chunk has gone back", func() bool { return r.pool.Stats().Reserved == 0 })
	live := r.Own(r.pool.Alloc(r.S, mib))
	worker.kill()
	time.Sleep(2 * slowestPoll)
	if got := r.pool.Stats().Breakdown; got != (gpumem.Breakdown{InUse: mib, Free: mib}) || r.nextAddress(mib) == r.Addr(live) {
		t.Errorf("got %+v, or the new buffer's place was handed out", got)
	}
}
