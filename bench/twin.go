package main

import (
	"bufio"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"runtime"

	"github.com/gpumem/gpumem"
)

// twinVariable makes this program a peer. Every release takes the value "true".
const twinVariable = "GPUMEM_BENCH_TWIN"

// twin is a build of this program as a peer. It is sent one workload, and then answers each request with two passes,
// of which the first refills the caches.
func (b *bench) twin(name, path string) *peer {
	spec := peerSpec{name: name, env: twinVariable + "=true"}
	return &peer{peerSpec: spec, ordinal: b.dev.Info().Name, path: path}
}

func (p *peer) load(w *workload) error {
	_, err := p.ask("load", w.slots, w.streams, w.setup, w.timed, w.teardown)
	return err
}

// beTwin ends the process if it was started as one.
func beTwin() {
	if os.Getenv(twinVariable) != "" {
		fmt.Fprintln(os.Stderr, serveTwin(os.Args[1], bufio.NewReader(os.Stdin), json.NewEncoder(os.Stdout)))
		os.Exit(1)
	}
}

// serveTwin returns only with an error.
func serveTwin(device string, in *bufio.Reader, out *json.Encoder) error {
	w, err := readWorkload(in)
	if err != nil {
		return err
	}
	dev, err := gpumem.Open(device)
	if err != nil {
		return err
	}
	runtime.LockOSThread()
	return withPlayers(dev, []*workload{w}, func(players []*player) error {
		for first := true; ; first = false {
			times, err := repeat(2, func() (float64, error) { return players[0].pass(clock) })
			if err == nil && first {
				runtime.GC()
				err = moveToLastCPU()
			}
			if err == nil {
				err = out.Encode(answer{Nanoseconds: times})
			}
			if err == nil {
				_, err = in.ReadString('\n')
			}
			if err != nil {
				return err
			}
		}
	})
}

func readWorkload(in *bufio.Reader) (*workload, error) {
	var counts struct{ Slots, Streams int64 }
	_, err := in.ReadString('\n')
	err = errors.Join(err, binary.Read(in, binary.NativeEndian, &counts))
	w := &workload{slots: int(counts.Slots), streams: int(counts.Streams)}
	for _, list := range []*[]op{&w.setup, &w.timed, &w.teardown} {
		if err == nil {
			*list, err = readOps(in)
		}
	}
	return w, err
}

func readOps(in io.Reader) ([]op, error) {
	var count int64
	if err := binary.Read(in, binary.NativeEndian, &count); err != nil {
		return nil, err
	}
	ops := make([]op, count)
	return ops, binary.Read(in, binary.NativeEndian, ops)
}
