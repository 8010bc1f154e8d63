// Package sniff tells a file's format by its magic number, so that a reader can say what it was given by mistake.
package sniff

import "bytes"

// Format is a kind of file.
type Format uint8

// The formats.
const (
	Unknown Format = iota
	Gzip
	Zstd
	XZ
	Bzip2
	Zip
	OLE // the container of old Microsoft Office files
	GGUF
	NumPy
	HDF5
	Pickle0 // of a dictionary; protocols 0 and 1 have no header
	Pickle1 // of a dictionary
	Pickle2
	Pickle3To5
)

// HeadSize is how many of a file's first bytes Detect needs.
const HeadSize = 8

var magicNumbers = []struct {
	prefix string
	format Format
}{
	{"\x1f\x8b", Gzip},
	{"\x28\xb5\x2f\xfd", Zstd},
	{"\xfd7zXZ", XZ},
	{"BZh9", Bzip2},
	{"PK\x03\x04", Zip},
	{"\xd0\xcf\x11\xe0", OLE},
	{"GGUF", GGUF},
	{"\x93NUMPY", NumPy},
	{"\x89HDF", HDF5},
	{"(dp0\n", Pickle0},
	{"}q\x00", Pickle1},
	{"\x80\x02", Pickle2},
	{"\x80\x03", Pickle3To5},
	{"\x80\x04", Pickle3To5},
	{"\x80\x05", Pickle3To5},
}

// Detect returns the format of a file that starts with head.
func Detect(head []byte) Format {
	for _, magic := range magicNumbers {
		if bytes.HasPrefix(head, []byte(magic.prefix)) {
			return magic.format
		}
	}
	return Unknown
}
