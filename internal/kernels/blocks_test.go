package kernels

import (
	"bytes"
	"encoding/binary"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testkit"
)

// onBlocks runs a kernel over a copy of blocks.
func onBlocks(t *testing.T, blocks []byte, offset, ranks int, call func(Blocks) Call) []byte {
	return onKernelAndTwin(t, func(f *fixture) []byte {
		base := f.place(driver.GPU, blocks)
		f.call(call(Blocks{Start: base, Stride: len(blocks) / ranks, Ranks: ranks}.At(offset)))
		return f.read(driver.GPU, base, len(blocks))
	})
}

// Random bits hold NaNs, infinities, subnormals and sums that overflow.
func TestPeerSum(t *testing.T) {
	const ranks, stride, offset, size = 3, 1 << 18, 12, 1<<18 - 24
	for _, f := range formats {
		elem := f.elem
		blocks, width := testkit.Noise(ranks*stride, 0), elem.Bits()/8
		sums, values := make([]float32, size/width), make([]float32, size/width)
		must.Do(dtype.Decode(sums, elem, blocks[offset:][:size]))
		for rank := 1; rank < ranks; rank++ {
			must.Do(dtype.Decode(values, elem, blocks[rank*stride+offset:][:size]))
			for i, value := range values {
				sums[i] += value
			}
		}
		result := make([]byte, size)
		must.Do(dtype.Encode(result, elem, sums))
		for i, sum := range sums {
			if math.IsNaN(float64(sum)) {
				copy(result[i*width:], binary.LittleEndian.AppendUint32(nil, math.MaxInt32)[4-width:])
			}
		}
		want := bytes.Clone(blocks)
		for rank := range ranks {
			copy(want[rank*stride+offset:], result)
		}
		if !bytes.Equal(onBlocks(t, blocks, offset, ranks, func(in Blocks) Call { return Portable().SumTwoShot(elem, Grid(size, 2), in, size, Barrier{}) }), want) {
			t.Errorf("the sum of %v is wrong", elem)
		}
	}
}

func TestPeerSpread(t *testing.T) {
	const ranks, stride, offset, size, first, parts = 4, 1 << 17, 5, 40_003, 1, 3
	blocks := testkit.Noise(ranks*stride, 0)
	want := bytes.Clone(blocks)
	for part := range parts {
		for rank := range ranks {
			copy(want[rank*stride+offset+part*size:][:size], blocks[(first+part)*stride+offset+part*size:])
		}
	}
	if !bytes.Equal(onBlocks(t, blocks, offset, ranks, func(in Blocks) Call { return Portable().Spread(Grid(size, 2), in, size, first, parts, Barrier{}) }), want) {
		t.Error("wrong bytes")
	}
}

func TestHopperPTXAssembles(t *testing.T) {
	image := []byte(hopperPTX)
	for _, text := range []string{".version 8.2", ".target sm_90", "multimem.ld_reduce", "multimem.st"} {
		if !bytes.Contains(image, []byte(text)) {
			t.Errorf("hopper.ptx has no %q", text)
		}
	}
	ptxas, err := exec.LookPath("ptxas")
	if err != nil {
		t.Skip("ptxas is not on the path")
	}
	source := filepath.Join(t.TempDir(), "hopper.ptx")
	must.Do(os.WriteFile(source, image, 0o600))
	output, err := exec.CommandContext(t.Context(), ptxas, "-arch=sm_90", "-o", source+".cubin", source).CombinedOutput()
	if bytes.Contains(output, []byte("Unsupported .version")) {
		t.Skip("ptxas is older than CUDA 12.2")
	} else if err != nil {
		t.Errorf("%v\n%s", err, output)
	}
}
