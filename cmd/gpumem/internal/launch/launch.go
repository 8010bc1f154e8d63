// Package launch runs a program as the ranks of a job on this machine.
package launch

import (
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"time"

	"github.com/gpumem/gpumem/internal/ranks"
)

// Job is a program and how to run it.
type Job struct {
	Size int
	// Command is the program and its arguments.
	Command []string
	// Stdout and Stderr get the ranks' labelled lines, one in each Write. If Stderr is nil, Stdout gets both, in the order in which
	// each rank printed them.
	Stdout, Stderr io.Writer
	// Grace is how long a rank has between being asked to stop and being killed.
	Grace time.Duration
	// Signals stop the job. A second one kills it.
	Signals <-chan os.Signal
}

// ExitError is a job that ended badly, with the status that a shell would give.
type ExitError struct {
	Status int
	text   string
}

func (e *ExitError) Error() string { return e.text }

// Run waits until all ranks have ended. When one fails it stops the others, and returns that one's ExitError.
// Output that could not be written is an error too.
func (j Job) Run(ctx context.Context) error {
	if err := ranks.CheckSize(j.Size); err != nil {
		return err
	}
	folder, err := makeFolder()
	if err != nil {
		return fmt.Errorf("make the folder where ranks meet: %w", err)
	}
	cleaner := startJanitor(folder)
	defer cleaner.dismiss()
	defer os.RemoveAll(folder)
	// Linux kills the ranks when the thread that started them ends.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()

	s := newSupervisor(j, cleaner)
	shared := append(os.Environ(), j.variables(ctx, folder)...)
	for rank := 0; rank < j.Size && s.firstErr == nil; rank++ {
		s.start(rank, append(shared[:len(shared):len(shared)], rankVariables(rank)...))
	}
	return s.wait(ctx)
}

// makeFolder gives an absolute path, since ranks may change their working folder.
func makeFolder() (string, error) {
	parent, err := filepath.Abs(os.TempDir())
	if err != nil {
		return "", err
	}
	return os.MkdirTemp(parent, "gpumem-run-")
}

// variables are torchrun's, as it sets them when rank 0 is to host PyTorch's store.
func (j Job) variables(ctx context.Context, folder string) []string {
	size := strconv.Itoa(j.Size)
	return []string{
		"WORLD_SIZE=" + size, "LOCAL_WORLD_SIZE=" + size, "ROLE_WORLD_SIZE=" + size, "ROLE_NAME=default",
		"GROUP_RANK=0", "GROUP_WORLD_SIZE=1", "MASTER_ADDR=127.0.0.1", "MASTER_PORT=" + freePort(ctx),
		"TORCHELASTIC_RUN_ID=" + rand.Text(), "TORCHELASTIC_RESTART_COUNT=0", "TORCHELASTIC_MAX_RESTARTS=0",
		"TORCHELASTIC_USE_AGENT_STORE=False", ranks.FolderVariable + "=" + folder,
	}
}

func rankVariables(rank int) []string {
	number := strconv.Itoa(rank)
	return []string{"RANK=" + number, "LOCAL_RANK=" + number, "ROLE_RANK=" + number}
}

// freePort falls back on torchrun's default, since only PyTorch uses the port.
func freePort(ctx context.Context) string {
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", "127.0.0.1:0")
	if err != nil {
		return "29500"
	}
	defer listener.Close()
	return strconv.Itoa(listener.Addr().(*net.TCPAddr).Port)
}
