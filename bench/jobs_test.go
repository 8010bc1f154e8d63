package main

import (
	"context"
	"errors"
	"io"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/gpumem/gpumem/internal/testutil/testdev"
)

func init() {
	works := func(_ context.Context, name string) ([]row, error) {
		return []row{{Name: name, Note: os.Getenv(queuesVariable)}}, nil
	}
	jobLists["faulty"] = func(*bench) []job {
		return []job{
			{"fails", time.Minute, func(context.Context, string) ([]row, error) { return nil, errors.New("planted") }},
			{"hangs", time.Millisecond, func(context.Context, string) ([]row, error) { select {} }},
			{"works", time.Minute, works},
		}
	}
}

func runFaultyJobs(t *testing.T, limit time.Duration) []row {
	t.Helper()
	b := &bench{dev: testdev.OpenNamed(t, "host", testdev.Options{}), section: "faulty", report: newReport(io.Discard, "")}
	b.runJobs(limit)
	if len(b.report.Rows) != 3 {
		t.Fatalf("three jobs gave %+v", b.report.Rows)
	}
	return b.report.Rows
}

func TestJobsFailAlone(t *testing.T) {
	t.Setenv(queuesVariable, "")
	rows := runFaultyJobs(t, time.Minute)
	if !strings.Contains(rows[0].Error, "planted") || !strings.Contains(rows[1].Error, "had not ended") || rows[2].Note != mostQueues {
		t.Errorf("got %+v", rows)
	}
}

func TestJobsEndWithTheirSection(t *testing.T) {
	if last := runFaultyJobs(t, jobGrace/5)[2]; !strings.Contains(last.Error, "run out") {
		t.Errorf("got %+v", last)
	}
}
