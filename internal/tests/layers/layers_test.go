package layers

import (
	"fmt"
	"go/parser"
	"go/token"
	"io/fs"
	"maps"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/gpumem/gpumem/internal/testutil/manual"
)

const module = "github.com/gpumem/gpumem"

var knowCABI = []string{
	"internal/sys/ffi", "internal/driver/cuda", "internal/driver/cuda/cu", "internal/measure/plain", "internal/ranks/libnccl",
	"hostmap/internal/gdr", "dlpack", "cabi", "internal/testutil/standin", "examples/cublas", "examples/onnx",
}

// onlyFor has the imports that few packages may have.
var onlyFor = map[string][]string{
	"internal/sys/ffi":             knowCABI,
	"internal/driver/cuda/cu":      knowCABI,
	"github.com/ebitengine/purego": knowCABI,
	"internal/driver/cuda":         {"internal/driver/backends"},
	"internal/driver/host":         {"internal/driver/backends"},
	"C":                            {"cmd/libgpumem", "examples/extension"}, // to export functions from a shared library
}

// imports has each package's imports outside its tests. Ours go by their folders, and the root is "gpumem".
type imports map[string][]string

// design is the packages in the order of the two tables.
type design struct{ product, testSupport []string }

func TestImportsFollowTheLayers(t *testing.T) {
	var d design
	for _, span := range manual.Read(t, "docs/design.md").Spans {
		switch span.Column {
		case "Packages":
			d.product = append(d.product, span.Text)
		case "Packages for tests":
			d.testSupport = append(d.testSupport, span.Text)
		}
	}
	for _, fault := range d.check(readImports(t)) {
		t.Error(fault)
	}
}

func TestTheRootLinksNothingOfTheCommandsOrObserves(t *testing.T) {
	if _, err := exec.LookPath("go"); err != nil {
		t.Skip("there is no go command")
	}
	unwanted := regexp.MustCompile(`prometheus|pprof|^regexp$|^math/big$|^net/http$`)
	for _, system := range []string{"linux", "darwin", "windows"} {
		cmd := exec.CommandContext(t.Context(), "go", "list", "-deps", module)
		cmd.Env, cmd.Stderr = append(os.Environ(), "GOOS="+system, "CGO_ENABLED=0"), os.Stderr
		output, err := cmd.Output()
		if err != nil {
			t.Fatal(err)
		}
		for dependency := range strings.FieldsSeq(string(output)) {
			inRuntime := strings.HasPrefix(dependency, "internal/runtime/") // Every program has these.
			if !inRuntime && unwanted.MatchString(dependency) {
				t.Errorf("on %s the root package depends on %s", system, dependency)
			}
		}
	}
}

func TestSafetensorsDoesNotLinkHTTP(t *testing.T) {
	all := readImports(t)
	seen := map[string]bool{}
	for left := []string{"safetensors"}; len(left) > 0; left = left[1:] {
		if !seen[left[0]] {
			seen[left[0]], left = true, append(left, all[left[0]]...)
		}
	}
	if seen["net/http"] || !seen["internal/transfer"] {
		t.Errorf("safetensors reaches %v", slices.Sorted(maps.Keys(seen)))
	}
}

func TestViolationsAreFound(t *testing.T) {
	d := design{product: []string{"examples/*", "share", "gpumem", "internal/sys/ffi"}, testSupport: []string{"internal/testutil/testdev"}}
	for _, c := range []struct{ from, to, want string }{
		{"gpumem", "share", "gpumem imports share, which is not below it"},
		{"internal/new", "os", "internal/new is in neither table"},
		{"share", "internal/sys/ffi", "share imports internal/sys/ffi, which is only for"},
		{"share", "github.com/ebitengine/purego/objc", "purego/objc, which is only for"},
		{"share", "C", "share imports C, which is only for"},
		{"share", "internal/testutil/testdev", "share imports internal/testutil/testdev, which is for tests"},
		{"share", "testing", "share imports testing, which is for tests"},
		{"examples/cublas", "internal/sys/ffi", "which users cannot"},
	} {
		all := imports{"examples/cublas": {"share"}, "share": {"gpumem"}, "gpumem": nil, "internal/sys/ffi": nil, "internal/testutil/testdev": {"share", "testing"}}
		all[c.from] = append(all[c.from], c.to)
		manual.Expect(t, d.check(all), c.want)
	}
	manual.Expect(t, design{product: []string{"gone"}}.check(nil), "lists gone, which does not exist")
}

func (d design) check(all imports) (faults []string) {
	order := slices.Concat(d.testSupport, d.product)
	names := slices.Sorted(maps.Keys(all))
	for _, pattern := range order {
		if !slices.ContainsFunc(names, func(name string) bool { return matches(pattern, name) }) {
			faults = append(faults, fmt.Sprintf("docs/design.md lists %s, which does not exist", pattern))
		}
	}
	for _, from := range names {
		if rank(order, from) < 0 {
			faults = append(faults, from+" is in neither table of layers in docs/design.md")
			continue
		}
		for _, to := range all[from] {
			if why := d.objection(order, from, to); why != "" {
				faults = append(faults, fmt.Sprintf("%s imports %s, which %s", from, to, why))
			}
		}
	}
	return faults
}

func (d design) objection(order []string, from, to string) string {
	restricted := to
	if strings.HasPrefix(to, "github.com/ebitengine/purego/") {
		restricted = "github.com/ebitengine/purego"
	}
	inTests := rank(d.testSupport, from) >= 0
	if allowed, ok := onlyFor[restricted]; ok && !slices.Contains(allowed, from) {
		return "is only for " + strings.Join(allowed, ", ")
	}
	switch {
	case strings.HasPrefix(from, "examples/") && strings.Contains(to, "internal/"):
		return "users cannot"
	case !inTests && rank(d.testSupport, to) >= 0, !inTests && from != "gpumemtest" && (to == "testing" || to == "gpumemtest"):
		return "is for tests"
	case inTests && rank(order, to) == rank(order, from): // Helpers of one folder may use each other.
	case rank(order, to) >= 0 && rank(order, to) <= rank(order, from):
		return "is not below it"
	}
	return ""
}

func rank(order []string, name string) int {
	return slices.IndexFunc(order, func(pattern string) bool { return matches(pattern, name) })
}

func matches(pattern, name string) bool {
	matched, _ := path.Match(pattern, name) // A bad pattern matches nothing, and is reported for that.
	return matched
}

// readImports reads the files of every system and build tag.
func readImports(t *testing.T) imports {
	all, root := imports{}, manual.Root(t)
	err := fs.WalkDir(os.DirFS(root), ".", func(name string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
			return err
		case entry.IsDir() && name != "." && (entry.Name() == "testdata" || strings.ContainsAny(entry.Name()[:1], "._")):
			return fs.SkipDir
		case entry.IsDir() || path.Ext(name) != ".go":
			return nil
		}
		from := shorten(path.Join(module, path.Dir(name)))
		found := all[from]
		if !strings.HasSuffix(name, "_test.go") {
			file, err := parser.ParseFile(token.NewFileSet(), filepath.Join(root, name), nil, parser.ImportsOnly)
			if err != nil {
				return err
			}
			for _, spec := range file.Imports {
				to, _ := strconv.Unquote(spec.Path.Value) // The parser has checked it.
				found = append(found, shorten(to))
			}
		}
		slices.Sort(found)
		all[from] = slices.Compact(found)
		return nil
	})
	if err != nil {
		t.Fatal(err)
	}
	return all
}

func shorten(importPath string) string {
	if importPath == module {
		return "gpumem"
	}
	return strings.TrimPrefix(importPath, module+"/")
}
