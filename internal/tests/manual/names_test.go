package manual

import (
	"fmt"
	"go/ast"
	"go/parser"
	"go/types"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/gpumem/gpumem/internal/testutil/manual"
)

// Table columns with these headings hold other projects' names.
var foreignColumns = []string{"TensorRT-LLM", "RMM", "PyTorch"}

// Whatever is in backticks and reads as an exported Go name must be one, or be listed in testdata/foreign.txt.
func TestNamesInProseExist(t *testing.T) {
	index := newIndex(t)
	for _, page := range manual.Pages(t) {
		for _, fault := range index.check(page) {
			t.Error(fault)
		}
	}
}

func TestBadNamesAreFound(t *testing.T) {
	index := newIndex(t)
	for _, name := range []string{
		"gpumem.Shut", "share.Open", "Stream.Trim", "gpumem.Stream.Trim", "Tank.Alloc", "WithNothing(n)", "s.Drain(ctx)",
		"Stats().Nothing", "*trace.Nothing", "io.Nothing", "group.Join(ctx, group.WithNothing())", "gpumem.Need{Length: n}",
	} {
		manual.Expect(t, index.check(manual.Parse("page.md", "A line,\nand `"+name+"`.")), "page.md:2: `"+name+"`")
	}
	manual.Expect(t, index.check(manual.Parse("page.md", "| RMM | gpumem |\n|---|---|\n| `Theirs` | `Ours` |")), "page.md:3: `Ours`")
	manual.Expect(t, index.check(manual.Parse("page.md", "`Stream.Sync`, `dev.Stats().Staging`, `io.ReaderAt`, `go.mod` and `RANK`")))
}

// index finds our exported names, members included, by their last part.
type index struct {
	*api
	named   map[string][]types.Object
	foreign []string
}

func newIndex(t *testing.T) index {
	x := index{api: loadAPI(t), named: map[string][]types.Object{}}
	for _, p := range x.ours {
		for _, name := range p.Scope().Names() {
			if o := p.Scope().Lookup(name); o.Exported() {
				x.add(o)
			}
		}
	}
	list, err := os.ReadFile("testdata/foreign.txt")
	if err != nil {
		t.Fatal(err)
	}
	x.foreign = strings.Fields(regexp.MustCompile(`#.*`).ReplaceAllString(string(list), ""))

	for module, file := range map[string]string{"gpumem.": "__init__.py", "gpumem.torch.": "torch.py"} {
		source, err := os.ReadFile(filepath.Join(manual.Root(t), "python/src/gpumem", file))
		if err != nil {
			t.Fatal(err)
		}
		exported := regexp.MustCompile(`__all__ = \[[^\]]*`).Find(source)
		for _, name := range regexp.MustCompile(`"(\w+)"`).FindAllSubmatch(exported, -1) {
			x.foreign = append(x.foreign, string(name[1]), module+string(name[1]))
		}
	}
	return x
}

func (x index) add(o types.Object) {
	members := []types.Object{o}
	if named, ok := o.Type().(*types.Named); ok && named.Obj() == o {
		for method := range named.Methods() {
			members = append(members, method)
		}
		switch inside := named.Underlying().(type) {
		case *types.Struct:
			for field := range inside.Fields() {
				members = append(members, field)
			}
		case *types.Interface:
			for method := range inside.Methods() {
				members = append(members, method)
			}
		}
	}
	for _, member := range members {
		x.named[member.Name()] = append(x.named[member.Name()], member)
	}
}

func (x index) check(page manual.Page) (faults []string) {
	for _, span := range page.Spans {
		if slices.Contains(foreignColumns, span.Column) || slices.Contains(x.foreign, span.Text) {
			continue
		}
		expression, err := parser.ParseExpr(span.Text)
		if _, isPath := expression.(*ast.BinaryExpr); err != nil || isPath && strings.Contains(span.Text, "/") {
			continue
		}
		if missing := x.firstMissing(expression); missing != "" {
			faults = append(faults, fmt.Sprintf("%s: `%s`: the API has no %s", span.Place(), span.Text, missing))
		}
	}
	return faults
}

func (x index) firstMissing(expression ast.Expr) string {
	selected := map[*ast.Ident]bool{} // judged with their selectors
	for n := range ast.Preorder(expression) {
		switch n := n.(type) {
		case *ast.SelectorExpr:
			selected[n.Sel] = true
			if n.Sel.IsExported() && x.resolve(n) == nil {
				return types.ExprString(n)
			}
		case *ast.Ident:
			// Names in capitals alone are mostly environment variables and C's constants.
			if !selected[n] && n.IsExported() && n.Name != strings.ToUpper(n.Name) && x.resolve(n) == nil {
				return n.Name
			}
		}
	}
	return ""
}

// resolve gives all that a name could mean. After a variable, whose type prose does not give, any member will do.
func (x index) resolve(e ast.Expr) (meanings []types.Object) {
	switch e := e.(type) {
	case *ast.Ident:
		if e.IsExported() {
			return x.named[e.Name]
		}
	case *ast.CallExpr:
		return x.resolve(e.Fun)
	case *ast.SelectorExpr:
		if owner, ok := e.X.(*ast.Ident); ok && !owner.IsExported() {
			if x.byName[owner.Name] == nil {
				return x.named[e.Sel.Name]
			}
			if o := x.byName[owner.Name].Scope().Lookup(e.Sel.Name); o != nil {
				return []types.Object{o}
			}
		}
		for _, owner := range x.resolve(e.X) {
			t := owner.Type()
			if signature, ok := t.(*types.Signature); ok && signature.Results().Len() > 0 {
				t = signature.Results().At(0).Type()
			}
			if member, _, _ := types.LookupFieldOrMethod(t, true, nil, e.Sel.Name); member != nil {
				meanings = append(meanings, member)
			}
		}
	}
	return meanings
}
