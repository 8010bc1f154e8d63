package main

import (
	"fmt"
	"math"

	hlo "github.com/gomlx/go-xla/pkg/stablehlo"
	"github.com/gomlx/go-xla/pkg/types"
	"github.com/gomlx/go-xla/pkg/types/dtypes"
	"github.com/gomlx/go-xla/pkg/types/shapes"

	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/safetensors"
)

var xlaTypes = map[dtype.Type]dtypes.DType{dtype.Float32: dtypes.Float32, dtype.Int32: dtypes.Int32}

type program struct {
	stableHLO []byte
	inputs    []string // the names of the tensors that it takes, in order
}

// graph is a program being built. Its methods panic with an error, so that they can be nested like formulas.
type graph struct {
	fn      *hlo.Function
	tensors safetensors.Tensors
	inputs  []string
}

// buildTransformer builds the decoder of reference.py, from tokens to logits. The tensors give it all its sizes.
func buildTransformer(tensors safetensors.Tensors) (p program, err error) {
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("build the transformer: %v", cause)
		}
	}()
	builder := hlo.New("transformer")
	g := &graph{fn: builder.Main(), tensors: tensors}

	embedding := g.input("embedding") // [vocabulary, width]
	x := must(hlo.Add(rows(embedding, g.input("tokens")), g.input("positions")))
	for i := 0; ; i++ {
		layer := fmt.Sprintf("layers.%d.", i)
		if _, ok := tensors[layer+"query"]; !ok {
			break
		}
		x = must(hlo.Add(x, g.attention(layer, g.rmsNorm(x, layer+"attention_norm"))))
		x = must(hlo.Add(x, g.feedForward(layer, g.rmsNorm(x, layer+"feed_forward_norm"))))
	}
	if err := g.fn.Return(dot(g.rmsNorm(x, "final_norm"), []int{1}, nil, embedding, []int{1}, nil)); err != nil {
		return program{}, err
	}
	return program{must(builder.Build()), g.inputs}, nil
}

func (g *graph) attention(layer string, x *hlo.Value) *hlo.Value {
	project := func(name string) *hlo.Value { return matmul(x, g.input(layer+name)) } // [token, head, channel]
	query, key, value := project("query"), project("key"), project("value")

	scores := dot(query, []int{2}, []int{1}, key, []int{2}, []int{1}) // [head, token, attended token]
	scores = must(hlo.Divide(scores, g.fill(scores, math.Sqrt(float64(query.Shape().Dim(2))))))
	token, attended := must(g.fn.Iota(scores.Shape(), 1)), must(g.fn.Iota(scores.Shape(), 2))
	visible := must(hlo.Compare(attended, token, types.CompareLE, types.CompareFloat))
	shares := g.softmax(must(hlo.Select(visible, scores, g.fill(scores, -math.MaxFloat32))))

	mixed := dot(shares, []int{2}, []int{0}, value, []int{0}, []int{1}) // [head, token, channel]
	return dot(mixed, []int{0, 2}, nil, g.input(layer+"output"), []int{0, 1}, nil)
}

func (g *graph) feedForward(layer string, x *hlo.Value) *hlo.Value {
	hidden := matmul(x, g.input(layer+"up"))
	return matmul(must(hlo.Multiply(hidden, must(hlo.Logistic(hidden)))), g.input(layer+"down"))
}

func (g *graph) rmsNorm(x *hlo.Value, gainName string) *hlo.Value {
	sum := g.acrossRow(must(hlo.Multiply(x, x)), hlo.Add, 0)
	mean := must(hlo.Divide(sum, g.fill(x, float64(x.Shape().Dim(1)))))
	scale := must(hlo.Rsqrt(must(hlo.Add(mean, g.fill(x, 1e-6)))))
	gain := must(hlo.BroadcastInDim(g.input(gainName), x.Shape(), []int{1}))
	return must(hlo.Multiply(must(hlo.Multiply(x, scale)), gain))
}

func (g *graph) softmax(x *hlo.Value) *hlo.Value {
	powers := must(hlo.Exponential(must(hlo.Subtract(x, g.acrossRow(x, hlo.Maximum, -math.MaxFloat32)))))
	return must(hlo.Divide(powers, g.acrossRow(powers, hlo.Add, 0)))
}

// acrossRow reduces the last axis, and repeats the result along it.
func (g *graph) acrossRow(x *hlo.Value, combine func(a, b *hlo.Value) (*hlo.Value, error), start float32) *hlo.Value {
	step, scalar := g.fn.Closure(), shapes.Make(dtypes.Float32)
	if err := step.Return(must(combine(must(step.Input(scalar)), must(step.Input(scalar))))); err != nil {
		panic(err)
	}
	kept := make([]int, x.Shape().Rank()-1)
	for axis := range kept {
		kept[axis] = axis
	}
	reduced := must(hlo.Reduce(x, must(g.fn.ConstantFromScalar(start)), step, len(kept)))
	return must(hlo.BroadcastInDim(reduced, x.Shape(), kept))
}

func (g *graph) fill(like *hlo.Value, number float64) *hlo.Value {
	return must(hlo.BroadcastInDim(must(g.fn.ConstantFromScalar(float32(number))), like.Shape(), nil))
}

// input makes a tensor the program's next parameter.
func (g *graph) input(name string) *hlo.Value {
	t := g.tensors[name]
	element, ok := xlaTypes[t.DType()]
	if !ok {
		panic(fmt.Errorf("there is no float32 or int32 tensor named %s", name))
	}
	g.inputs = append(g.inputs, name)
	return must(g.fn.Input(shapes.Make(element, t.Shape()...)))
}

// rows is table[indices].
func rows(table, indices *hlo.Value) *hlo.Value {
	return must(hlo.Gather(table, indices, 1, []int{1}, []int{0}, nil, nil, []int{0}, []int{1, table.Shape().Dim(1)}, false))
}

func matmul(x, weight *hlo.Value) *hlo.Value { return dot(x, []int{1}, nil, weight, []int{0}, nil) }

// dot asks for the highest precision, since by default a GPU rounds the factors to TF32.
func dot(a *hlo.Value, aSummed, aBatch []int, b *hlo.Value, bSummed, bBatch []int) *hlo.Value {
	const highest = types.DotGeneralPrecisionHighest
	return must(hlo.DotGeneral(a, aSummed, aBatch, b, bSummed, bBatch).Precision(highest, highest).Done())
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}
