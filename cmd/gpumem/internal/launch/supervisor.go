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
	printing sync.Mutex
	running  sync.WaitGroup
	exits    chan error
	first    error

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
	if s.first == nil && err != nil {
		s.first = err
		s.stop()
	}
}

func (s *supervisor) start(rank int, env []string) {
	cmd := exec.CommandContext(context.Background(), s.Command[0], s.Command[1:]...)
	cmd.Env = env
	isolate(cmd)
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
	s.running.Go(func() { s.tend(rank, cmd, out) })
}

// tend sees a rank to its end, and then whatever it has started.
func (s *supervisor) tend(rank int, cmd *exec.Cmd, out *output) {
	exited, gone := make(chan struct{}), make(chan struct{})
	go func() {
		_ = cmd.Wait() // The state says more.
		s.exits <- outcome(rank, cmd)
		close(exited)
		<-out.drained
		close(gone)
	}()
	select {
	case <-exited:
	case <-s.stopping.Done():
	}
	signalAll(cmd.Process, syscall.SIGTERM)
	select {
	case <-gone:
	case <-time.After(s.Grace):
	case <-s.killing.Done():
	}
	signalAll(cmd.Process, syscall.SIGKILL)
	<-exited
	out.finish()
}

func outcome(rank int, cmd *exec.Cmd) error {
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
				return s.first
			}
		case <-ended:
			s.fail(context.Cause(ctx))
			ended = nil
		case signal := <-s.Signals:
			// A closed pipe raises its signal at every write.
			if s.first != nil && signal != syscall.SIGPIPE {
				s.kill()
			}
			number, _ := signal.(syscall.Signal)
			s.fail(&ExitError{statusSignal + int(number), fmt.Sprintf("stopped by signal %d (%v)", number, signal)})
		}
	}
}
