package safetensors

import (
	"bytes"
	"errors"
	"fmt"
	"regexp"

	"github.com/gpumem/gpumem/internal/format/sniff"
)

// sniffSize is the bytes from which a file's format is guessed.
const sniffSize = 512

const (
	convert = "convert it to safetensors"
	unpack  = "unpack it first"
	refetch = "a server probably sent it in place of the file; check the address and your access, and download it again"
)

// binaryFormats describes the files that people mistake for weights, and what to do about each.
var binaryFormats = map[sniff.Format]struct{ what, fix string }{
	sniff.GGUF:       {"a GGUF file", "get the model's safetensors release"},
	sniff.Zip:        {"a zip archive, such as a PyTorch checkpoint or a NumPy .npz", convert},
	sniff.Pickle2:    {"a pickle, such as an old PyTorch checkpoint", convert},
	sniff.Pickle3To5: {"a pickle", convert},
	sniff.NumPy:      {"a NumPy .npy file", convert},
	sniff.HDF5:       {"an HDF5 file", convert},
	sniff.Gzip:       {"compressed with gzip", unpack},
	sniff.Zstd:       {"compressed with zstd", unpack},
	sniff.XZ:         {"compressed with xz", unpack},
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
	if f, known := binaryFormats[sniff.Detect(head)]; known {
		return fmt.Errorf("it is %s, not safetensors; %s", f.what, f.fix)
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
