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

	// The part on collectives is another body for main.
	head, _, _ := strings.Cut(string(blocks[1]), "int main")
	body := regexp.MustCompile("(?s)```c\n(gpumem_group .*?)```").FindSubmatch(page)[1]
	must.Do(os.WriteFile(source, fmt.Appendf(nil, "%sint main(void) {\n%s}\n", head, body), 0o600))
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
