package python_test

import (
	"bytes"
	"encoding/json"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/gpumem/gpumem/internal/testutil/manual"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
)

func TestTheManualsPython(t *testing.T) {
	readSources()
	for _, fault := range checkPython(t, manual.Pages(t)...) {
		t.Error(fault)
	}
}

func TestBadPythonIsFound(t *testing.T) {
	page := manual.Parse("page.md", strings.ReplaceAll(`~python
with gpumem.attach("path") as shared:
    channel = shared.open_channel()
gpumem.connect("path")
~
~python
channel.wait(stream, seconds=1)
shared["x"].as_words()
shared.take(["x"])["x"].shape
from gpumem import Lease
~
~python
if
~
~python
gpumem.cupy.install(size=1)
gpumem.cupy.pool().shrink()
~`, "~", "```"))
	manual.Expect(t, checkPython(t, page), "page.md:4: gpumem has no connect", "page.md:7: got an unexpected keyword argument 'seconds'",
		"page.md:8: Tensor has no as_words", "page.md:10: gpumem has no Lease", "page.md:13: invalid syntax",
		"page.md:16: got an unexpected keyword argument 'size'", "page.md:17: Pool has no shrink")
}

func checkPython(t *testing.T, pages ...manual.Page) []string {
	var blocks []manual.Piece
	for _, page := range pages {
		for _, block := range page.Blocks {
			if block.Language == "python" {
				blocks = append(blocks, block)
			}
		}
	}
	if len(blocks) == 0 {
		t.Fatal("found no Python block")
	}
	cmd := exec.CommandContext(t.Context(), testdev.Python(t), "-B", "tests/check_manual.py")
	cmd.Env, cmd.Stdin, cmd.Stderr = append(os.Environ(), "PYTHONPATH=src"), bytes.NewReader(must.Get(json.Marshal(blocks))), os.Stderr
	output, err := cmd.Output()
	if err != nil {
		t.Fatal(err)
	}
	return strings.FieldsFunc(string(output), func(r rune) bool { return r == '\n' })
}
