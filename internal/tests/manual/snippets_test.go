package manual

import (
	"errors"
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/gpumem/gpumem/internal/testutil/manual"
)

// A Go block is a whole file, whole functions, or a fragment of a function that returns an error. Only a fragment may
// leave a variable unused. What a block uses and does not declare is in testdata/common.txt or testdata/PAGE.txt.
func TestGoBlocksCompile(t *testing.T) {
	a, blocks := loadAPI(t), 0
	for _, page := range manual.Pages(t) {
		preamble := readPreamble(t, "common") + readPreamble(t, strings.TrimSuffix(path.Base(page.Path), ".md"))
		for _, block := range page.Blocks {
			if block.Language == "go" {
				blocks++
			}
			for _, fault := range a.checkBlock(block, preamble) {
				t.Error(fault)
			}
		}
	}
	if blocks == 0 {
		t.Error("found no Go block")
	}
}

func TestTheREADMEsProgramPrintsWhatItSays(t *testing.T) {
	if testing.Short() {
		t.Skip("-short links no program")
	}
	blocks := manual.Read(t, "README.md").Blocks
	i := slices.IndexFunc(blocks, func(b manual.Piece) bool { return b.Language == "go" })
	if i < 0 || i+1 == len(blocks) {
		t.Fatal("want a Go block, and then a block with its output")
	}
	file := filepath.Join(t.TempDir(), "main.go")
	if err := os.WriteFile(file, []byte(blocks[i].Text), 0o600); err != nil {
		t.Fatal(err)
	}
	t.Setenv("GPUMEM_DEVICE", "host")
	if got := string(runGo(t, "run", file)); got != blocks[i+1].Text {
		t.Errorf("%s: the program prints\n%s", blocks[i+1].Place(), got)
	}
}

func TestBadGoBlocksAreFound(t *testing.T) {
	a := loadAPI(t)
	for _, c := range []struct{ language, code, want string }{
		{"go", "b, err := s.Alloc(1)\nb.Release()", "page.md:3: b.Release undefined"},
		{"go", `b, err := s.Alloc("1")`, "page.md:2: cannot use"},
		{"go", "b := s.Alloc(1)", "page.md:2: assignment mismatch"},
		{"go", "s.Sync(nobody)", "page.md:2: undefined: nobody"},
		{"go", "s.Close()\n...", "page.md:3: expected"},
		{"go", "func f() {\n\tx := 1\n}", "page.md:3: declared and not used"},
		{"go", "package main\n\nfunc main() { gpumem.Open(``) }", "page.md:4: undefined: gpumem"},
		{"go", "package main\n\nimport `os`\n\nfunc main() {}", `page.md:4: "os" imported and not used`},
		{"text", "b, err := s.Alloc(1)", "page.md:2: this looks like Go"},
		{"golang", "s.Close()", `page.md:2: no test knows the language "golang"`},
	} {
		page := manual.Parse("page.md", "```"+c.language+"\n"+c.code+"\n```\n")
		manual.Expect(t, a.checkBlock(page.Blocks[0], "var s *gpumem.Stream\n"), c.want)
	}
}

func readPreamble(t *testing.T, name string) string {
	declarations, err := os.ReadFile(filepath.Join("testdata", name+".txt"))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		t.Fatal(err)
	}
	return fmt.Sprintf("//line internal/tests/manual/testdata/%s.txt:1\n%s\n", name, declarations)
}

var (
	languages   = []string{"go", "python", "c", "sh", "json", "csv", "text", ""}
	looksLikeGo = regexp.MustCompile(`(?m) := |\berr = |^\s*(defer|func|package) `)
	isFile      = regexp.MustCompile(`(?m)^package `)
	isFunctions = regexp.MustCompile(`^(//.*\n)*(func|type) `)
)

func (a *api) checkBlock(block manual.Piece, preamble string) (faults []string) {
	switch {
	case !slices.Contains(languages, block.Language):
		return []string{fmt.Sprintf("%s: no test knows the language %q", block.Place(), block.Language)}
	case block.Language != "go" && looksLikeGo.MatchString(block.Text):
		return []string{block.Place() + ": this looks like Go, so mark it as go"}
	case block.Language != "go":
		return nil
	}

	source := "//line " + block.Place() + "\n" + block.Text
	var excused []string
	if !isFile.MatchString(block.Text) {
		excused = append(excused, "imported and not used")
		if !isFunctions.MatchString(block.Text) {
			excused = append(excused, "declared and not used")
			source = "func _() error {\n" + source + "return nil\n}\n"
		}
		source = "package snippet\n" + a.imports() + preamble + source
	}

	positions := token.NewFileSet()
	file, err := parser.ParseFile(positions, "snippet.go", source, parser.SkipObjectResolution)
	if err != nil {
		return []string{err.Error()}
	}
	config := types.Config{Importer: a, Error: func(err error) {
		if !slices.ContainsFunc(excused, func(text string) bool { return strings.Contains(err.Error(), text) }) {
			faults = append(faults, err.Error())
		}
	}}
	_, _ = config.Check("snippet", positions, []*ast.File{file}, nil) // Error has had them all.
	return faults
}

func (a *api) imports() string {
	var lines strings.Builder
	for _, p := range a.byName {
		fmt.Fprintf(&lines, "import %q\n", p.Path())
	}
	return lines.String()
}
