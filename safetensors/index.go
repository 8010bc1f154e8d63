package safetensors

import (
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// index maps each tensor's name to its file, as a clean path within the folder.
type index map[string]string

// openIndex reads the shards beside path. If path is a link, as in Hugging Face's cache, they are beside the link.
func (m *Model) openIndex(path string) error {
	idx, err := m.store.readIndex(path)
	if err != nil {
		return err
	}
	folder, _ := filepath.Split(path)
	files := slices.Compact(slices.Sorted(maps.Values(idx)))
	if err := m.openShards(folder, files, idx); err != nil {
		return err
	}
	m.noteFewShards(files)
	return nil
}

// names reports whether the index puts a tensor in file.
func (idx index) names(file string) bool {
	for _, listed := range idx {
		if listed == file {
			return true
		}
	}
	return false
}

// check fails if the shards lack a tensor that the index lists, or if two of them hold one that it does not list.
func (idx index) check(byName []entry, files []string) error {
	for i := 1; i < len(byName); i++ {
		if a, b := &byName[i-1], &byName[i]; a.name() == b.name() {
			return fmt.Errorf("tensor %s is in both %s and %s, and no index says which counts",
				quote(a.name()), printable(files[a.origin]), printable(files[b.origin]))
		}
	}
	var missing []string
	for name := range idx {
		if findEntry(byName, name) == nil {
			missing = append(missing, name)
		}
	}
	if len(missing) == 0 {
		return nil
	}
	name := slices.Min(missing)
	return fmt.Errorf("the index puts tensor %s in %s, which lacks it; the two may be of different revisions", quote(name), printable(idx[name]))
}

func (st store) readIndex(path string) (index, error) {
	file, info, err := st.openRegular(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	if info.Size() > maxHeader {
		return nil, malformed(fmt.Errorf("it has %d bytes, above the limit of 100 MB for an index", info.Size()))
	}
	text := make([]byte, info.Size())
	if n, err := io.ReadFull(file, text); err != nil {
		return nil, explainRead(err, int64(n))
	}
	idx, err := parseIndex(text)
	return idx, malformed(err)
}

func parseIndex(text []byte) (index, error) {
	// Windows editors add a byte order mark, and PowerShell writes UTF-16.
	text, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), text)
	if err != nil {
		return nil, fmt.Errorf("bad index: %w", err)
	}
	s, idx := newScanner(text), index(nil)
	err = s.document(func(key []byte) (err error) {
		if string(key) != "weight_map" {
			return s.SkipValue()
		}
		if idx, err = parseWeightMap(s); err != nil {
			return fmt.Errorf("weight_map: %w", err)
		}
		return nil
	})
	if err == nil && len(idx) > 0 {
		return idx, nil
	}
	if other := knownFormat(text[:min(len(text), sniffSize)]); other != nil {
		return nil, other
	}
	if err != nil {
		return nil, fmt.Errorf("bad index: %w", err)
	}
	return nil, errors.New("it is not an index: it has no weight_map with tensors in it; remove it, or give a .safetensors file")
}

func parseWeightMap(s scanner) (index, error) {
	idx, cleaned := index{}, map[string]string{}
	return idx, s.object(func(key []byte) error {
		name := string(key)
		spelled, err := s.text()
		if err != nil {
			return inTensor(name, err)
		}
		file, known := cleaned[string(spelled)]
		if !known {
			if file, err = localFile(string(spelled)); err != nil {
				return inTensor(name, err)
			}
			cleaned[string(spelled)] = file
		}
		idx[name] = file
		return nil
	})
}

// localFile cleans a shard's name, and refuses one that leaves the folder. Either slash separates, on any system.
func localFile(name string) (string, error) {
	path := filepath.FromSlash(strings.ReplaceAll(name, `\`, "/"))
	switch {
	case filepath.Clean(path) == "." || strings.ContainsRune(path, 0):
		return "", fmt.Errorf("%s is not the name of a file", quote(name))
	case !filepath.IsLocal(path) || strings.Index(path, ":"+string(os.PathSeparator)) == len("C"):
		return "", fmt.Errorf("its file %s is outside the index's folder; move the file there and correct the index", quote(name))
	}
	return filepath.Clean(path), nil
}
