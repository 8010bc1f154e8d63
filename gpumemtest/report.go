package gpumemtest

import (
	"fmt"
	"strings"

	"github.com/gpumem/gpumem/internal/diag/callsite"
)

// mostReports bounds the leaks, and the races, that one test is shown.
const mostReports = 20

func leftOut(found int, what string) []string {
	if found <= mostReports {
		return nil
	}
	return []string{fmt.Sprintf("gpumemtest: these are %d of %d %s", mostReports, found, what)}
}

// formatStack gives the user's frames as Go's tracebacks do, each after a line break.
func formatStack(stack []uintptr) string {
	var text strings.Builder
	for _, frame := range callsite.Frames(stack) {
		if strings.HasPrefix(frame.Function, "testing.") {
			break
		}
		fmt.Fprintf(&text, "\n    %s\n        %s:%d", frame.Function, frame.File, frame.Line)
	}
	return text.String()
}
