package main

import (
	"context"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/gpumem/gpumem/httpfs"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/format/display"
	"github.com/gpumem/gpumem/internal/modelsource"
	"github.com/gpumem/gpumem/safetensors"
)

// modelFlags are the flags of every command that opens a model.
type modelFlags struct {
	Variant    string `placeholder:"V" help:"Take the folder's files that have this variant in their names, such as fp16."`
	DirectIO   string `name:"direct-io" enum:"auto,on,off" default:"auto" help:"Whether to read around the page cache: auto, on or off. auto does so for files that are not cached."`
	HeaderFile string `placeholder:"FILE" help:"For a URL: send the headers in this file, one \"Name: value\" on each line. A bearer token can also be in $$GPUMEM_TOKEN."`
}

// openModel opens a model, and prints its notes so that nobody takes a part for the whole.
func (f modelFlags) openModel(ctx context.Context, location string, stderr io.Writer) (*modelsource.Model, error) {
	headers, err := readHeaderFile(f.HeaderFile)
	if err != nil {
		return nil, fmt.Errorf("--header-file: %w", err)
	}
	model, err := modelsource.Open(ctx, location, f.Variant, slices.Insert(headers, 0, httpfs.WithToken(os.Getenv("GPUMEM_TOKEN")))...)
	if err != nil {
		return nil, err
	}
	for _, note := range model.Notes() {
		fmt.Fprintln(stderr, "gpumem: note:", note)
	}
	return model, nil
}

func readHeaderFile(path string) ([]httpfs.Option, error) {
	if path == "" {
		return nil, nil
	}
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	const most = 64 * bytesize.KiB
	text, err := io.ReadAll(io.LimitReader(transform.NewReader(file, unicode.BOMOverride(transform.Nop)), most+1))
	if err != nil {
		return nil, err
	}
	if len(text) > most {
		return nil, fmt.Errorf("%s is longer than %s, which no server takes", path, bytesize.Format(most))
	}
	return modelsource.ParseHeaders(string(text))
}

func (f modelFlags) loadOptions() []safetensors.LoadOption {
	if f.DirectIO == "auto" {
		return nil
	}
	return []safetensors.LoadOption{safetensors.WithDirectIO(f.DirectIO == "on")}
}

// readReport is a safetensors.FileRead with the names that its fields have in JSON.
type readReport struct {
	File   string `json:"file"`
	Method string `json:"method"`
	Reason string `json:"reason"`
	Bytes  int64  `json:"bytes"`
}

// summarizeReads says how the files were read, and names each way once.
func summarizeReads(reads []readReport) string {
	var ways []string
	for _, r := range reads {
		if way := display.WithReason(r.Method, r.Reason); !slices.Contains(ways, way) {
			ways = append(ways, way)
		}
	}
	return display.Printable(strings.Join(ways, ", "))
}
