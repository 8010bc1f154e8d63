package safetensors

import (
	"bytes"
	"errors"
	"fmt"
	"slices"

	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/format/elemtext"
)

const metadataKey = "__metadata__"

// entryFields are in the order of an entry that is written as a list, a form that the reference reader accepts too.
var entryFields = [...]string{"dtype", "shape", "data_offsets"}

// parseHeader reads the JSON of a header, and leaves its numbers unchecked.
func parseHeader(text []byte) (h header, err error) {
	h.entries = make([]entry, 0, countEntries(text))
	s, sawMetadata := newScanner(text), false
	err = s.document(func(key []byte) (err error) {
		if string(key) != metadataKey {
			var f fields
			if err := f.parse(s); err != nil {
				return fmt.Errorf("tensor %s: %w", quote(key), err)
			}
			h.entries = append(h.entries, f.pack(key, len(h.entries)))
			return nil
		}
		if sawMetadata {
			return errors.New(metadataKey + " appears twice")
		}
		sawMetadata = true
		h.metadata, err = scanMetadata(s)
		return err
	})
	if len(h.metadata) < len(text)/2 {
		h.metadata = bytes.Clone(h.metadata) // so that the rest of the header can be garbage collected
	}
	return h, err
}

// countEntries is an upper bound on the number of entries, so that their slice can be allocated once. Growing a slice of
// millions would take several times its final size.
func countEntries(text []byte) (count int) {
	const shortestEntry = len(`"":["U8",[],[0,1]]`)
	s := newScanner(text)
	_ = s.object(func([]byte) error { // parsing reports the errors
		count++
		_, err := s.ReadValue()
		return err
	})
	return min(count, len(text)/shortestEntry)
}

// scanMetadata checks the metadata and gives its JSON, which takes far less memory than a map of it.
func scanMetadata(s scanner) ([]byte, error) {
	if s.PeekKind() == 'n' {
		return nil, s.SkipValue()
	}
	start := s.InputOffset()
	err := s.object(func(key []byte) error {
		if _, err := s.raw('"'); err != nil {
			return fmt.Errorf("key %s: %w", quote(key), err)
		}
		return nil
	})
	if err != nil {
		return nil, fmt.Errorf("%s: %w", metadataKey, err)
	}
	return bytes.TrimLeft(s.source[start:s.InputOffset()], ":"+jsonSpace), nil
}

// decodeMetadata adds what scanMetadata has accepted to a map.
func decodeMetadata(text []byte, into map[string]string) {
	s := newScanner(text)
	_ = s.object(func(key []byte) error { // fails only where there is no metadata
		value, err := s.text()
		into[string(key)] = string(value)
		return err
	})
}

func (f *fields) parse(s scanner) (err error) {
	var seen [len(entryFields)]bool
	field := func(i int) error {
		if seen[i] {
			return fmt.Errorf("%s appears twice", entryFields[i])
		}
		seen[i] = true
		if err := f.parseField(s, entryFields[i]); err != nil {
			return fmt.Errorf("%s: %w", entryFields[i], err)
		}
		return nil
	}
	if s.PeekKind() == '[' {
		err = s.each('[', func() error {
			if i := slices.Index(seen[:], false); i >= 0 {
				return field(i)
			}
			return errors.New("it is a list of more than dtype, shape and data_offsets")
		})
	} else {
		err = s.object(func(key []byte) error {
			if i := slices.IndexFunc(entryFields[:], func(name string) bool { return name == string(key) }); i >= 0 {
				return field(i)
			}
			return s.SkipValue()
		})
	}
	if missing := slices.Index(seen[:], false); err == nil && missing >= 0 {
		return fmt.Errorf("it has no %s", entryFields[missing])
	}
	return err
}

func (f *fields) parseField(s scanner, name string) error {
	switch name {
	case "dtype":
		return f.parseType(s)
	case "shape":
		return f.parseShape(s)
	}
	return f.parseOffsets(s)
}

func (f *fields) parseType(s scanner) error {
	set := func(name []byte) error {
		if f.dtype = elemtext.SafetensorsType(name); !f.dtype.Valid() {
			return fmt.Errorf("%s is not a type of the format, such as F32, BF16 or I8", quote(name))
		}
		return nil
	}
	if s.PeekKind() != '{' {
		name, err := s.text()
		if err != nil {
			return err
		}
		return set(name)
	}
	// The reference reader also takes {"F32": null}.
	keys := 0
	err := s.object(func(name []byte) error {
		keys++
		if _, err := s.raw('n'); err != nil {
			return err
		}
		return set(name)
	})
	if err == nil && keys != 1 {
		return errors.New("found an object where a string should be")
	}
	return err
}

func (f *fields) parseShape(s scanner) error {
	return s.each('[', func() error {
		extent, err := s.count()
		if f.rank++; f.rank <= core.MaxRank {
			f.extents[f.rank-1] = extent
		}
		return err
	})
}

func (f *fields) parseOffsets(s scanner) error {
	n := 0
	err := s.each('[', func() (err error) {
		n++
		f.begin = f.end
		f.end, err = s.count()
		return err
	})
	if err == nil && n != 2 {
		return fmt.Errorf("it must have 2 numbers, and has %d", n)
	}
	return err
}
