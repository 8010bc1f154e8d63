package main

import (
	_ "embed"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
)

//go:embed replays.ptx
var replaysPTX []byte

// The words of a checker's state. Its two kernels hand the replay's number to each other, so neither reads what it writes.
const (
	checkedWord = iota
	writtenWord
	lastWrongWord
	wrongWord
	stateWords
)

// replayKernels are nil on the host device.
type replayKernels struct{ write, check *gpumem.Kernel }

// replayChecker gives each replay new inputs, and checks every element of its result on the device.
//
// Inputs are whole numbers below 16, so sums are exact. A norm's residual brings each total to 128 or -128, so its result
// is 1 or -1, and a total that is off by one gives another.
type replayChecker struct {
	*member
	replayKernels
	state gpumem.Buffer
}

func loadReplayKernels(dev *gpumem.Device) (k replayKernels, err error) {
	if errors.Is(dev.Require(gpumem.FeatureKernels), errors.ErrUnsupported) {
		return k, nil
	}
	module, err := dev.LoadModule(replaysPTX) // It closes with the device.
	if err != nil {
		return k, err
	}
	write, writeErr := module.Kernel("write_inputs")
	check, checkErr := module.Kernel("check_result")
	return replayKernels{write, check}, errors.Join(writeErr, checkErr)
}

// capture puts the kernels in the collective's graph. Go functions stand in for them on the host device, and since those
// cannot be captured, launch queues them around it.
func (c replayChecker) capture(one replayCase, collective func() error) (graph *gpumem.Graph, launch func() error, err error) {
	if c.write == nil {
		graph, err = c.s.Capture(collective)
		return graph, func() error {
			return errors.Join(c.asFunction(one, c.writeInputs), graph.Launch(c.s), c.asFunction(one, c.checkResult))
		}, err
	}
	graph, err = c.s.Capture(func() error { return errors.Join(c.asKernel(one, c.write), collective(), c.asKernel(one, c.check)) })
	return graph, func() error { return graph.Launch(c.s) }, err
}

func (c replayChecker) asKernel(one replayCase, k *gpumem.Kernel) error {
	const threads, mostBlocks = 256, 64
	cfg := gpumem.LaunchConfig{Grid: gpumem.Dim3{X: min(one.x.Len()/threads, mostBlocks)}, Block: gpumem.Dim3{X: threads}}
	var norm uint32
	if one.norm {
		norm = 1
	}
	return c.s.Launch(k, cfg, c.state, one.x, one.out, one.residual, uint32(one.x.Len()), uint32(c.g.Rank()), uint32(c.g.Size()), norm)
}

// countWrong adds up the ranks' counts. It fails if a replay went unchecked.
func (c replayChecker) countWrong(replays int) (wrong int, err error) {
	state := make([]uint32, stateWords)
	words, err := gpumem.AsTensor(c.state, dtype.Uint32, stateWords)
	if err == nil {
		err = gpumem.Download(c.ctx, c.s, state, words)
	}
	if err != nil {
		return 0, err
	}
	if int(state[checkedWord]) != replays {
		return 0, fmt.Errorf("the device checked %d of %d replays", state[checkedWord], replays)
	}
	all, err := gatherFrom(c.member, int(state[wrongWord]))
	for _, count := range all {
		wrong += count
	}
	return wrong, err
}

// hostCase is a case as a Go function sees it.
type hostCase struct {
	norm                    bool
	state, x, out, residual []byte
}

func (h hostCase) word(index int) uint32 { return binary.LittleEndian.Uint32(h.state[4*index:]) }

func (h hostCase) setWord(index int, value uint32) {
	binary.LittleEndian.PutUint32(h.state[4*index:], value)
}

func (c replayChecker) asFunction(one replayCase, twin func(hostCase)) error {
	return c.s.Run(func(data [][]byte) error {
		if rand.IntN(4) == 0 {
			time.Sleep(rand.N(200 * time.Microsecond))
		}
		twin(hostCase{one.norm, data[0], data[1], data[2], data[3]})
		return nil
	}, c.state, one.x.Buffer(), one.out.Buffer(), one.residual.Buffer())
}

// element is this rank's input, the sum of all ranks', and the norm's result. Each input is four bits of one hash.
func (c replayChecker) element(replay uint32, i int) (own, sum, sign int) {
	bits := mix(mix(replay) + uint32(i))
	for rank := range c.g.Size() {
		sum += int(bits >> (4 * rank) & 15)
	}
	return int(bits >> (4 * c.g.Rank()) & 15), sum, 1 - 2*int(mix(bits)>>31)
}

func wholeBF16(n int) uint16 { return uint16(dtype.ToBF16(float32(n))) }

func (c replayChecker) writeInputs(h hostCase) {
	replay := h.word(checkedWord) + 1
	h.setWord(writtenWord, replay)
	for i := range len(h.x) / 2 {
		own, sum, sign := c.element(replay, i)
		binary.LittleEndian.PutUint16(h.x[2*i:], wholeBF16(own))
		if h.norm {
			binary.LittleEndian.PutUint16(h.residual[2*i:], wholeBF16(128*sign-sum))
			binary.LittleEndian.PutUint16(h.out[2*i:], 0)
		}
	}
}

func (c replayChecker) checkResult(h hostCase) {
	replay := h.word(writtenWord)
	h.setWord(checkedWord, replay)
	for i := range len(h.x) / 2 {
		_, want, sign := c.element(replay, i)
		result := h.x
		if h.norm {
			result, want = h.out, sign
		}
		if binary.LittleEndian.Uint16(result[2*i:]) != wholeBF16(want) {
			h.setWord(wrongWord, h.word(wrongWord)+1)
			return
		}
	}
}
