package main

import (
	"fmt"
	"io"

	"github.com/gpumem/gpumem/safetensors"
)

// modelFlags are the flags of every command that opens a model.
type modelFlags struct {
	Variant string `placeholder:"V" help:"Take the folder's files that have this variant in their names, such as fp16."`
}

// openModel opens a model, and prints its notes so that nobody takes a part for the whole.
func (f modelFlags) openModel(path string, stderr io.Writer) (*safetensors.Model, error) {
	model, err := safetensors.OpenWith(path, safetensors.WithVariant(f.Variant))
	for _, note := range model.Notes() {
		fmt.Fprintln(stderr, "gpumem: note:", note)
	}
	return model, err
}
