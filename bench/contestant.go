package main

import (
	"bytes"
	"context"
	"embed"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"os/exec"
	"slices"
	"strings"
	"time"
)

//go:embed pytorch/*.py
var contestantSources embed.FS

// startTimeout allows for the adapter that the first gpumem.torch.install compiles.
const startTimeout = 4 * time.Minute

const whatOursNeeds = "It needs python/src on $PYTHONPATH, a C++ compiler, and in $GPUMEM_LIBRARY the result of\n" +
	"go build -buildmode=c-shared -o libgpumem.so ./cmd/libgpumem"

// contestant is PyTorch with one allocator, in a process that stays up between sections because starting is slow.
// pytorch/contestant.py is the other end.
type contestant struct {
	name    string
	command func() *exec.Cmd
	limit   int // for gpumem, which takes it as it starts

	unusable error     // why it could not start, which is not tried twice
	process  *exec.Cmd // nil until the first request, and after a failed one
	opened   bool
	in       io.Writer
	out      *json.Decoder
	stderr   bytes.Buffer
}

type fields map[string]any

// reply has whichever fields its request gives.
type reply struct {
	Nanoseconds  float64 `json:"nanoseconds"`
	Waited       float64 `json:"waited"`  // of those, for a turn
	Results      string  `json:"results"` // a hash
	PeakLive     int     `json:"peak_live"`
	PeakReserved int     `json:"peak_reserved"`
	Held         int     `json:"held"` // by the driver's count
	OutOfMemory  string  `json:"out_of_memory"`
}

// unpackContestant writes the Python sources to a new folder.
func unpackContestant() (folder string, err error) {
	if folder, err = os.MkdirTemp("", "gpumem-bench-"); err != nil {
		return "", err
	}
	sources, _ := fs.Sub(contestantSources, "pytorch") // the name is valid
	return folder, os.CopyFS(folder, sources)
}

func (b *bench) newContestant(name, allocator, env, folder string) *contestant {
	const script = "sys.path.insert(0, sys.argv[1]); import contestant; contestant.main(*sys.argv[2:])"
	return &contestant{name: name, command: func() *exec.Cmd {
		cmd := b.python(context.Background(), script, folder, allocator, b.torchDevice, fmt.Sprint(b.Scale))
		cmd.Env = slices.DeleteFunc(cmd.Environ(), func(v string) bool { return strings.HasPrefix(v, "PYTORCH_") })
		// With one hash seed, the processes' dictionaries are equally fast.
		cmd.Env = append(cmd.Env, "PYTHONHASHSEED=0", "HF_HUB_OFFLINE=1", "TRANSFORMERS_VERBOSITY=error")
		if env != "" {
			cmd.Env = append(cmd.Env, env)
		}
		cmd.WaitDelay = time.Second // a compiler that it started may hold its stderr
		return cmd
	}}
}

// preload starts the process early, for a slow import. It does not touch the GPU. A failure shows again when it matters.
func (c *contestant) preload(module string) {
	if c.start() == nil {
		_, _ = c.exchange(startTimeout, "preload", fields{"module": module})
	}
}

func (c *contestant) start() error {
	cmd := c.command()
	c.stderr.Reset()
	cmd.Stderr = &c.stderr
	in, inErr := cmd.StdinPipe()
	out, outErr := cmd.StdoutPipe()
	if err := errors.Join(inErr, outErr); err != nil {
		return err
	}
	if err := cmd.Start(); err != nil {
		return err
	}
	c.process, c.in, c.out = cmd, in, json.NewDecoder(out)
	return nil
}

// open gets it ready for requests, in a new process if the last one failed.
func (c *contestant) open() error {
	if c.process == nil && c.unusable == nil {
		c.unusable = c.start()
	}
	if c.opened || c.unusable != nil {
		return c.unusable
	}
	_, c.unusable = c.exchange(startTimeout, "open", fields{"limit": c.limit})
	if c.opened = c.unusable == nil; !c.opened && c.name == us {
		c.unusable = fmt.Errorf("%w\n%s", c.unusable, whatOursNeeds)
	}
	return c.unusable
}

func (c *contestant) ask(request string, arguments fields) (reply, error) {
	if err := c.open(); err != nil {
		return reply{}, err
	}
	return c.exchange(peerTimeout, request, arguments)
}

func (c *contestant) exchange(timeout time.Duration, request string, arguments fields) (r reply, err error) {
	message := fields{"request": request, "seconds": timeout.Seconds()}
	maps.Copy(message, arguments)
	process := c.process.Process
	watchdog := time.AfterFunc(timeout, func() { _ = process.Kill() })
	if err = json.NewEncoder(c.in).Encode(message); err == nil {
		if err = c.out.Decode(&r); errors.Is(err, io.EOF) {
			_, _ = process.Wait() // lets it finish its last words
			err = errors.New("the process ended")
		}
	}
	if !watchdog.Stop() {
		err = fmt.Errorf("no answer within %v", timeout)
	}
	switch {
	case err != nil:
		c.stop()
		return reply{}, fmt.Errorf("%s: %w\n%s", request, err, bothEnds(c.stderr.String()))
	case r.OutOfMemory == "":
		return r, nil
	case c.name == us:
		return reply{}, errors.New(r.OutOfMemory)
	default:
		return reply{}, errPeerOutOfMemory
	}
}

// bothEnds shortens a log. Go gives the cause of a crash first, and Python last.
func bothEnds(log string) string {
	const kept = 1000
	if log = strings.TrimSpace(log); len(log) <= 2*kept {
		return log
	}
	return log[:kept] + "\n...\n" + log[len(log)-kept:]
}

func (c *contestant) stop() {
	if c.process != nil {
		_ = c.process.Process.Kill()
		_ = c.process.Wait()
		c.process, c.opened = nil, false
	}
}
