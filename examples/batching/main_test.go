package main

import (
	"strings"
	"testing"

	"github.com/gpumem/gpumem/internal/testutil/testdev"
)

func TestAnswersEveryRequest(t *testing.T) {
	info := testdev.Open(t).Info()
	got := testdev.Run(t, testdev.Program(t, "examples/batching"))
	if got.ExitCode != 0 || !strings.Contains(got.Stdout, info.Name+" answered 2560 requests correctly") {
		t.Errorf("got %+v", got)
	}
	if admits := strings.Contains(got.Stdout, "stands in for the kernel"); admits != (info.Backend == "host") {
		t.Errorf("on %s it printed %q", info.Name, got.Stdout)
	}
}
