package launch

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os/exec"
	"sync"
	"syscall"
	"time"
)

// The statuses that shells give.
const (
	statusCannotRun = 126
	statusNotFound  = 127
	statusSignal    = 128
)

type supervisor struct {
	Job
	outputMu sync.Mutex
	running  sync.WaitGroup
	exits    chan error
	firstErr error

	stopping, killing context.Context
	stop, kill        context.CancelFunc
}

func newSupervisor(j Job) *supervisor {
	s := &supervisor{Job: j, exits: make(chan error, j.Size)}
	s.stopping, s.stop = context.WithCancel(context.Background())
	s.killing, s.kill = context.WithCancel(context.Background())
	return s
}

func (s *supervisor) fail(err error) {
	if s.firstErr == nil && err != nil {
		s.firstErr = err
		s.stop()
	}
}

func (s *supervisor) start(rank int, env []string) {
	cmd := exec.CommandContext(context.Background(), s.Command[0], s.Command[1:]...)
	cmd.Env = env
	setProcessGroup(cmd)
	label := fmt.Sprintf("[%*d] ", len(fmt.Sprint(s.Size-1)), rank)
	out, err := s.capture(cmd, label)
	if err == nil {
		err = cmd.Start()
		out.started()
	}
	if err != nil {
		status := statusCannotRun
		if errors.Is(err, exec.ErrNotFound) || errors.Is(err, fs.ErrNotExist) {
			status = statusNotFound
		}
		s.fail(&ExitError{status, fmt.Sprintf("start rank %d: %v", rank, err)})
		return
	}
	s.running.Go(func() { s.supervise(rank, cmd, out) })
}

// supervise waits until a rank exits or the job stops, and then ends its process group: with SIGTERM, and after the
// grace period with SIGKILL.
func (s *supervisor) supervise(rank int, cmd *exec.Cmd, out *output) {
	exited, drained := make(chan struct{}), make(chan struct{})
	go func() {
		_ = cmd.Wait() // exitError reads the result from cmd.ProcessState.
		s.exits <- exitError(rank, cmd)
		close(exited)
		<-out.drained
		close(drained)
	}()
	select {
	case <-exited:
	case <-s.stopping.Done():
	}
	signalGroup(cmd.Process, syscall.SIGTERM)
	select {
	case <-drained:
	case <-time.After(s.Grace):
	case <-s.killing.Done():
	}
	signalGroup(cmd.Process, syscall.SIGKILL)
	<-exited
	out.finish()
}

func exitError(rank int, cmd *exec.Cmd) error {
	state := cmd.ProcessState
	if state != nil {
		if status, ok := state.Sys().(syscall.WaitStatus); ok && status.Signaled() {
			return &ExitError{statusSignal + int(status.Signal()), fmt.Sprintf("rank %d was ended by signal %d (%v)", rank, status.Signal(), status.Signal())}
		}
	}
	if status := state.ExitCode(); status != 0 {
		return &ExitError{status, fmt.Sprintf("rank %d exited with status %d", rank, status)}
	}
	return nil
}

func (s *supervisor) wait(ctx context.Context) error {
	defer s.stop()
	defer s.kill()
	go func() {
		s.running.Wait()
		close(s.exits)
	}()
	for ended := ctx.Done(); ; {
		select {
		case err, more := <-s.exits:
			if s.fail(err); !more {
				return s.firstErr
			}
		case <-ended:
			s.fail(context.Cause(ctx))
			ended = nil
		case signal := <-s.Signals:
			// A second signal kills the job, but not SIGPIPE, which a closed pipe raises at every write.
			if s.firstErr != nil && signal != syscall.SIGPIPE {
				s.kill()
			}
			number, _ := signal.(syscall.Signal)
			s.fail(&ExitError{statusSignal + int(number), fmt.Sprintf("stopped by signal %d (%v)", number, signal)})
		}
	}
}
