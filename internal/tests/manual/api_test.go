package manual

import (
	"bytes"
	"encoding/json"
	"fmt"
	"go/importer"
	"go/token"
	"go/types"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/gpumem/gpumem/internal/testutil/manual"
)

const module = "github.com/gpumem/gpumem"

// The packages besides ours that the manual may use without importing them.
var others = []string{
	"bytes", "context", "errors", "fmt", "io", "io/fs", "log", "log/slog", "net/http", "os", "runtime", "strings", "sync",
	"testing", "time", "github.com/prometheus/client_golang/prometheus",
}

// api is the compiler's view of the packages that the manual may name.
type api struct {
	types.Importer
	ours   []*types.Package
	byName map[string]*types.Package
}

var loaded *api

func loadAPI(t *testing.T) *api {
	t.Helper()
	if loaded != nil {
		return loaded
	}
	ours := publicPackages(t)
	exports := map[string]string{}
	listing := runGo(t, append(append([]string{"list", "-export", "-deps", "-json=ImportPath,Export"}, ours...), others...)...)
	for list := json.NewDecoder(bytes.NewReader(listing)); list.More(); {
		var p struct{ ImportPath, Export string }
		if err := list.Decode(&p); err != nil {
			t.Fatal(err)
		}
		exports[p.ImportPath] = p.Export
	}
	a := &api{byName: map[string]*types.Package{}}
	a.Importer = importer.ForCompiler(token.NewFileSet(), "gc", func(path string) (io.ReadCloser, error) {
		if exports[path] == "" || strings.Contains(path, "/internal/") {
			return nil, fmt.Errorf("%s is not among the packages that the manual may use", path)
		}
		return os.Open(exports[path])
	})
	for i, path := range append(ours, others...) {
		p, err := a.Import(path)
		if err != nil {
			t.Fatal(err)
		}
		if a.byName[p.Name()] = p; i < len(ours) {
			a.ours = append(a.ours, p)
		}
	}
	loaded = a
	return a
}

// publicPackages are those whose API is recorded. Reading their folders makes the test cache notice a change.
func publicPackages(t *testing.T) (paths []string) {
	records, err := os.ReadDir(filepath.Join(manual.Root(t), "api"))
	if err != nil {
		t.Fatal(err)
	}
	for _, record := range records {
		if filepath.Ext(record.Name()) != ".txt" {
			continue // the C library's
		}
		folder := "/" + strings.TrimSuffix(record.Name(), ".txt")
		if folder == "/gpumem" {
			folder = ""
		}
		if _, err := os.ReadDir(manual.Root(t) + folder); err != nil {
			t.Fatal(err)
		}
		paths = append(paths, module+folder)
	}
	return paths
}

func runGo(t *testing.T, args ...string) []byte {
	t.Helper()
	if _, err := exec.LookPath("go"); err != nil {
		t.Skip("there is no go command")
	}
	var stderr bytes.Buffer
	cmd := exec.CommandContext(t.Context(), "go", args...)
	cmd.Dir, cmd.Stderr = manual.Root(t), &stderr
	output, err := cmd.Output()
	if err != nil {
		t.Fatalf("go %s: %v\n%s", args[0], err, &stderr)
	}
	return output
}
