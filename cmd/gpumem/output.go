package main

import (
	"encoding/json"
	"fmt"
	"io"
	"strings"

	"github.com/gpumem/gpumem/internal/format/display"
)

func printJSON(out io.Writer, report any) error {
	encoder := json.NewEncoder(out)
	encoder.SetIndent("", "  ")
	return encoder.Encode(report)
}

func printError(out io.Writer, err error) {
	for line := range strings.SplitSeq(err.Error(), "\n") {
		// The library's errors carry the same prefix, which need be said only once.
		line = strings.Replace(strings.TrimPrefix(line, "gpumem: "), ": gpumem: ", ": ", 1)
		fmt.Fprintln(out, "gpumem:", display.Printable(line))
	}
}
