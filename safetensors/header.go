package safetensors

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
)

const (
	// prefixSize is the bytes that give the header's length.
	prefixSize = 8
	// maxHeader is the format's bound. It serves for an index too.
	maxHeader = 100_000_000
)

type header struct {
	entries  []entry // by name
	metadata []byte  // JSON, or nil
}

// readHeader reads and checks everything but the data of a file of size bytes, which is the given shard of its model.
func readHeader(r io.ReaderAt, size int64, shard int) (header, error) {
	head := make([]byte, min(size, sniffSize))
	if err := readFull(r, head, 0); err != nil {
		return header{}, err
	}
	length, err := headerLength(head, size)
	if err != nil {
		return header{}, malformed(err)
	}
	text := make([]byte, length)
	if err := readFull(r, text, prefixSize); err != nil {
		return header{}, err
	}
	h, err := parseHeader(text)
	if err != nil {
		return header{}, malformed(fmt.Errorf("bad header: %w", err))
	}
	h.entries = keepLastOfEachName(h.entries)
	if err := placeEntries(h.entries, prefixSize+length, uint64(size)); err != nil {
		return header{}, malformed(err)
	}
	for i := range h.entries {
		h.entries[i].origin = int32(shard)
	}
	slices.SortFunc(h.entries, compareNames)
	return h, nil
}

// headerLength finds the header's length in a file's first bytes. It refuses other formats before any memory is taken.
func headerLength(head []byte, size int64) (uint64, error) {
	if size < prefixSize {
		return 0, cmp.Or(otherFormat(head), truncated(size, "too few for a header"))
	}
	length := binary.LittleEndian.Uint64(head)
	start := bytes.TrimLeft(head[prefixSize:], jsonSpace)
	startsObject := len(start) == 0 || start[0] == '{'
	// A valid length can equal another format's magic number, so look for those only if this cannot be a header.
	if !startsObject || length > maxHeader {
		if err := otherFormat(head); err != nil {
			return 0, err
		}
	}
	switch {
	case !startsObject:
		return 0, fmt.Errorf("it is not a safetensors file: it starts with %q, not a length and a JSON object", head[:min(len(head), 16)])
	case length > maxHeader:
		return 0, fmt.Errorf("its header claims %d bytes, above the format's limit of 100 MB", length)
	case length > uint64(size-prefixSize):
		return 0, truncated(size, fmt.Sprintf("and its header alone needs %d", prefixSize+length))
	}
	return length, nil
}

func compareNames(a, b entry) int { return strings.Compare(a.name(), b.name()) }

// keepLastOfEachName drops all but the last entry of a repeated name, as the safetensors library does.
func keepLastOfEachName(entries []entry) []entry {
	slices.SortFunc(entries, func(a, b entry) int { return cmp.Or(compareNames(a, b), cmp.Compare(b.origin, a.origin)) })
	return slices.CompactFunc(entries, func(a, b entry) bool { return a.name() == b.name() })
}

// placeEntries checks that the entries' data covers the file from start to size with no gap or overlap, and makes their
// offsets relative to the start of the file.
func placeEntries(entries []entry, start, size uint64) error {
	slices.SortFunc(entries, func(a, b entry) int {
		if a.begin != b.begin {
			return cmp.Compare(a.begin, b.begin)
		}
		return cmp.Compare(a.end(), b.end())
	})
	var end uint64
	for i := range entries {
		e := &entries[i]
		f := e.unpack()
		err := f.check()
		switch {
		case err != nil:
		case e.begin < end:
			err = fmt.Errorf("its data overlaps that of %s", quote(entries[i-1].name()))
		case e.begin > end:
			err = fmt.Errorf("its data starts at %d, and no tensor holds the bytes from %d to there", e.begin, end)
		case f.end >= 1<<63:
			err = fmt.Errorf("its data ends at %d, beyond the end of any file", f.end)
		}
		if err != nil {
			return fmt.Errorf("bad header: %w", inTensor(e.name(), err))
		}
		end = f.end
		e.begin += start
	}
	switch want := start + end; {
	case want > size:
		return truncated(int64(size), fmt.Sprintf("and its header describes %d", want))
	case want < size:
		return fmt.Errorf("it has %d bytes, and its header describes only %d; the format allows nothing after the last tensor", size, want)
	}
	return nil
}

func readFull(r io.ReaderAt, p []byte, offset int64) error {
	if len(p) == 0 {
		return nil
	}
	n, err := r.ReadAt(p, offset)
	switch {
	case n == len(p):
		return nil
	case err == nil || errors.Is(err, io.EOF):
		return endsBefore(offset + int64(n))
	}
	return err
}

// explainRead rewords the error of a sequential read that stopped at offset.
func explainRead(err error, offset int64) error {
	if err == io.EOF || err == io.ErrUnexpectedEOF { //nolint:errorlint // One that is wrapped has a better text, such as a lost connection's.
		return endsBefore(offset)
	}
	return withoutPath(err)
}

func endsBefore(offset int64) error {
	return malformed(truncatedError(fmt.Sprintf("it is truncated: there is no byte %d", offset)))
}
