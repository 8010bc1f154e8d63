package safetensors

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"
)

// ErrMalformed means that the bytes of a file or an index are at fault: it is cut short, damaged, beyond a limit or of
// another format. Reading it again will not help, as it may after an error of the disk or the reader.
var ErrMalformed = errors.New("not a valid safetensors file")

// malformedError makes an error match [ErrMalformed], and keeps its text.
type malformedError struct{ error }

func (e malformedError) Unwrap() []error { return []error{e.error, ErrMalformed} }

func malformed(err error) error {
	if err == nil {
		return nil
	}
	return malformedError{err}
}

// quote formats a name from a file for a message: escaped, and cut if it is very long.
func quote[T string | []byte](name T) string {
	const longest = 200
	if len(name) > longest {
		return strconv.Quote(string(name[:longest])) + "..."
	}
	return strconv.Quote(string(name))
}

// printable returns an ordinary path as it is, and quotes one that is empty, very long or has unprintable characters.
func printable(path string) string {
	const longest = 4096
	if path == "" || len(path) > longest || !utf8.ValidString(path) || strings.ContainsFunc(path, func(r rune) bool { return !unicode.IsGraphic(r) }) {
		return quote(path)
	}
	return path
}

// listSome lists the first few of names.
func listSome(names []string) string { return list(names, 3) }

// listMany lists names that the user is to choose from.
func listMany(names []string) string { return list(names, 20) }

func list(names []string, most int) string {
	var quoted []string
	for _, name := range names[:min(len(names), most)] {
		quoted = append(quoted, quote(name))
	}
	if len(names) > most {
		return fmt.Sprintf("%s and %d more", strings.Join(quoted, ", "), len(names)-most)
	}
	return strings.Join(quoted, ", ")
}

func inTensor(name string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("tensor %s: %w", quote(name), err)
}

type truncatedError string

func truncated(size int64, expected string) error {
	return truncatedError(fmt.Sprintf("it is truncated: it has %d bytes, %s; download it again", size, expected))
}

func (e truncatedError) Error() string { return string(e) }

func (e truncatedError) Unwrap() error { return io.ErrUnexpectedEOF }

type notExistError string

func (e notExistError) Error() string { return string(e) }

func (e notExistError) Unwrap() error { return fs.ErrNotExist }

// withoutPath drops the unescaped path from an error of package os. Callers name the file themselves.
func withoutPath(err error) error {
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		return pathErr.Err
	}
	if linkErr, ok := errors.AsType[*os.LinkError](err); ok {
		return linkErr.Err
	}
	return err
}

// explainPath is withoutPath that also tells a broken link from a missing file.
func explainPath(path string, err error) error {
	if target, linkErr := os.Readlink(path); linkErr == nil && errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("it is a link to %s: %w", printable(target), withoutPath(err))
	}
	return withoutPath(err)
}
