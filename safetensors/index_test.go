package safetensors_test

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"

	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/safetensors"
)

const indexName = "model.safetensors.index.json"

func shardedFiles() map[string][]byte {
	files := map[string][]byte{}
	for _, item := range must.Get(os.ReadDir("testdata/sharded")) {
		files[item.Name()] = must.Get(os.ReadFile(filepath.Join("testdata/sharded", item.Name())))
	}
	return files
}

func TestIndexAsPeopleSaveIt(t *testing.T) {
	s, a := newStream(t)
	clean := string(shardedFiles()[indexName])
	for name, index := range map[string]string{
		"BOM and CRLF": "\ufeff" + strings.ReplaceAll(clean, ",", ",\r\n") + "\r\n",
		"UTF-16":       must.Get(unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(clean)),
		"spellings":    strings.Replace(strings.Replace(clean, `"model-00002`, `".\/model-00002`, 1), `"model-00001`, `"x\\..\\model-00001`, 1),
	} {
		files := shardedFiles()
		files[indexName] = []byte(index)
		files["model.safetensors"] = []byte("the index decides which files count")
		folder := folderOf(t, files)
		for _, path := range []string{folder, filepath.Join(folder, indexName)} {
			if got := digestsOf(t, s, a, open(t, path)); !reflect.DeepEqual(got, expected()["sharded"]) {
				t.Errorf("%s: got %v", name, got)
			}
		}
	}
}

func TestHuggingFaceCache(t *testing.T) {
	s, a := newStream(t)
	root := folderOf(t, map[string][]byte{"blobs/.keep": nil, "snapshots/main/config.json": nil})
	snapshot := filepath.Join(root, "snapshots", "main")
	blobOf := func(name string) string { return fmt.Sprintf("../../blobs/%064x", name[6:12]) }
	for name, data := range shardedFiles() {
		must.Pass(t, os.WriteFile(filepath.Join(snapshot, blobOf(name)), data, 0o666))
		symlink(t, blobOf(name), filepath.Join(snapshot, name))
	}
	for _, path := range []string{snapshot, filepath.Join(snapshot, indexName)} {
		if got := digestsOf(t, s, a, open(t, path)); !reflect.DeepEqual(got, expected()["sharded"]) {
			t.Errorf("%s: got %v", path, got)
		}
	}
	const first, second = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
	must.Pass(t, os.Remove(filepath.Join(snapshot, blobOf(second))))
	_, err := safetensors.Open(snapshot)
	if wantError(t, err, second+" is missing", "link to"); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("%v is not ErrNotExist", err)
	}
	must.Pass(t, safetensors.Save(t.Context(), s, filepath.Join(snapshot, first), nil))
	if blob := must.Get(os.ReadFile(filepath.Join(snapshot, blobOf(first)))); !bytes.Equal(blob, shardedFiles()[first]) || open(t, filepath.Join(snapshot, first)).Len() != 0 {
		t.Error("the save changed the shared blob, or not the snapshot")
	}
}

func TestBadIndexes(t *testing.T) {
	one := encode(rawBytes("w", noise(1)), rawBytes("extra", noise(2)))
	folder := filepath.Join(folderOf(t, map[string][]byte{
		"outside": one, "m/one": one, "m/two": encode(rawBytes("v", nil), rawBytes("extra", noise(2))), "m/short": one[:len(one)-1], "m/sub/x": nil,
	}), "m")
	mapping := func(file string) string { return `{"weight_map":{"w":"` + file + `"}}` }
	for index, want := range map[string]string{
		mapping("../outside"):      "outside the index's folder",
		mapping(`sub/../../m/one`): "outside the index's folder",
		mapping(`..\\outside`):     "outside the index's folder",
		mapping(`C:\\one`):         "outside the index's folder",
		mapping(filepath.ToSlash(filepath.Join(folder, "one"))): "outside the index's folder",
		mapping(""):                            "not the name of a file",
		mapping("sub"):                         "must be a regular file",
		mapping(`gone\u001b[2J`):               `shard "gone\x1b[2J"`,
		mapping("short"):                       "shard short: it is truncated",
		mapping("two"):                         `puts tensor "w" in two, which lacks it`,
		`{"weight_map":{"w":"one","v":"two"}}`: `"extra" is in both one and two`,
		`{"weight_map":{"w":1}}`:               "found a number",
		`{"weight_map":{"w":"one"`:             "invalid JSON",
		`{"architectures":[]}`:                 "no weight_map",
		"":                                     "empty",
		"version https://git-lfs.github.com/spec": "Git LFS",
		"<html>": "HTML",
	} {
		must.Pass(t, os.WriteFile(filepath.Join(folder, indexName), []byte(index), 0o666))
		_, err := safetensors.Open(folder)
		wantError(t, err, indexName, want)
		unread := index == mapping("sub") || errors.Is(err, os.ErrNotExist)
		if errors.Is(err, safetensors.ErrMalformed) == unread {
			t.Errorf("%v wraps ErrMalformed: %t", err, unread)
		}
	}
	must.Pass(t, os.WriteFile(filepath.Join(folder, indexName), []byte(`{"weight_map":{"v":"two","w":"one","extra":"two"}}`), 0o666))
	if info, _ := open(t, folder).Lookup("extra"); filepath.Base(info.File) != "two" {
		t.Errorf("the index chose two, and we %q", info.File)
	}
}

func FuzzIndex(f *testing.F) {
	root := f.TempDir()
	folder, file := filepath.Join(root, "m"), encode(rawBytes("w", noise(1)))
	if err := errors.Join(os.Mkdir(folder, 0o777), os.WriteFile(filepath.Join(folder, "in"), file, 0o666), os.WriteFile(filepath.Join(root, "out"), file, 0o666)); err != nil {
		f.Fatal(err)
	}
	for _, name := range []string{"in", "./x/../in", "../out", `..\\out`} {
		f.Add([]byte("\ufeff" + `{"metadata":{"total_size":1},"weight_map":{"w":"` + name + `"}}`))
	}
	f.Fuzz(func(t *testing.T, index []byte) {
		must.Pass(t, os.WriteFile(filepath.Join(folder, indexName), index, 0o666))
		m, err := safetensors.Open(folder)
		if err != nil {
			wantError(t, err, indexName)
			return
		}
		defer m.Close()
		if info, _ := m.Lookup("w"); m.Len() != 1 || !strings.EqualFold(info.File, filepath.Join(folder, "in")) {
			t.Fatalf("read %+v", info)
		}
	})
}
