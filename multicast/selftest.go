package multicast

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math"

	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/kernels"
	"github.com/gpumem/gpumem/internal/ops"
)

// The self-tests are ordered by Group.Agree and queue no wait on a stream, so broken hardware cannot make them hang.

// patternSize is the fewest bytes that a kernel moves as a vector.
const patternSize = 16

// selfTestPattern is patternSize bytes of float32 values, all n.
func selfTestPattern(n int) []byte {
	return bytes.Repeat(binary.LittleEndian.AppendUint32(nil, math.Float32bits(float32(n))), patternSize/4)
}

// verifyPeers has each rank write its pattern to every block and read back the others'. Across nodes, where signals go
// through the blocks, it tests a stream memory operation too.
func (b *builder) verifyPeers() error {
	want := b.expectedPatterns(1)
	var stores []driver.WordOp
	if b.shared == nil {
		for rank := range b.ranks {
			offset := rank*b.stride + b.selfTest + b.ranks*patternSize + b.rank*wordSize
			stores = append(stores, driver.WordOp{Offset: offset, Value: uint32(b.rank + 1)})
			want = binary.LittleEndian.AppendUint32(want, uint32(rank+1))
		}
	}
	err := b.queueByAddress(func() error {
		own := b.ownPattern()
		own.Switch = false // It is not bound yet.
		if err := launch(b.stream, b.kernels.Spread(kernels.Grid(patternSize, 1), own, patternSize, b.rank, 1, kernels.Barrier{})); err != nil {
			return err
		}
		return b.queueWords(b.stream.Timeline(), stores)
	})
	return b.readBack("the peers' addresses", err, want)
}

// verifySwitch has each rank sum its pattern through the switch. verifyPeers has put the patterns in every block.
func (b *builder) verifySwitch() error {
	err := b.queueByAddress(func() error {
		return launch(b.stream, b.kernels.SumTwoShot(dtype.Float32, kernels.Grid(patternSize, 1), b.ownPattern(), patternSize, kernels.Barrier{}))
	})
	return b.readBack("the switch", err, b.expectedPatterns(b.ranks))
}

func (b *builder) ownPattern() kernels.Blocks { return b.blocksAt(b.selfTest + b.rank*patternSize) }

// queueByAddress keeps the region mapped until the work that queue adds has finished, even if the wait for it fails.
func (b *builder) queueByAddress(queue func() error) error {
	ref, err := b.owner.Acquire(b.stream, core.Write)
	if err != nil {
		return err
	}
	defer ref.Release()
	return queue()
}

func (b *builder) expectedPatterns(times int) (all []byte) {
	for rank := range b.ranks {
		all = append(all, selfTestPattern(times*(rank+1))...)
	}
	return all
}

func (b *builder) readBack(route string, queueErr error, want []byte) error {
	if err := b.agree("write through "+route, b.syncStream(queueErr)); err != nil {
		return err
	}
	got := make([]byte, len(want))
	written, err := b.partOf(b.rank, b.selfTest, len(want))
	if err == nil {
		err = ops.Download(b.ctx, written, b.stream, got)
	}
	if err == nil && !bytes.Equal(got, want) {
		err = fmt.Errorf("a test write through %s read back wrong; check the links between the GPUs", route)
	}
	return b.agree("read back", err)
}
