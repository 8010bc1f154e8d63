package main

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"sync"

	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/internal/format/elemtext"
)

// llamaFile is a generated safetensors file of weights, in the shapes of a Llama of 2 billion parameters.
type llamaFile struct {
	path string
	size int // of the tensors together
}

// writeLlama writes 4 GB, times scale, to a new temporary folder. That leaves it in the page cache. Call remove.
func writeLlama(scale float64) (llamaFile, error) { return writeLlamaOf(dtype.BFloat16, scale) }

// writeLlamaOf also takes float32, which doubles the size. Two of llamaWeights then make one weight.
func writeLlamaOf(elem dtype.Type, scale float64) (llamaFile, error) {
	folder, err := os.MkdirTemp("", "gpumem-bench-")
	if err != nil {
		return llamaFile{}, err
	}
	header, size := llamaHeader(elem, scale)
	f := llamaFile{filepath.Join(folder, "model.safetensors"), size}
	if err := f.write(header); err != nil {
		f.remove()
		return llamaFile{}, fmt.Errorf("%w; $TMPDIR chooses the folder, and --scale the size", err)
	}
	return f, nil
}

func (f llamaFile) remove() { os.RemoveAll(filepath.Dir(f.path)) }

func (f llamaFile) String() string {
	return fmt.Sprintf("%.3g GB Llama-shaped file", float64(f.size)/1e9)
}

func (f llamaFile) write(header []byte) error {
	file, err := os.Create(f.path)
	if err != nil {
		return err
	}
	_, err = file.Write(header)
	for left, weights := f.size, llamaWeights(); left > 0 && err == nil; left -= len(weights) {
		_, err = file.Write(weights[:min(left, len(weights))])
	}
	return errors.Join(err, file.Close())
}

// llamaWeights repeats through the file's data. Its length is no round number, so a misplaced piece differs.
var llamaWeights = sync.OnceValue(func() (weights []byte) {
	const count = 2_000_003
	random := rand.New(rand.NewPCG(1, 2))
	for range count {
		weights = binary.LittleEndian.AppendUint16(weights, uint16(math.Float32bits(float32(random.NormFloat64()/50))>>16))
	}
	return weights
})

func llamaHeader(elem dtype.Type, scale float64) (header []byte, size int) {
	const layers = 18
	extent := func(n float64) int { return 8 * max(1, int(n*math.Sqrt(scale)/8)) }
	vocabulary, hidden, kv, inner := extent(32000), extent(3072), extent(1024), extent(8192)
	members := map[string]any{"__metadata__": map[string]string{"format": "pt"}}
	add := func(name string, shape ...int) {
		bytes := elem.Bits() / 8
		for _, n := range shape {
			bytes *= n
		}
		members[name+".weight"] = map[string]any{"dtype": elemtext.SafetensorsName(elem), "shape": shape, "data_offsets": []int{size, size + bytes}}
		size += bytes
	}
	add("lm_head", vocabulary, hidden)
	add("model.embed_tokens", vocabulary, hidden)
	for i := range layers {
		layer := fmt.Sprintf("model.layers.%d.", i)
		add(layer+"input_layernorm", hidden)
		add(layer+"mlp.down_proj", hidden, inner)
		add(layer+"mlp.gate_proj", inner, hidden)
		add(layer+"mlp.up_proj", inner, hidden)
		add(layer+"post_attention_layernorm", hidden)
		add(layer+"self_attn.k_proj", kv, hidden)
		add(layer+"self_attn.o_proj", hidden, hidden)
		add(layer+"self_attn.q_proj", hidden, hidden)
		add(layer+"self_attn.v_proj", kv, hidden)
	}
	add("model.norm", hidden)
	text, _ := json.Marshal(members) // strings and ints cannot fail
	for len(text)%8 != 0 {
		text = append(text, ' ')
	}
	return append(binary.LittleEndian.AppendUint64(nil, uint64(len(text))), text...), size
}
