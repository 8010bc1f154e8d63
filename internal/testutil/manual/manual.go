// Package manual reads README.md and docs/ for the tests that hold them to the code. Those of internal/tests/manual
// check the Go blocks, the names in prose and the links. Those of cmd/gpumem check the command lines, those of python
// the Python blocks, and those of internal/tests/layers the table of layers.
package manual

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"unicode"

	"github.com/yuin/goldmark"
	"github.com/yuin/goldmark/ast"
	"github.com/yuin/goldmark/extension"
	tables "github.com/yuin/goldmark/extension/ast"
	"github.com/yuin/goldmark/text"
)

// Page is what can be checked in one Markdown file.
type Page struct {
	Path    string // from the module's root, with slashes
	Blocks  []Piece
	Spans   []Piece // in backticks
	Links   []Piece // the destinations of links and images
	Anchors map[string]bool
}

// Piece is some text of a page.
type Piece struct {
	Page     string
	Line     int
	Text     string
	Language string // of a fenced block
	Column   string // the heading of a span's column, in a table
}

// Place is the page and the line, as compilers print them.
func (p Piece) Place() string { return fmt.Sprintf("%s:%d", p.Page, p.Line) }

// Root is the module's folder.
func Root(tb testing.TB) string {
	tb.Helper()
	dir, err := os.Getwd()
	if err != nil {
		tb.Fatal(err)
	}
	for ; dir != filepath.Dir(dir); dir = filepath.Dir(dir) {
		if _, err := os.Stat(filepath.Join(dir, "go.mod")); err == nil {
			return dir
		}
	}
	tb.Fatal("no go.mod is above the test's folder")
	return ""
}

// Pages reads the README and then each page of docs.
func Pages(tb testing.TB) []Page {
	tb.Helper()
	names, err := filepath.Glob(filepath.Join(Root(tb), "docs", "*.md"))
	if err != nil || len(names) == 0 {
		tb.Fatalf("found no page in docs: %v", err)
	}
	pages := []Page{Read(tb, "README.md")}
	for _, name := range names {
		pages = append(pages, Read(tb, "docs/"+filepath.Base(name)))
	}
	return pages
}

// Read reads the page at a path from the module's root.
func Read(tb testing.TB, path string) Page {
	tb.Helper()
	source, err := os.ReadFile(filepath.Join(Root(tb), path))
	if err != nil {
		tb.Fatal(err)
	}
	return Parse(path, string(source))
}

// Parse reads Markdown with tables.
func Parse(path, markdown string) Page {
	source := []byte(strings.ReplaceAll(markdown, "\r\n", "\n"))
	page := Page{Path: path, Anchors: map[string]bool{}}
	piece := func(n ast.Node, text string) Piece {
		return Piece{Page: path, Line: 1 + bytes.Count(source[:start(n)], []byte("\n")), Text: text}
	}
	document := goldmark.New(goldmark.WithExtensions(extension.Table)).Parser().Parse(text.NewReader(source))
	for _, n := range descendants(document) {
		switch n := n.(type) {
		case *ast.FencedCodeBlock:
			block := piece(n, string(n.Lines().Value(source)))
			block.Language = string(n.Language(source))
			page.Blocks = append(page.Blocks, block)
		case *ast.CodeBlock:
			page.Blocks = append(page.Blocks, piece(n, string(n.Lines().Value(source))))
		case *ast.CodeSpan:
			span := piece(n, plain(n, source))
			span.Column = column(n, source)
			page.Spans = append(page.Spans, span)
		case *ast.Link:
			page.Links = append(page.Links, piece(n, string(n.Destination)))
		case *ast.Image:
			page.Links = append(page.Links, piece(n, string(n.Destination)))
		case *ast.Heading:
			page.addAnchor(plain(n, source))
		}
	}
	return page
}

// addAnchor names a heading as GitHub does.
func (p Page) addAnchor(heading string) {
	base := strings.Map(func(r rune) rune {
		switch {
		case r == ' ' || r == '-':
			return '-'
		case r == '_' || unicode.IsLetter(r) || unicode.IsDigit(r):
			return unicode.ToLower(r)
		}
		return -1
	}, heading)
	anchor := base
	for n := 1; p.Anchors[anchor]; n++ {
		anchor = fmt.Sprintf("%s-%d", base, n)
	}
	p.Anchors[anchor] = true
}

func descendants(n ast.Node) (all []ast.Node) {
	for child := n.FirstChild(); child != nil; child = child.NextSibling() {
		all = append(append(all, child), descendants(child)...)
	}
	return all
}

func plain(n ast.Node, source []byte) string {
	var out strings.Builder
	for _, d := range descendants(n) {
		if t, ok := d.(*ast.Text); ok {
			out.Write(t.Segment.Value(source))
		}
	}
	return strings.ReplaceAll(out.String(), "\n", " ")
}

// start is the offset of a node's first text.
func start(n ast.Node) int {
	if n.Type() == ast.TypeBlock && n.Lines().Len() > 0 {
		return n.Lines().At(0).Start
	}
	for _, d := range descendants(n) {
		if t, ok := d.(*ast.Text); ok {
			return t.Segment.Start
		}
	}
	return max(n.Pos(), 0)
}

func column(n ast.Node, source []byte) string {
	for n != nil && n.Kind() != tables.KindTableCell {
		n = n.Parent()
	}
	if n == nil {
		return ""
	}
	heading := n.Parent().Parent().FirstChild().FirstChild()
	for ; n.PreviousSibling() != nil; n = n.PreviousSibling() {
		heading = heading.NextSibling()
	}
	return plain(heading, source)
}

// Expect checks a check: it fails the test unless there is one fault for each wanted text, which it contains.
func Expect(tb testing.TB, faults []string, want ...string) {
	tb.Helper()
	matches := len(faults) == len(want)
	for i := 0; matches && i < len(want); i++ {
		matches = strings.Contains(faults[i], want[i])
	}
	if !matches {
		tb.Errorf("got these faults:\n%s\nwant these:\n%s", strings.Join(faults, "\n"), strings.Join(want, "\n"))
	}
}
