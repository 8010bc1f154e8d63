package gpumemtest

import (
	"fmt"
	"reflect"
	"strings"

	"github.com/gpumem/gpumem/internal/core"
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

var corePrefix = reflect.TypeFor[core.Graph]().PkgPath() + "."

// formatStack gives the user's frames as Go's tracebacks do, each after a line break.
func formatStack(stack []uintptr) string {
	var text strings.Builder
	for _, frame := range callsite.Frames(stack) {
		if strings.HasPrefix(frame.Function, "testing.") {
			break
		}
		if strings.HasPrefix(frame.Function, corePrefix) { // between a Capture and its function
			continue
		}
		fmt.Fprintf(&text, "\n    %s\n        %s:%d", frame.Function, frame.File, frame.Line)
	}
	return text.String()
}
