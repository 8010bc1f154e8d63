package safetensors_test

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"math"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/safetensors"
)

// reference runs Python's safetensors, in $GPUMEM_PYTHON or else python3, and gives what it reads in each file.
func reference(t *testing.T, command string, paths ...string) (digests []map[string]digest) {
	python := cmp.Or(os.Getenv("GPUMEM_PYTHON"), "python3")
	if err := exec.Command(python, "-c", "import safetensors.numpy").Run(); err != nil {
		t.Skip("needs Python with safetensors and NumPy")
	}
	cmd := exec.Command(python, append([]string{"testdata/reference.py", command}, paths...)...)
	cmd.Stderr = t.Output()
	out, err := cmd.Output()
	must.Pass(t, err)
	must.Pass(t, json.Unmarshal(out, &digests))
	return digests
}

// mutate makes a small change that often leaves the header valid.
func mutate(random *rand.Rand, header string) string {
	pieces := []string{"", " ", "0", "1", "2", ",", "-", `\`, `"`, "[", "]", "}", ",1", "null", `"x":0,`, `\u0061`, "é"}
	at := random.IntN(len(header) + 1)
	return header[:at] + pieces[random.IntN(len(pieces))] + header[min(at+random.IntN(2), len(header)):]
}

func TestReferenceAgreesOnOddHeaders(t *testing.T) {
	var files [][]byte
	random := rand.New(rand.NewPCG(1, 2))
	for _, c := range oddHeaders {
		files = append(files, fileOf(c.header, noise(c.size)))
		for i := 0; i < 40 && c.refusal == ""; i++ {
			files = append(files, fileOf(mutate(random, c.header), noise(c.size)))
		}
	}
	folder := t.TempDir()
	paths := make([]string, len(files))
	for i, file := range files {
		paths[i] = filepath.Join(folder, fmt.Sprint(i))
		must.Pass(t, os.WriteFile(paths[i], file, 0o666))
	}
	s, a := newStream(t)
	for i, want := range reference(t, "read", paths...) {
		m, err := read(files[i])
		if (err == nil) != (want != nil) {
			if !strings.Contains(fmt.Sprint(err), "its rank is") {
				t.Errorf("%.300q: we say %v, and the reference %v", files[i], err, want)
			}
			continue
		}
		if err != nil {
			continue
		}
		got := digestsOf(t, s, a, m)
		// An empty tensor's extents, which may be too great to load, are compared in the listing.
		for info := range m.All() {
			for dim, extent := range info.Shape {
				if theirs := want[info.Name].Shape; info.Size == 0 && dim < len(theirs) && min(theirs[dim], math.MaxInt) == uint64(extent) {
					got[info.Name].Shape[dim] = theirs[dim]
				}
			}
		}
		if !reflect.DeepEqual(got, want) {
			t.Errorf("%.300q: we read %v, and the reference %v", files[i], got, want)
		}
	}
}

func TestReferenceFilesGoBothWays(t *testing.T) {
	s, a := newStream(t)
	theirs := filepath.Join(t.TempDir(), "theirs.safetensors")
	reference(t, "write", theirs)
	if got := open(t, theirs).Metadata(); !maps.Equal(got, map[string]string{"format": "np", "é\t": `"😀`}) {
		t.Errorf("the metadata reads %q", got)
	}
	originals := append(publicFiles(), theirs, "testdata/every-dtype.safetensors", "testdata/scalar-and-empty.safetensors", "testdata/unaligned.safetensors")
	var copies []string
	for _, path := range originals {
		m, ours := open(t, path), filepath.Join(t.TempDir(), "ours.safetensors")
		tensors := must.Get(m.Load(t.Context(), s, a))
		must.Pass(t, safetensors.Save(t.Context(), s, ours, tensors, safetensors.WithMetadata(m.Metadata())))
		must.Pass(t, tensors.Free())
		copies = append(copies, ours)
	}
	seen := reference(t, "read", slices.Concat(originals, copies)...)
	for i, path := range originals {
		if got := digestsOf(t, s, a, open(t, path)); !reflect.DeepEqual(got, seen[i]) || !reflect.DeepEqual(got, seen[len(originals)+i]) {
			t.Errorf("%s: we read %v; the reference reads %v, and in our copy %v", path, got, seen[i], seen[len(originals)+i])
		}
	}
}

// publicFiles are other projects' files, kept beside the repository.
func publicFiles() []string { return must.Get(filepath.Glob("../../shared/public/*.safetensors")) }

func TestPublicFiles(t *testing.T) {
	if len(publicFiles()) == 0 {
		t.Skip("there are no public files beside the repository")
	}
	s, a := newStream(t)
	for _, path := range publicFiles() {
		m, file := open(t, path), must.Get(os.ReadFile(path))
		tensors := must.Get(m.Load(t.Context(), s, a.Device().Allocator(gpumem.Pinned)))
		for info := range m.All() {
			if !slices.Equal(must.Get(tensors[info.Name].Buffer().Bytes()), file[info.Offset:][:info.Size]) {
				t.Errorf("%s: %s differs from the file", path, info.Name)
			}
		}
		must.Pass(t, tensors.Free())
	}
}
