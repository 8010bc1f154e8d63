package main

import (
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"

	"github.com/gpumem/gpumem/internal/testutil/must"
)

// A field that a later version put in padding at the end would not change struct_size, and old programs leave garbage there.
func testStructsCanGrow(t *testing.T) {
	structs := regexp.MustCompile(`(?s)typedef struct (\w+) \{[^}]*?(\w+)(?:\[\d+\])?;[^;}]*\}`)
	complaints := func(header string) string {
		header = regexp.MustCompile(`(?s)/\*.*?\*/`).ReplaceAllString(header, "")
		checks := []string{header}
		for _, match := range structs.FindAllStringSubmatch(header, -1) {
			if name, last := match[1], match[2]; name != "gpumem_counter" {
				checks = append(checks, fmt.Sprintf(`_Static_assert(offsetof(%[1]s, struct_size) == 0 &&
					offsetof(%[1]s, %[2]s) + sizeof ((%[1]s *)0)->%[2]s == sizeof(%[1]s), "%[1]s");`, name, last))
			}
		}
		cc := exec.CommandContext(t.Context(), "cc", "-fsyntax-only", "-xc", "-")
		cc.Stdin = strings.NewReader(strings.Join(checks, "\n"))
		output, _ := cc.CombinedOutput() // A failure prints something.
		return string(output)
	}
	header := string(must.Get(os.ReadFile("gpumem.h")))
	if got := complaints(header); got != "" {
		t.Error(got)
	}
	if got := complaints(strings.Replace(header, "} gpumem_norm;", "int32_t more; } gpumem_norm;", 1)); !strings.Contains(got, "gpumem_norm") {
		t.Errorf("planted padding gave %q", got)
	}
}
