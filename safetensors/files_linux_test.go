package safetensors_test

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testkit"
	"github.com/gpumem/gpumem/safetensors"
)

func limit(t *testing.T, resource int, value uint64) (restore func()) {
	var old syscall.Rlimit
	must.Pass(t, syscall.Getrlimit(resource, &old))
	must.Pass(t, syscall.Setrlimit(resource, &syscall.Rlimit{Cur: value, Max: old.Max}))
	return func() { must.Pass(t, syscall.Setrlimit(resource, &old)) }
}

func TestManyShardsNeedFewDescriptors(t *testing.T) {
	s, a := newStream(t)
	files, weights := map[string][]byte{}, map[string]string{}
	for i := range 500 {
		name := fmt.Sprint(i)
		files[name], weights[name] = encode(rawBytes(name, []byte(name))), name
	}
	files[indexName] = must.Get(json.Marshal(map[string]any{"weight_map": weights}))
	folder := folderOf(t, files)
	digestsOf(t, s, a, must.Get(read(files["0"]))) // the device opens what it needs
	before := testkit.Descriptors(t)
	defer limit(t, syscall.RLIMIT_NOFILE, uint64(before+32))()
	t.Chdir(folder)
	m := open(t, ".")
	t.Chdir(t.TempDir())
	tensors := must.Get(m.Load(t.Context(), s, a))
	defer tensors.Free()
	for name := range weights {
		if got := download(t, s, tensors[name]); string(got) != name {
			t.Fatalf("%s holds %q", name, got)
		}
	}
	must.Pass(t, os.Rename(filepath.Join(folder, "8"), filepath.Join(folder, "7")))
	_, err := m.Load(t.Context(), s, a, safetensors.WithNames("7"))
	wantError(t, err, "./7: the file has changed")
	m.Close()
	const heldByChdir = 2
	if after := testkit.Descriptors(t); after > before+heldByChdir {
		t.Errorf("descriptors went from %d to %d", before, after)
	}
}

func TestAPipeIsRefusedWithoutWaiting(t *testing.T) {
	s, _ := newStream(t)
	pipe := filepath.Join(t.TempDir(), "pipe")
	must.Pass(t, syscall.Mkfifo(pipe, 0o600))
	_, err := safetensors.Open(pipe)
	wantError(t, err, "regular file")
	wantError(t, safetensors.Save(t.Context(), s, pipe, nil), "use Write")
}

func TestAFailedWriteLeavesTheOldFile(t *testing.T) {
	s, a := newStream(t)
	tensors := safetensors.Tensors{"w": must.Get(a.NewTensor(s, dtype.Uint8, 4<<20))}
	defer tensors.Free()
	download(t, s, tensors["w"]) // the host device's memory is a file too
	folder := folderOf(t, map[string][]byte{"w": []byte("old")})
	restore := limit(t, syscall.RLIMIT_FSIZE, 2<<20)
	err := safetensors.Save(t.Context(), s, filepath.Join(folder, "w"), tensors)
	restore()
	wantError(t, err, "too large")
	if !bytes.Equal(must.Get(os.ReadFile(filepath.Join(folder, "w"))), []byte("old")) || len(must.Get(os.ReadDir(folder))) != 1 {
		t.Error("the old file is not all that is left")
	}
}

func TestSaveKeepsTheModeAndFollowsLinks(t *testing.T) {
	s, _ := newStream(t)
	defer syscall.Umask(syscall.Umask(0o027))
	folder := folderOf(t, map[string][]byte{"real/old": nil, "real/deep/x": nil})
	at := func(name string) string { return filepath.Join(folder, name) }
	must.Pass(t, os.Chmod(at("real/old"), 0o606))
	symlink(t, "real/deep", at("shortcut"))
	symlink(t, "../old", at("real/deep/link"))
	symlink(t, "real/new", at("dangling"))
	symlink(t, "loop", at("loop"))
	for link, want := range map[string]os.FileMode{"shortcut/link": 0o606, "dangling": 0o640} {
		must.Pass(t, safetensors.Save(t.Context(), s, at(link), nil))
		must.Get(os.Readlink(at(link)))
		if mode := must.Get(os.Stat(at(link))).Mode(); mode != want || open(t, at(link)).Len() != 0 {
			t.Errorf("%s leads to the mode %v, want %v", link, mode, want)
		}
	}
	wantError(t, safetensors.Save(t.Context(), s, at("loop"), nil), "symbolic links")
}

func TestAMissingPathIsShownWithoutWhatMayBeAURLsSecrets(t *testing.T) {
	t.Chdir(folderOf(t, map[string][]byte{"me@home?/a@b?c": encode(rawBytes("a", nil)), "me@home?/bad@b?c": noise(3)}))
	open(t, "me@home?/a@b?c")
	for path, shown := range map[string]string{
		"https://me:hush@host/m?sig=hush": "…@host/m?…",
		"host/m?sig=hush":                 "host/m?…",
		"me:hush/hush@hush@host/m":        "…@host/m",
		"me:hush?hush@host/m":             "…",
		"host/m?user=a@b&sig=hush":        "…",
		"me@home?/host/m?sig=hush":        "me@home?/host/m?…",
		"me@home?/absent":                 "me@home?/absent",
	} {
		_, err := safetensors.Open(path)
		if wantError(t, err, "open "+shown+": no such file"); !errors.Is(err, os.ErrNotExist) {
			t.Errorf("%v is not ErrNotExist", err)
		}
	}
	_, err := safetensors.Open("me@home?/bad@b?c")
	wantError(t, err, "open me@home?/bad@b?c: ")
}
