package released

import (
	"bytes"
	"fmt"
	"go/doc"
	"go/parser"
	"go/token"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/gpumem/gpumem/internal/testutil/manual"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
)

// These check their own results, and print this when they are right.
var oldPrograms = map[string]string{
	"quickstart": "0.5, 0.5, 0.5", "service": "requests correctly", "batching": "requests correctly", "turns": "with their weights intact",
	"tensorparallel": "rank 0 of 1: all 512 values are right", "worker": "batch 7 is right", "cublas": "",
}

func TestTheReleasesProgramsRunOnThisTree(t *testing.T) {
	source, b := oldSource(t), bundle{folder: t.TempDir()}
	t.Setenv("GPUMEM_DEVICE", "host")
	t.Setenv("PYTHONPATH", must.Get(filepath.Abs(filepath.Join(root, "python", "src"))))
	for name := range oldPrograms {
		for _, file := range glob(source, "examples", name, "*.*") {
			if !strings.HasSuffix(file, "_test.go") {
				b.addFile(name, filepath.Base(file), must.Get(os.ReadFile(file)))
			}
		}
		b.addFunction(name, "Main")
	}
	readme := manual.Parse("README.md", string(must.Get(os.ReadFile(filepath.Join(source, "README.md"))))).Blocks
	readme = readme[slices.IndexFunc(readme, func(b manual.Piece) bool { return b.Language == "go" }):]
	b.addFile("readme", "main.go", []byte(readme[0].Text))
	b.addFunction("readme", "Main")

	examples := map[string]example{"readme.Main": {source, readme[1].Text, false}}
	for _, file := range slices.Concat(glob(source, "example*_test.go"), glob(source, "*", "example*_test.go"), glob(source, "gpumemtest", "rig_test.go")) {
		syntax := must.Get(parser.ParseFile(token.NewFileSet(), file, nil, parser.ParseComments))
		b.addFile(syntax.Name.Name, strings.Replace(filepath.Base(file), "_test", "", 1), must.Get(os.ReadFile(file)))
		for _, e := range doc.Examples(syntax) {
			if name := b.addFunction(syntax.Name.Name, "Example"+e.Name); e.Output != "" {
				examples[name] = example{filepath.Dir(file), e.Output, e.Unordered}
			}
		}
	}
	if len(examples) != 53 {
		t.Errorf("found %d examples with an output, and the release has 53", len(examples))
	}

	binary := b.build(t)
	for name, e := range examples {
		if got := testdev.Run(t, "env", "-C", e.folder, binary, name); got.ExitCode != 0 || !slices.Equal(e.lines(got.Stdout), e.lines(e.output)) {
			t.Errorf("%s gave %+v\nwant %s", name, got, e.output)
		}
	}
	for name, want := range oldPrograms {
		if want == "" { // It needs a GPU, so compiling has to do.
			continue
		}
		t.Run(name, func(t *testing.T) {
			if name == "worker" {
				testdev.Python(t, "torch")
			}
			if got := testdev.Run(t, binary, name+".Main"); got.ExitCode != 0 || !strings.Contains(got.Stdout, want) {
				t.Errorf("got %+v, want %q", got, want)
			}
		})
	}
}

// example is a function that prints output when it is run in folder.
type example struct {
	folder, output string
	unordered      bool
}

func (e example) lines(output string) []string {
	lines := strings.Split(strings.TrimSpace(output), "\n")
	if e.unordered {
		slices.Sort(lines)
	}
	return lines
}

func glob(parts ...string) []string { return must.Get(filepath.Glob(filepath.Join(parts...))) }

// bundle makes one binary of many programs, since linking each would take most of a minute. Its argument names the
// function to run.
type bundle struct {
	folder         string
	imports, calls []string
}

func (b *bundle) addFile(pkg, name string, text []byte) {
	text = bytes.Replace(text, []byte("package main\n"), []byte("package "+pkg+"\n"), 1)
	text = bytes.Replace(text, []byte("\nfunc main()"), []byte("\nfunc Main()"), 1)
	must.Do(os.MkdirAll(filepath.Join(b.folder, pkg), 0o700))
	must.Do(os.WriteFile(filepath.Join(b.folder, pkg, name), text, 0o600))
}

func (b *bundle) addFunction(pkg, function string) (name string) {
	if line := fmt.Sprintf("import %q\n", "old/"+pkg); !slices.Contains(b.imports, line) {
		b.imports = append(b.imports, line)
	}
	name = pkg + "." + function
	b.calls = append(b.calls, fmt.Sprintf("%q: %[1]s,\n", name))
	return name
}

// build uses a module of its own, which like a user's cannot import this tree's internal packages.
func (b *bundle) build(t *testing.T) (binary string) {
	for name, text := range map[string]string{
		"go.mod":  "module old\ngo 1.26\n",
		"main.go": fmt.Sprintf("package main\nimport \"os\"\n%sfunc main() { map[string]func(){\n%s}[os.Args[1]]() }\n", strings.Join(b.imports, ""), strings.Join(b.calls, "")),
	} {
		must.Do(os.WriteFile(filepath.Join(b.folder, name), []byte(text), 0o600))
	}
	for _, args := range [][]string{{"work", "init", ".", must.Get(filepath.Abs(root))}, {"build", "-buildvcs=false", "-ldflags=-w", "-o", "programs", "."}} {
		cmd := exec.CommandContext(t.Context(), "go", args...)
		cmd.Dir, cmd.Env = b.folder, append(os.Environ(), "GOWORK="+filepath.Join(b.folder, "go.work"))
		mustRun(t, cmd)
	}
	return filepath.Join(b.folder, "programs")
}
