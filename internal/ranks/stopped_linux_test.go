package ranks

import (
	"context"
	"errors"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/gpumem/gpumem/internal/ranks/rankstore"
)

const folderOfStoppedRank = "GPUMEM_TEST_STOPPED_RANK"

func TestAStoppedRankFailsTheJob(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	cfg := Config{Size: 2, Store: rankstore.Folder(os.Getenv(folderOfStoppedRank)), HeartbeatTimeout: time.Minute}
	if cfg.Store != rankstore.Folder("") {
		g, err := Join(ctx, cfg)
		if err == nil {
			err = syscall.Kill(os.Getpid(), syscall.SIGSTOP)
			<-g.Done()
		}
		t.Fatal(err) // The parent kills it before this.
	}
	folder := t.TempDir()
	peer := exec.CommandContext(ctx, "/proc/self/exe", "-test.run=^"+t.Name()+"$")
	peer.Env = append(os.Environ(), folderOfStoppedRank+"="+folder)
	if err := peer.Start(); err != nil {
		t.Fatal(err)
	}
	defer func() {
		cancel()
		_ = peer.Wait() // It was killed.
	}()
	cfg.Rank, cfg.Store, cfg.HeartbeatTimeout = 1, rankstore.Folder(folder), 500*time.Millisecond
	g, err := Join(ctx, cfg)
	if err == nil {
		defer g.Close()
		// More than a socket holds, so that even the sending is stuck.
		_, err = g.Exchange(ctx, "large", make([]byte, MaxValue), nil)
	}
	if !errors.Is(err, ErrFailed) || !strings.Contains(err.Error(), "rank 0: it has given no sign of life") || ctx.Err() != nil {
		t.Errorf("got %v, and the context has %v", err, ctx.Err())
	}
}

func TestARanksOwnPauseIsNotItsPeersSilence(t *testing.T) {
	j := &job{Config: Config{HeartbeatTimeout: time.Minute}}
	s := silence{checked: time.Now().Add(-time.Hour)}
	if j.extendSilence(1, &s); s.length != 2*j.heartbeatInterval() {
		t.Errorf("an hour's suspension counts as %v", s.length)
	}
}
