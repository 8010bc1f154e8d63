package main

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"strings"
	"time"
)

// peerTimeout bounds one request, so that a stuck peer costs only its own rows.
const peerTimeout = time.Minute

// errNoPeers marks rows whose peer was left out on purpose.
var errNoPeers = errors.New("peers are off")

// errPeerOutOfMemory is a finding about the peer, and no failure of the run.
var errPeerOutOfMemory = errors.New("ran out of memory")

// peerSpec says how to run a program of the peer folder.
type peerSpec struct {
	name    string
	program string
	env     string
}

var (
	torchDefault    = peerSpec{name: "PyTorch", program: "torch"}
	torchExpandable = peerSpec{"PyTorch expandable", "torch", "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"}
	driverAsync     = peerSpec{name: "cuMemAllocAsync", program: "driver"}
	driverHostAlloc = peerSpec{name: "cuMemHostAlloc", program: "driver"}
)

// peer is another allocator in a process of its own, which stays up between requests because starting CUDA is slow.
// peer/serve.h is the other end.
type peer struct {
	peerSpec
	ordinal     string
	path        string
	unavailable error

	process *exec.Cmd // nil until the first request, and after a failed one
	in      io.Writer
	out     *json.Decoder
	stderr  bytes.Buffer
}

// answer is what a peer, or our own side, measured.
type answer struct {
	Nanoseconds  []float64 `json:"nanoseconds"`
	PeakReserved int       `json:"peak_reserved"`
	PeakLive     int       `json:"peak_live"`
	Elapsed      float64   `json:"elapsed"` // nanoseconds for all the timed requests
	OutOfMemory  bool      `json:"out_of_memory"`
}

// ask sends a request, whose arguments are ints, bytes and lists of operations.
func (p *peer) ask(request string, args ...any) (answer, error) {
	if p.unavailable != nil {
		return answer{}, p.unavailable
	}
	message, err := encodeRequest(request, args)
	if err != nil {
		return answer{}, err
	}
	if p.process == nil {
		if err := p.start(); err != nil {
			return answer{}, err
		}
	}
	process := p.process.Process
	watchdog := time.AfterFunc(peerTimeout, func() { _ = process.Kill() })
	var a answer
	if _, err = p.in.Write(message); err == nil {
		err = p.out.Decode(&a)
	}
	if !watchdog.Stop() {
		err = fmt.Errorf("no answer within %v", peerTimeout)
	}
	if err != nil {
		p.stop()
		reason, _, _ := strings.Cut(p.stderr.String(), "\nframe #0") // PyTorch appends its stack
		return answer{}, fmt.Errorf("%w\n%.1000s", err, reason)
	}
	if a.OutOfMemory {
		return answer{}, errPeerOutOfMemory
	}
	return a, nil
}

func encodeRequest(request string, args []any) (message []byte, err error) {
	message = []byte(request + "\n")
	for _, arg := range args {
		switch arg := arg.(type) {
		case int:
			message = binary.NativeEndian.AppendUint64(message, uint64(arg))
		case []byte:
			message = append(binary.NativeEndian.AppendUint64(message, uint64(len(arg))), arg...)
		case []op:
			message = binary.NativeEndian.AppendUint64(message, uint64(len(arg)))
			if message, err = binary.Append(message, binary.NativeEndian, arg); err != nil {
				return nil, err
			}
		default:
			return nil, fmt.Errorf("a %T cannot be sent to a peer", arg)
		}
	}
	return message, nil
}

func (p *peer) start() error {
	cmd := exec.Command(p.path, p.ordinal)
	// The user's own settings would change what "default" means.
	cmd.Env = slices.DeleteFunc(os.Environ(), func(v string) bool { return strings.HasPrefix(v, "PYTORCH_") })
	if p.env != "" {
		cmd.Env = append(cmd.Env, p.env)
	}
	p.stderr.Reset()
	cmd.Stderr = &p.stderr
	in, err := cmd.StdinPipe()
	if err != nil {
		return err
	}
	out, err := cmd.StdoutPipe()
	if err != nil {
		return err
	}
	if err := cmd.Start(); err != nil {
		return err
	}
	p.process, p.in, p.out = cmd, in, json.NewDecoder(out)
	return nil
}

func (p *peer) stop() {
	if p.process != nil {
		_ = p.process.Process.Kill()
		_ = p.process.Wait()
		p.process = nil
	}
}

// replay is the peer's side of bench.replay.
func (p *peer) replay(w *workload, runs int) result {
	a, err := p.ask("replay", 1+runs, w.slots, w.streams, w.limit, int(w.budget), w.setup, w.timed, w.teardown)
	return w.result(p.name, a, err)
}
