package ranks_test

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/gpumem/gpumem/internal/ranks"
	"github.com/gpumem/gpumem/internal/testutil/testkit"
	"github.com/gpumem/gpumem/internal/testutil/testranks"
)

// gatherFiles has rank n give n files, and checks what arrives.
func gatherFiles(t *testing.T, r *testranks.Rank) error {
	var own []int
	for i := range r.Rank() {
		fd, err := unix.MemfdCreate("test", unix.MFD_CLOEXEC)
		if err != nil {
			t.Fatal(err)
		}
		own = append(own, fd)
		_, _ = unix.Write(fd, fmt.Append(nil, r.Rank(), i))
	}
	all, err := (*ranks.Group)(r.Group).AllGatherDescriptors(r.Ctx, "files", own, nil)
	ranks.CloseDescriptors(own)
	defer ranks.CloseDescriptors(all...)
	for rank, fds := range all {
		if len(fds) != rank {
			t.Errorf("%d descriptors from rank %d", len(fds), rank)
		}
		for i, fd := range fds {
			text := make([]byte, 3)
			_, _ = unix.Pread(fd, text, 0)
			if flags, _ := unix.FcntlInt(uintptr(fd), unix.F_GETFD, 0); string(text) != fmt.Sprint(rank, i) || flags != unix.FD_CLOEXEC {
				t.Errorf("descriptor %d of rank %d holds %q, with flags %d", i, rank, text, flags)
			}
		}
	}
	return err
}

func TestDescriptorsBetweenProcesses(t *testing.T) {
	testranks.Run(t, testranks.Config{Size: 4, Processes: true}, func(t *testing.T, r *testranks.Rank) {
		for range 50 {
			if err := gatherFiles(t, r); err != nil {
				t.Fatal(err)
			}
		}
	})
}

func TestNoFaultLeaksADescriptor(t *testing.T) {
	testkit.Descriptors(t) // The poller opens its own.
	before := testkit.Descriptors(t)
	for _, kill := range []bool{false, true} {
		testranks.Sweep(t, testranks.Config{Size: 3, Fault: testranks.Fault{Kill: kill}}, func(t *testing.T, r *testranks.Rank) {
			if err := gatherFiles(t, r); (err == nil) != (r.Fault.Step > 2) {
				t.Errorf("got %v", err)
			}
		})
	}
	if after := testkit.Descriptors(t); after > before {
		t.Errorf("%d files are open, from %d", after, before)
	}
}

func TestDescriptorsThatCannotPass(t *testing.T) {
	t.Run("nodes", func(t *testing.T) {
		testranks.Run(t, testranks.Config{Size: 3, Nodes: 2}, func(t *testing.T, r *testranks.Rank) {
			if err := gatherFiles(t, r); !errors.Is(err, errors.ErrUnsupported) || r.LocalRank() != r.Rank()/2 {
				t.Errorf("local rank %d got %v", r.LocalRank(), err)
			}
		})
	})
	t.Run("no room", func(t *testing.T) {
		testranks.Run(t, testranks.Config{Size: 3, Processes: true}, func(t *testing.T, r *testranks.Rank) {
			var limit unix.Rlimit
			if _ = unix.Getrlimit(unix.RLIMIT_NOFILE, &limit); r.Rank() == 0 {
				_ = unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: 3, Max: limit.Max})
			}
			err := gatherFiles(t, r)
			_ = unix.Setrlimit(unix.RLIMIT_NOFILE, &limit)
			if err == nil || !strings.Contains(err.Error(), "rank 0: it has too many open files") {
				t.Errorf("got %v", err)
			}
			if err := gatherFiles(t, r); err != nil {
				t.Error(err)
			}
		})
	})
}

func TestADeathRunsCallbacksInOrder(t *testing.T) {
	cfg := testranks.Config{Size: 3, Processes: true, Fault: testranks.Fault{Rank: 1, Step: 2, Kill: true}}
	testranks.Run(t, cfg, func(t *testing.T, r *testranks.Rank) {
		g, calls := (*ranks.Group)(r.Group), make(chan int, 4)
		for i := range 4 {
			forget, _ := g.OnFailure(func(error) { calls <- i })
			if i == 1 {
				forget()
			}
		}
		_ = r.Barrier(r.Ctx)
		_ = r.Step()
		if got := []int{<-calls, <-calls, <-calls}; !slices.Equal(got, []int{0, 2, 3}) {
			t.Errorf("got %v", got)
		}
		if _, err := g.OnFailure(nil); err == nil || !strings.Contains(err.Error(), "rank 1: its process ended") {
			t.Errorf("got %v", err)
		}
	})
}

func TestClosingTooSoonFailsTheJob(t *testing.T) {
	testranks.Run(t, testranks.Config{Size: 2}, func(t *testing.T, r *testranks.Rank) {
		if r.Rank() == 0 {
			_, _ = (*ranks.Group)(r.Group).OnFailure(func(error) {})
			r.Close()
		}
		if <-r.Done(); !strings.Contains(r.Err().Error(), "rank 0: it closed the group before") {
			t.Error(r.Err())
		}
	})
}
