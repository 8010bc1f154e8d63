package main

import (
	"encoding/binary"
	"fmt"
	"math"
)

const inputName, outputName = "input", "output"

// onnxFloat is the element type float32, both in a model and in the C API.
const onnxFloat = 1

// onnx is the network as the bytes of an .onnx file. The numbers are those of the fields in onnx.proto.
func (net network) onnx() []byte {
	const nodes, name, initializers, inputs, outputs = 1, 2, 5, 11, 12
	graph := message{}.text(name, "perceptron")
	x := inputName
	for i, l := range net {
		weights, bias, sum, y := fmt.Sprint("weights", i), fmt.Sprint("bias", i), fmt.Sprint("sum", i), fmt.Sprint("hidden", i)
		if i == len(net)-1 {
			y = outputName
		}
		graph = graph.bytes(initializers, constant(weights, l.weights, l.in, l.out)).
			bytes(initializers, constant(bias, l.bias, l.out)).
			bytes(nodes, node("Gemm", sum, x, weights, bias)).
			bytes(nodes, node("Tanh", y, sum))
		x = y
	}
	graph = graph.bytes(inputs, batchOfRows(inputName, inputWidth)).bytes(outputs, batchOfRows(outputName, outputWidth))

	const irVersion, modelGraph, operatorSet, setVersion = 1, 7, 8, 2
	return message{}.number(irVersion, 8).bytes(modelGraph, graph).bytes(operatorSet, message{}.number(setVersion, 17))
}

func node(operator, result string, arguments ...string) (m message) {
	const input, output, opType = 1, 2, 4
	for _, argument := range arguments {
		m = m.text(input, argument)
	}
	return m.text(output, result).text(opType, operator)
}

func constant(called string, values []float32, shape ...int) (m message) {
	const dims, dataType, name, rawData = 1, 2, 8, 9
	for _, extent := range shape {
		m = m.number(dims, extent)
	}
	var raw []byte
	for _, value := range values {
		raw = binary.LittleEndian.AppendUint32(raw, math.Float32bits(value))
	}
	return m.number(dataType, onnxFloat).text(name, called).bytes(rawData, raw)
}

// batchOfRows declares a matrix with any number of rows.
func batchOfRows(called string, width int) message {
	const dim, dimValue, dimParam = 1, 1, 2
	dims := message{}.bytes(dim, message{}.text(dimParam, "batch")).bytes(dim, message{}.number(dimValue, width))
	const elemType, shape = 1, 2
	tensor := message{}.number(elemType, onnxFloat).bytes(shape, dims)
	const name, valueType, tensorType = 1, 2, 1
	return message{}.text(name, called).bytes(valueType, message{}.bytes(tensorType, tensor))
}

// message is a protocol buffer. Each method appends a field.
type message []byte

func (m message) number(field, value int) message {
	return binary.AppendUvarint(binary.AppendUvarint(m, uint64(field<<3)), uint64(value))
}

func (m message) bytes(field int, value []byte) message {
	const lengthFirst = 2
	m = binary.AppendUvarint(m, uint64(field<<3|lengthFirst))
	return append(binary.AppendUvarint(m, uint64(len(value))), value...)
}

func (m message) text(field int, value string) message { return m.bytes(field, []byte(value)) }
