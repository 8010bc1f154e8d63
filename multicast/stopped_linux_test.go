package multicast

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/gpumem/gpumem/group"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testkit"
	"github.com/gpumem/gpumem/internal/testutil/testranks"
)

func TestSyncDoesNotWaitForAStoppedRank(t *testing.T) {
	if testing.Short() {
		t.Skip("it outlasts the heartbeat timeout twice")
	}
	t.Parallel()
	const timeout = 2 * time.Second
	play(t, testranks.Config{Size: 2, Processes: true, HeartbeatTimeout: timeout}, func(p *multicastRank) {
		m := p.alloc(64)
		time.Sleep(timeout * 5 / 4) // A rank that merely makes no call is alive.
		peer := string(must.Get(p.Broadcast(p.Ctx, 1, fmt.Append(nil, os.Getpid()))))
		pid := must.Get(strconv.Atoi(peer))
		if p.Me == 1 {
			shared := must.Get(m.region()).shared
			p.OK(syscall.Kill(pid, syscall.SIGSTOP))
			// Once continued, it must not take the signal of rank 0's released stream for a good one.
			for shared.failed().Load() == 0 && p.Ctx.Err() == nil {
				time.Sleep(time.Millisecond)
			}
			must.Fail(p.TB, m.Barrier(p.S), group.ErrFailed, "rank 1")
			return
		}
		defer func() { _ = syscall.Kill(pid, syscall.SIGCONT) }()
		testkit.Eventually(p.TB, "rank 1 has stopped", func() bool {
			return strings.Contains(string(must.Get(os.ReadFile("/proc/"+peer+"/stat"))), ") T ")
		})
		p.OK(m.Barrier(p.S))
		must.Fail(p.TB, p.S.Sync(p.Ctx), group.ErrFailed, "rank 1: it has given no sign of life")
	})
}

// A rank that is continued after a stop may reach Sync before it has read the notice. Here none is sent.
func TestSyncSeesAFailureThatIsOnlyPosted(t *testing.T) {
	if testing.Short() {
		t.Skip("it waits for the notice")
	}
	t.Parallel()
	var synced sync.WaitGroup
	synced.Add(2)
	play(t, testranks.Config{Size: 2}, func(p *multicastRank) {
		m := p.alloc(64)
		p.OK(m.Barrier(p.S), p.S.Sync(p.Ctx))
		synced.Done()
		if synced.Wait(); p.Me == 0 {
			<-p.Done()
			return
		}
		must.Get(m.region()).shared.failed().Store(1)
		must.Fail(p.TB, p.S.Sync(p.Ctx), group.ErrFailed, "given up")
	})
}
