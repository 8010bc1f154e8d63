package main

import (
	"encoding/json"
	"fmt"
	"io"
	"strconv"
	"strings"
	"unicode"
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
		fmt.Fprintln(out, "gpumem:", printable(line))
	}
}

// printable escapes what a terminal would act on rather than show.
func printable(text string) string {
	var out strings.Builder
	for _, r := range text {
		if unicode.IsGraphic(r) {
			out.WriteRune(r)
		} else {
			out.WriteString(strings.Trim(strconv.QuoteRune(r), "'"))
		}
	}
	return out.String()
}
