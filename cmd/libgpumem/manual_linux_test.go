package main

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
)

func testTheManualsProgram(t *testing.T, library string) {
	page := must.Get(os.ReadFile("../../docs/c.md"))
	blocks := regexp.MustCompile("(?s)```c\n(.*?)```\n\n```text\n(.*?)```").FindSubmatch(page)
	source := filepath.Join(t.TempDir(), "program.c")
	must.Do(os.WriteFile(source, blocks[1], 0o600))
	if got := testdev.Run(t, build(t, library, source)); got.ExitCode != 0 || got.Stdout != string(blocks[2]) {
		t.Errorf("got %+v", got)
	}

	// The part on loading goes on from the first program's pool, and that on collectives is another body for main.
	write := func(until, opening, part string) {
		head, _, _ := strings.Cut(string(blocks[1]), until)
		body := regexp.MustCompile("(?s)```c\n(" + part + " .*?)```").FindSubmatch(page)[1]
		must.Do(os.WriteFile(source, fmt.Appendf(nil, "%s%s\n%s}\n", head, opening, body), 0o600))
	}
	write("void *block", "", "gpumem_model")
	program := build(t, library, source)
	t.Run("load", func(t *testing.T) {
		inFolderWithModel(t)
		if got := testdev.Run(t, program); got.ExitCode != 0 || !strings.Contains(got.Stdout, "b: 12 bytes of bfloat16 at 0x") {
			t.Errorf("got %+v", got)
		}
	})
	write("int main", "int main(void) {", "gpumem_group")
	for _, got := range testdev.RunRanks(t, 2, build(t, library, source)) {
		if got != (testdev.Outcome{}) {
			t.Errorf("the collectives gave %+v", got)
		}
	}
}

func TestTheManualNamesOnlyWhatTheHeaderHas(t *testing.T) {
	name := regexp.MustCompile(`\b(gpumem_[a-z_]+|GPUMEM_[A-Z_]+)\b`)
	declared := map[string]bool{}
	for _, found := range name.FindAllString(string(must.Get(os.ReadFile("gpumem.h"))), -1) {
		declared[found] = true
	}
	for _, found := range name.FindAllString(string(must.Get(os.ReadFile("../../docs/c.md"))), -1) {
		if !declared[found] {
			t.Errorf("docs/c.md names %s", found)
		}
	}
}
