package multicast

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math"

	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/kernels"
	"github.com/gpumem/gpumem/internal/ops"
)

// The proofs are ordered by the group's agreements and queue no wait, so broken hardware cannot make them hang.

// proofSize is the least that a kernel moves as a vector.
const proofSize = 16

// token is n in every float32 of a proof.
func token(n int) []byte {
	return bytes.Repeat(binary.LittleEndian.AppendUint32(nil, math.Float32bits(float32(n))), proofSize/4)
}

// provePeers has each rank write its token to all the blocks and, where signals go there too, store a word.
func (b *builder) provePeers() error {
	err := b.spread(b.stream, b.proof+b.rank*proofSize, proofSize, b.rank, 1)
	want := b.tokens(1)
	if b.board == nil {
		var stores []driver.WordOp
		for rank := range b.ranks {
			offset := rank*b.stride + b.proof + b.ranks*proofSize + b.rank*wordSize
			stores = append(stores, driver.WordOp{Offset: offset, Value: uint32(b.rank + 1)})
			want = binary.LittleEndian.AppendUint32(want, uint32(rank+1))
		}
		if err == nil {
			err = b.queueWords(b.stream.Timeline(), stores)
		}
	}
	return b.readBack("the peers' addresses", err, want)
}

// proveSwitch has each rank sum its token, which all the blocks have by now.
func (b *builder) proveSwitch() error {
	err := b.launch(b.stream, kernels.Switch.Sum[dtype.Float32], b.proof+b.rank*proofSize, proofSize)
	return b.readBack("the switch", err, b.tokens(b.ranks))
}

func (b *builder) tokens(times int) (all []byte) {
	for rank := range b.ranks {
		all = append(all, token(times*(rank+1))...)
	}
	return all
}

func (b *builder) readBack(route string, queueing error, want []byte) error {
	if err := b.agree("write through "+route, b.settle(queueing)); err != nil {
		return err
	}
	got := make([]byte, len(want))
	proof, err := b.partOf(b.rank, b.proof, len(want))
	if err == nil {
		err = ops.Download(b.ctx, proof, b.stream, got)
	}
	if err == nil && !bytes.Equal(got, want) {
		err = fmt.Errorf("a test write through %s read back wrong; check the links between the GPUs", route)
	}
	return b.agree("read back", err)
}
