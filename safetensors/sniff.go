package safetensors

import (
	"bytes"
	"errors"
	"fmt"
	"regexp"
)

// sniffSize is the bytes from which a file's format is guessed.
const sniffSize = 512

const (
	convert = "convert it to safetensors"
	unpack  = "unpack it first"
	refetch = "a server probably sent it in place of the file; check the address and your access, and download it again"
)

var magicNumbers = []struct{ prefix, what, fix string }{
	{"GGUF", "a GGUF file", "get the model's safetensors release"},
	{"PK\x03\x04", "a zip archive, such as a PyTorch checkpoint or a NumPy .npz", convert},
	{"\x80\x02", "a pickle, such as an old PyTorch checkpoint", convert},
	{"\x80\x03", "a pickle", convert},
	{"\x80\x04", "a pickle", convert},
	{"\x80\x05", "a pickle", convert},
	{"\x93NUMPY", "a NumPy .npy file", convert},
	{"\x89HDF", "an HDF5 file", convert},
	{"\x1f\x8b", "compressed with gzip", unpack},
	{"\x28\xb5\x2f\xfd", "compressed with zstd", unpack},
	{"\xfd7zXZ", "compressed with xz", unpack},
}

var textFormats = []struct {
	start     *regexp.Regexp
	what, fix string
}{
	{regexp.MustCompile(`^version https://(git-lfs|hawser)`), "a Git LFS pointer", `run "git lfs pull" to fetch the real file`},
	{regexp.MustCompile(`(?i)^<(!doctype|!--|html|head|body|\?xml|error)`), "an HTML or XML page", refetch},
	{regexp.MustCompile(`(?i)^(\{\s*"error"|(entry |repository |404:? )?not found|access |invalid (user|cred)|unauthorized|forbidden)`), "an error message", refetch},
}

var jsonStart = regexp.MustCompile(`^\{\s*"`)

// otherFormat says what a file that starts with head is, if that is something that people mistake for weights.
func otherFormat(head []byte) error {
	if err := knownFormat(head); err != nil {
		return err
	}
	switch {
	case jsonStart.Match(trimText(head)):
		return errors.New("it is JSON, not safetensors; an index is read as one only if its name ends in .json")
	case len(head) > prefixSize && len(bytes.Trim(head, "\x00")) == 0:
		return errors.New("it starts with zeros, as an unfinished download can; download it again")
	}
	return nil
}

// knownFormat recognises what can be neither weights nor an index.
func knownFormat(head []byte) error {
	for _, f := range magicNumbers {
		if bytes.HasPrefix(head, []byte(f.prefix)) {
			return fmt.Errorf("it is %s, not safetensors; %s", f.what, f.fix)
		}
	}
	for _, f := range textFormats {
		if f.start.Match(trimText(head)) {
			return fmt.Errorf("it is %s, not safetensors; %s", f.what, f.fix)
		}
	}
	return nil
}

func trimText(head []byte) []byte {
	return bytes.TrimLeft(bytes.TrimPrefix(head, []byte("\ufeff")), jsonSpace)
}
