package main

import (
	"fmt"
	"math"
	"math/rand/v2"
)

const batchSize, features, width, classes = 32, 64, 128, 10

type matrix struct {
	rows, columns int
	values        []float32
}

func randomMatrix(rows, columns int) matrix {
	m := matrix{rows, columns, make([]float32, rows*columns)}
	for i := range m.values {
		m.values[i] = rand.Float32() - 0.5
	}
	return m
}

func (m matrix) times(other matrix) matrix {
	product := matrix{m.rows, other.columns, make([]float32, m.rows*other.columns)}
	for i := range product.values {
		row, column := i/other.columns, i%other.columns
		for k := range m.columns {
			product.values[i] += m.values[row*m.columns+k] * other.values[k*other.columns+column]
		}
	}
	return product
}

// model is two layers with a ReLU between them. Go runs it too, only to check the worker.
type model struct{ hidden, head matrix }

func newModel() model { return model{randomMatrix(features, width), randomMatrix(width, classes)} }

func (m model) verify(batch matrix, scores []float32) error {
	hidden := batch.times(m.hidden)
	for i, value := range hidden.values {
		hidden.values[i] = max(value, 0)
	}
	const tolerance = 0.01 // allows for a GPU that multiplies in TF32
	for i, want := range hidden.times(m.head).values {
		if !(math.Abs(float64(scores[i]-want)) < tolerance) {
			return fmt.Errorf("score %d is %g, and should be %g", i, scores[i], want)
		}
	}
	return nil
}
