package launch

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"sync"
	"sync/atomic"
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
	janitor   *janitor
	outputMu  sync.Mutex
	outputErr error         // the first; under outputMu
	unread    chan struct{} // gets a value when the reader of the output has gone
	running   sync.WaitGroup
	exits     chan error
	firstErr  error

	stopping, killing context.Context
	stop, kill        context.CancelFunc
	// hurrying ends a while after the job was told to stop. Output that is still blocked is then given up.
	hurrying context.Context
	hurry    context.CancelFunc
	stuck    atomic.Bool
}

func newSupervisor(j Job, cleaner *janitor) *supervisor {
	s := &supervisor{Job: j, janitor: cleaner, unread: make(chan struct{}, 1), exits: make(chan error, j.Size)}
	s.stopping, s.stop = context.WithCancel(context.Background())
	s.killing, s.kill = context.WithCancel(context.Background())
	s.hurrying, s.hurry = context.WithCancel(context.Background())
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
	s.janitor.watch(cmd.Process)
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
	s.janitor.forget(cmd.Process)
	<-exited
	if !out.finish(s.hurrying) {
		s.stuck.Store(true)
	}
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
	defer s.hurry()
	go func() {
		s.running.Wait()
		close(s.exits)
	}()
	for ended, unread := ctx.Done(), s.unread; ; {
		select {
		case err, more := <-s.exits:
			if s.fail(err); !more {
				return s.result()
			}
		case <-ended:
			s.interrupt(context.Cause(ctx))
			ended = nil
		case <-unread:
			s.interrupt(stoppedBy(syscall.SIGPIPE))
			unread = nil
		case signal := <-s.Signals:
			// A second signal kills the job, but not SIGPIPE, which a closed pipe raises at every write.
			if s.firstErr != nil && signal != syscall.SIGPIPE {
				s.kill()
			}
			s.interrupt(stoppedBy(signal))
		}
	}
}

func stoppedBy(signal os.Signal) error {
	number, _ := signal.(syscall.Signal)
	return &ExitError{statusSignal + int(number), fmt.Sprintf("stopped by signal %d (%v)", number, signal)}
}

// interrupt stops the job from outside, which must end it even if nobody reads its output.
func (s *supervisor) interrupt(cause error) {
	s.fail(cause)
	time.AfterFunc(s.Grace+2*drainTimeout, s.hurry)
}

func (s *supervisor) result() error {
	if s.stuck.Load() { // The blocked writer holds outputMu.
		return errors.Join(s.firstErr, ErrOutputBlocked)
	}
	s.outputMu.Lock()
	defer s.outputMu.Unlock()
	if s.outputErr == nil || s.firstErr != nil && errors.Is(s.outputErr, syscall.EPIPE) {
		return s.firstErr
	}
	return errors.Join(s.firstErr, fmt.Errorf("some of the ranks' output is lost: %w", s.outputErr))
}
