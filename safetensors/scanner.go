package safetensors

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"strconv"

	"github.com/go-json-experiment/json/jsontext"
)

// scanner walks JSON without building it. Unlike encoding/json, it matches keys by case and refuses broken Unicode.
type scanner struct {
	*jsontext.Decoder
	source []byte
}

func newScanner(source []byte) scanner {
	// A bytes.Buffer is decoded in place.
	return scanner{jsontext.NewDecoder(bytes.NewBuffer(source), jsontext.AllowDuplicateNames(true)), source}
}

var kindNames = map[jsontext.Kind]string{
	'{': "an object", '[': "a list", '"': "a string", '0': "a number", 'n': "null", 't': "true", 'f': "false",
}

func (s scanner) expect(want jsontext.Kind) error {
	got := s.PeekKind()
	if got == want {
		return nil
	}
	if _, err := s.ReadToken(); err != nil {
		return err
	}
	return fmt.Errorf("found %s where %s should be", kindNames[got], kindNames[want])
}

// each calls item, which reads one value, until the end of the object or list that comes next.
func (s scanner) each(kind jsontext.Kind, item func() error) error {
	if err := s.expect(kind); err != nil {
		return err
	}
	_, err := s.ReadToken()
	for err == nil && s.PeekKind() != '}' && s.PeekKind() != ']' {
		err = item()
	}
	if err == nil {
		_, err = s.ReadToken()
	}
	return err
}

// object calls member, which reads the value, with each key.
func (s scanner) object(member func(key []byte) error) error {
	return s.each('{', func() error {
		key, err := s.text()
		if err != nil {
			return err
		}
		return member(key)
	})
}

// raw reads a value of one kind, and gives its place in the source.
func (s scanner) raw(kind jsontext.Kind) ([]byte, error) {
	if err := s.expect(kind); err != nil {
		return nil, err
	}
	value, err := s.ReadValue()
	if err != nil {
		return nil, err
	}
	end := int(s.InputOffset())
	return s.source[end-len(value) : end], nil
}

// text reads a string. The result may be part of the source.
func (s scanner) text() ([]byte, error) {
	quoted, err := s.raw('"')
	if err != nil {
		return nil, err
	}
	if bytes.IndexByte(quoted, '\\') < 0 {
		return quoted[1 : len(quoted)-1], nil
	}
	return jsontext.AppendUnquote(nil, quoted)
}

func (s scanner) count() (uint64, error) {
	const longest = len("18446744073709551615")
	digits, err := s.raw('0')
	if err != nil {
		return 0, err
	}
	if len(digits) <= longest {
		if n, err := strconv.ParseUint(string(digits), 10, 64); err == nil {
			return n, nil
		}
	}
	return 0, fmt.Errorf("%.40s is not a whole number from 0 to 2^64-1", digits)
}

// document reads the one object that the source must hold.
func (s scanner) document(member func(key []byte) error) error {
	err := s.object(member)
	if err == nil {
		if end := s.InputOffset(); len(bytes.TrimLeft(s.source[end:], jsonSpace)) > 0 {
			return fmt.Errorf("something other than spaces follows the JSON, which ends at byte %d", end)
		}
		return nil
	}
	// The decoder's own message repeats keys from the file, unescaped.
	if syntax, ok := errors.AsType[*jsontext.SyntacticError](err); ok {
		return fmt.Errorf("invalid JSON at byte %d: %s", syntax.ByteOffset, printable(fmt.Sprint(syntax.Err)))
	}
	if errors.Is(err, io.EOF) {
		return errors.New("it is empty")
	}
	return err
}

const jsonSpace = " \t\r\n"
