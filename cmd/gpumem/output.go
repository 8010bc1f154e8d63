package main

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"
	"unicode"
	"unicode/utf16"
	"unicode/utf8"

	"github.com/gpumem/gpumem/cmd/gpumem/internal/launch"
	"github.com/gpumem/gpumem/internal/format/display"
)

// checkedWriter keeps the first error, so that no command succeeds with its output lost.
type checkedWriter struct {
	io.Writer
	err error
}

func (w *checkedWriter) Write(data []byte) (int, error) {
	n, err := w.Writer.Write(data)
	w.err = cmp.Or(w.err, err)
	return n, err
}

func (w *checkedWriter) failure() error {
	if w.err == nil {
		return nil
	}
	return fmt.Errorf("some of the output is lost: %w", w.err)
}

// printLastError gives up on an output that is known to be blocked, so that the command can exit.
func printLastError(out io.Writer, err error) {
	var giveUp <-chan time.Time
	if errors.Is(err, launch.ErrOutputBlocked) {
		giveUp = time.After(time.Second)
	}
	printed := make(chan struct{})
	go func() {
		defer close(printed)
		printError(out, err)
	}()
	select {
	case <-printed:
	case <-giveUp:
	}
}

// printJSON escapes every unprintable character. encoding/json leaves most of those above U+001F as they are, and a
// terminal may act on them.
func printJSON(out io.Writer, report any) error {
	plain, err := json.MarshalIndent(report, "", "  ")
	if err != nil {
		return err
	}
	escaped := make([]byte, 0, len(plain)+1)
	for _, r := range string(plain) {
		if r == '\n' || unicode.IsGraphic(r) {
			escaped = utf8.AppendRune(escaped, r)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			escaped = fmt.Appendf(escaped, `\u%04x`, unit)
		}
	}
	_, err = out.Write(append(escaped, '\n'))
	return err
}

func printError(out io.Writer, err error) {
	for line := range strings.SplitSeq(hideURLSecrets(err.Error()), "\n") {
		// The library's errors carry the same prefix, which need be said only once.
		line = strings.Replace(strings.TrimPrefix(line, "gpumem: "), ": gpumem: ", ": ", 1)
		fmt.Fprintln(out, "gpumem:", display.Printable(line))
	}
}
