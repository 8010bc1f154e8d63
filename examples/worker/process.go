package main

import (
	"context"
	_ "embed"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/share"
)

//go:embed worker.py
var script string

// worker is one life of the Python process.
type worker struct {
	process *exec.Cmd
	exit    chan error
	channel *share.Channel
	stream  *gpumem.Stream // fails for good when the process dies, so each life has its own
}

func startWorker(ctx context.Context, s *service) (*worker, error) {
	w := &worker{process: exec.CommandContext(ctx, "python3", "-c", script, s.socket), exit: make(chan error, 1)}
	w.process.Stderr = os.Stderr
	if err := w.process.Start(); err != nil {
		return nil, err
	}
	alive, died := context.WithCancel(ctx)
	go func() {
		w.exit <- w.process.Wait()
		died()
	}()

	var err error
	if w.channel, err = s.server.Accept(alive); err == nil {
		w.stream, err = s.stream.Device().NewStream()
	}
	if err != nil {
		w.kill()
		return nil, fmt.Errorf("the worker did not start; python3 needs torch and gpumem: %w", errors.Join(<-w.exit, err))
	}
	return w, nil
}

func (w *worker) kill() { _ = w.process.Process.Kill() } // It fails only if the process has ended.

// stop returns once the process has ended, and with it any work that could write to the shared tensors.
func (w *worker) stop() error {
	defer time.AfterFunc(10*time.Second, w.kill).Stop()
	return errors.Join(w.channel.Close(), w.stream.Close(), <-w.exit)
}
