package main

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"io"
	"strings"
	"text/tabwriter"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/format/display"
	"github.com/gpumem/gpumem/internal/format/elemtext"
)

// tensorsReport describes tensors that have been brought onto a device.
type tensorsReport struct {
	Device  string         `json:"device"`
	Bytes   int            `json:"bytes"`
	Seconds float64        `json:"seconds"`
	Tensors []tensorReport `json:"tensors"`
}

type tensorReport struct {
	Name   string `json:"name"`
	DType  string `json:"dtype"`
	Shape  []int  `json:"shape"`
	SHA256 string `json:"sha256,omitempty"`
}

// describeTensors reports on the named tensors in that order. With checksum, it reads each back from the device.
func describeTensors(ctx context.Context, s *gpumem.Stream, names []string, tensors map[string]gpumem.Tensor, checksum bool) (tensorsReport, error) {
	report := tensorsReport{Device: s.Device().Info().Name, Tensors: []tensorReport{}}
	var piece []byte
	if checksum {
		piece = make([]byte, 8*bytesize.MiB)
	}
	for _, name := range names {
		t := tensors[name]
		row := tensorReport{Name: name, DType: elemtext.SafetensorsName(t.DType()), Shape: t.Shape()}
		if row.DType == "" {
			row.DType = t.DType().String()
		}
		if checksum {
			hash, data := sha256.New(), t.Buffer()
			if _, err := io.CopyBuffer(hash, io.NewSectionReader(data.ReaderAt(ctx, s), 0, int64(data.Len())), piece); err != nil {
				return report, fmt.Errorf("checksum of %q: %w", name, err)
			}
			row.SHA256 = hex.EncodeToString(hash.Sum(nil))
		}
		report.Bytes += t.Buffer().Len()
		report.Tensors = append(report.Tensors, row)
	}
	return report, nil
}

func (r tensorsReport) print(out io.Writer, asJSON bool) error {
	if asJSON {
		return printJSON(out, r)
	}
	return r.printTable(out, "")
}

// printTable ends with how the tensors were read, unless that is "".
func (r tensorsReport) printTable(out io.Writer, reads string) error {
	if reads != "" {
		reads = "; reads: " + reads
	}
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	for _, t := range r.Tensors {
		cells := []string{display.Printable(t.Name), t.DType, strings.ReplaceAll(fmt.Sprint(t.Shape), " ", ", ")}
		if t.SHA256 != "" {
			cells = append(cells, t.SHA256)
		}
		fmt.Fprintln(table, strings.Join(cells, "\t"))
	}
	fmt.Fprintf(table, "%s, %s, on %s in %.3f s%s\n", display.Count(len(r.Tensors), "tensor"), bytesize.Format(r.Bytes), r.Device, r.Seconds, reads)
	return table.Flush()
}
