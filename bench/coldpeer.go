package main

import (
	"bufio"
	"context"
	_ "embed"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"strings"
	"time"
)

//go:embed peer/load_on_request.py
var loadOnRequestScript string

// coldPeer is a Python process that runs load_file on each path that it is sent, so that its runs can alternate with ours.
type coldPeer struct {
	unavailable error
	cmd         *exec.Cmd
	cancel      context.CancelFunc
	requests    io.Writer
	answers     *bufio.Reader
	stderr      strings.Builder
}

func (b *bench) startColdPeer() *coldPeer {
	if !b.Peers || !b.onGPU() {
		return &coldPeer{unavailable: errNoPeers}
	}
	ctx, cancel := context.WithCancel(context.Background())
	// With -c, Python would import from the current folder, where "safetensors" may be our Go package.
	p := &coldPeer{cancel: cancel, cmd: exec.CommandContext(ctx, b.Python, "-c", "import sys; sys.path = [p for p in sys.path if p]\n"+loadOnRequestScript, b.dev.Info().Name)}
	p.cmd.Env = slices.DeleteFunc(os.Environ(), func(v string) bool { return strings.HasPrefix(v, "PYTORCH_") })
	p.cmd.Stderr = &p.stderr
	stdin, inErr := p.cmd.StdinPipe()
	stdout, outErr := p.cmd.StdoutPipe()
	p.requests, p.answers = stdin, bufio.NewReader(stdout)
	p.unavailable = errors.Join(inErr, outErr, p.cmd.Start())
	return p
}

func (p *coldPeer) contestant(path string) *coldContestant {
	return &coldContestant{name: loadFileName, err: p.unavailable, once: func() (nanoseconds float64, err error) {
		defer time.AfterFunc(peerTimeout, p.cancel).Stop()
		fmt.Fprintln(p.requests, path) // If Python has ended, there is no answer either.
		if _, err = fmt.Fscanln(p.answers, &nanoseconds); err != nil {
			p.stop()
			return 0, fmt.Errorf("it gave no time: %w\n%.1000s", err, p.stderr.String())
		}
		return nanoseconds, nil
	}}
}

func (p *coldPeer) stop() {
	if p.cmd != nil {
		p.cancel()
		_ = p.cmd.Wait() // It fails for being killed.
	}
}
