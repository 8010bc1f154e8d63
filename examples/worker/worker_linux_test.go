package main

import (
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/gpumem/gpumem/internal/testutil/testdev"
)

func TestBatchesSurviveTheWorkersDeath(t *testing.T) {
	testdev.Python(t, "torch")
	client, err := filepath.Abs("../../python/src")
	if err != nil {
		t.Fatal(err)
	}
	t.Setenv("PYTHONPATH", client)
	got := testdev.Run(t, testdev.Program(t, "examples/worker"))

	// Work that the worker had queued on a GPU may finish one more batch.
	want := regexp.MustCompile(`^worker 0 is ready\n(batch [0-4] is right\n){4,5}worker 0 is gone\n` +
		`worker 1 is ready\n(batch [4-7] is right\n){3,4}$`)
	if got.ExitCode != 0 || !want.MatchString(got.Stdout) || strings.Count(got.Stdout, "is right") != batches {
		t.Errorf("exit status %d with\n%s%s", got.ExitCode, got.Stdout, got.Stderr)
	}
}

func TestVerifyNoticesWrongScores(t *testing.T) {
	if newModel().verify(randomMatrix(batchSize, features), make([]float32, batchSize*classes)) == nil {
		t.Error("zeros passed for scores")
	}
}
