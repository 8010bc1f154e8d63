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
func onBlocks(t *testing.T, blocks []byte, k *Kernel, offset, size, ranks int, more ...uint64) []byte {
	return onKernelAndTwin(t, func(f *fixture) []byte {
		base := f.place(driver.GPU, blocks)
		args := []uint64{uint64(base) + uint64(offset), uint64(size), uint64(len(blocks) / ranks), uint64(ranks)}
		// Few blocks, so that each thread loops.
		f.launch(k, CollectiveShape(size/8), append(args, more...)...)
		return f.read(driver.GPU, base, len(blocks))
	})
}

// Random bits hold NaNs, infinities, subnormals and sums that overflow.
func TestPeerSum(t *testing.T) {
	const ranks, stride, offset, size = 3, 1 << 18, 12, 1<<18 - 24
	for elem, kernel := range Peer.Sum {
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
		if !bytes.Equal(onBlocks(t, blocks, kernel, offset, size, ranks), want) {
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
	if !bytes.Equal(onBlocks(t, blocks, Peer.Spread, offset, size, ranks, first, parts), want) {
		t.Error("wrong bytes")
	}
}

func TestSwitchPTXAssembles(t *testing.T) {
	image := must.Get(Switch.Spread.image())
	for _, text := range []string{".version 8.2", ".target sm_90", "multimem.ld_reduce", "multimem.st"} {
		if !bytes.Contains(image, []byte(text)) {
			t.Errorf("switch.ptx has no %q", text)
		}
	}
	ptxas, err := exec.LookPath("ptxas")
	if err != nil {
		t.Skip("ptxas is not on the path")
	}
	source := filepath.Join(t.TempDir(), "switch.ptx")
	must.Do(os.WriteFile(source, image, 0o600))
	output, err := exec.CommandContext(t.Context(), ptxas, "-arch=sm_90", "-o", source+".cubin", source).CombinedOutput()
	if bytes.Contains(output, []byte("Unsupported .version")) {
		t.Skip("ptxas is older than CUDA 12.2")
	} else if err != nil {
		t.Errorf("%v\n%s", err, output)
	}
}
