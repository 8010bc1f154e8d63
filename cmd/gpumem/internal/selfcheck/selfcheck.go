// Package selfcheck runs each feature on the user's hardware and verifies the bytes.
//
// Checks run in child processes, so that one which hangs, crashes or loses the device can be ended. Those that need
// the same number of ranks share a job. A job stops at its first failure, and a new one takes the checks that are left.
package selfcheck

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/gpumem/gpumem/cmd/gpumem/internal/launch"
)

// Status is the outcome of a check.
type Status string

// The outcomes.
const (
	OK          Status = "ok"
	Unsupported Status = "unsupported"
	Failed      Status = "failed"
)

// Result is one check's row.
type Result struct {
	Name   string `json:"name"`
	Status Status `json:"status"`
	// Path is which of the feature's paths ran. It is empty if none was reached.
	Path   string `json:"path"`
	Detail string `json:"detail"`
}

// Report is all the results.
type Report struct {
	// Device is rank 0's, and is empty if it could not be opened.
	Device string   `json:"device"`
	Ranks  int      `json:"ranks"`
	Checks []Result `json:"checks"`
}

// Config says how to run the checks.
type Config struct {
	// Worker is a program that calls Work with the one argument that is added to these.
	Worker []string
	// Device is every rank's. If it is empty, each takes its own.
	Device string
	Ranks  int
	// Timeout bounds each check, with the start of its processes.
	Timeout time.Duration
}

// Run returns a result for every check.
func Run(ctx context.Context, cfg Config) Report { return run(ctx, cfg, checks) }

func run(ctx context.Context, cfg Config, checks []check) Report {
	report := Report{Ranks: cfg.Ranks}
	for len(report.Checks) < len(checks) {
		left := checks[len(report.Checks):]
		j := &job{Config: cfg, size: 1, report: &report, otherOutput: map[string][]string{}}
		if left[0].ranks {
			j.size = cfg.Ranks
		}
		for i := 0; i < len(left) && left[i].ranks == left[0].ranks; i++ {
			j.names = append(j.names, left[i].name)
		}
		j.run(ctx)
	}
	return report
}

// job is one launch of workers.
type job struct {
	Config
	size     int
	deadline *time.Timer

	mu          sync.Mutex
	report      *Report
	names       []string            // of the checks that have no result yet
	messages    []message           // the ranks' results so far
	otherOutput map[string][]string // by a rank's label, what else it has printed since its own last result
}

// run adds at least one result to the report.
func (j *job) run(ctx context.Context) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	j.deadline = time.AfterFunc(j.Timeout, func() { cancel(fmt.Errorf("it had not finished after %v", j.Timeout)) })
	defer j.deadline.Stop()
	assignment := task{Worker: j.Worker, Device: j.Device, Checks: j.names}
	err := launch.Job{Size: j.size, Command: assignment.command(), Stdout: j, Grace: time.Second}.Run(ctx)
	j.finish(err)
}

// finish reports the first check that has no result as failed. err is how the workers ended.
func (j *job) finish(err error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if len(j.names) == 0 {
		return
	}
	if at := slices.IndexFunc(j.messages, func(m message) bool { return m.Name == j.names[0] && m.Status == Failed }); at >= 0 {
		j.addResult(j.messages[at].Result)
		return
	}
	if err == nil {
		err = fmt.Errorf("%s ended without a result", j.Worker[0])
	}
	detail := []string{err.Error()}
	for _, label := range slices.Sorted(maps.Keys(j.otherOutput)) {
		detail = append(detail, j.otherOutput[label]...)
	}
	j.addResult(Result{Name: j.names[0], Status: Failed, Detail: strings.Join(detail, "; ")})
}

// Write takes one labelled line of a worker's. A rank's lines come in order, but may be far ahead of another's.
func (j *job) Write(output []byte) (int, error) {
	const mostOtherLines = 4 // The first lines of a crash name its cause.
	j.mu.Lock()
	defer j.mu.Unlock()
	line := strings.TrimSuffix(string(output), "\n")
	label, _, _ := strings.Cut(line, "]")
	var m message
	if _, text, found := strings.Cut(line, messagePrefix); found && json.Unmarshal([]byte(text), &m) == nil {
		delete(j.otherOutput, label)
		j.receive(m)
	} else if len(j.otherOutput[label]) < mostOtherLines {
		j.otherOutput[label] = append(j.otherOutput[label], line)
	}
	return len(output), nil
}

// receive takes one rank's result. Once every rank has reported a check and none has failed it, that check's result
// goes into the report. job.run reports failures.
func (j *job) receive(m message) {
	if m.Rank == 0 && j.report.Device == "" {
		j.report.Device = m.Device
	}
	j.messages = append(j.messages, m)
	for len(j.names) > 0 {
		results := slices.DeleteFunc(slices.Clone(j.messages), func(m message) bool { return m.Name != j.names[0] || m.Status == Failed })
		if len(results) < j.size {
			return
		}
		slices.SortFunc(results, func(a, b message) int { return a.Rank - b.Rank })
		j.addResult(results[max(0, slices.IndexFunc(results, func(m message) bool { return m.Status != OK }))].Result)
		j.deadline.Reset(j.Timeout)
	}
}

func (j *job) addResult(r Result) {
	j.report.Checks, j.names = append(j.report.Checks, r), j.names[1:]
}
