package main

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"time"

	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/ops"
)

const (
	// jobsVariable makes this program run a section's jobs, and holds its orders.
	jobsVariable = "GPUMEM_BENCH_JOBS"
	// queuesVariable is read once, when the driver starts. With 32 hardware queues, no two ranks' streams share one.
	queuesVariable, mostQueues = "CUDA_DEVICE_MAX_CONNECTIONS", "32"
	// jobGrace is how long a job has to return once its context has ended.
	jobGrace = 500 * time.Millisecond
)

// job is a measurement whose kernels wait for each other. It runs in a second process, since only the end of that is sure
// to stop them.
type job struct {
	name  string
	limit time.Duration
	run   func(ctx context.Context, name string) ([]row, error)
}

// jobLists is by section. Both processes make the list.
var jobLists = map[string]func(*bench) []job{}

// runJobs gives the present section's jobs to one process, and to a new one after each that fails.
func (b *bench) runJobs(limit time.Duration) {
	ctx, cancel := context.WithTimeout(context.Background(), limit)
	defer cancel()
	var p *jobProcess
	for index, j := range jobLists[b.section](b) {
		var rows []row
		var err error
		if p == nil {
			p, err = b.startJobProcess(ctx)
		}
		if err == nil {
			rows, err = p.ask(index)
		}
		if err != nil {
			if ctx.Err() != nil {
				err = fmt.Errorf("the section's %v had run out", limit)
			}
			p, rows = nil, []row{newRow(j.name, failed(us, err), nil)}
		}
		for _, r := range rows {
			b.add(r)
		}
	}
	if p != nil {
		_ = p.stop() // Every job has answered.
	}
}

type jobProcess struct {
	cmd      *exec.Cmd
	requests io.WriteCloser
	answers  *json.Decoder
	stderr   bytes.Buffer
}

func (b *bench) startJobProcess(ctx context.Context) (*jobProcess, error) {
	o := orders{options: b.options, Section: b.section}
	o.Device = b.dev.Info().Name
	text, jsonErr := json.Marshal(o)
	program, err := os.Executable()
	if err := errors.Join(err, jsonErr); err != nil {
		return nil, err
	}
	p := &jobProcess{cmd: exec.CommandContext(ctx, program)}
	p.cmd.Env = append(os.Environ(), jobsVariable+"="+string(text), queuesVariable+"="+cmp.Or(os.Getenv(queuesVariable), mostQueues))
	p.cmd.Stderr = &p.stderr
	requests, inErr := p.cmd.StdinPipe()
	answers, outErr := p.cmd.StdoutPipe()
	if err := errors.Join(inErr, outErr); err != nil {
		return nil, err
	}
	p.requests, p.answers = requests, json.NewDecoder(answers)
	return p, p.cmd.Start()
}

// ask leaves no process behind if it fails.
func (p *jobProcess) ask(index int) (rows []row, err error) {
	if _, err = fmt.Fprintln(p.requests, index); err == nil {
		err = p.answers.Decode(&rows)
	}
	if err != nil {
		err = cmp.Or(p.stop(), err)
	}
	return rows, err
}

func (p *jobProcess) stop() error {
	p.requests.Close()
	if err := p.cmd.Wait(); err != nil {
		return fmt.Errorf("%s (%w)", bytes.TrimSpace(p.stderr.Bytes()), err)
	}
	return nil
}

// beJobProcess ends the process if it was started to run jobs.
func beJobProcess() {
	if text := os.Getenv(jobsVariable); text != "" {
		exitWith(serveJobs(text))
	}
}

func exitWith(err error) {
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	os.Exit(0)
}

// serveJobs does not close the device, which could wait for ever for a failed job's kernels.
func serveJobs(text string) error {
	b, _, err := readOrders(text)
	if err != nil {
		return err
	}
	jobs := jobLists[b.section](b)
	err = ops.LoadBuiltin((*core.Device)(b.dev), collectivesOf(b.dev).All()...) // Compiling them is not on a job's time.
	for requests := json.NewDecoder(os.Stdin); err == nil && requests.More(); {
		var index int
		if err = requests.Decode(&index); err == nil {
			err = jobs[index].answer(os.Stdout)
		}
	}
	return err
}

func (j job) answer(out io.Writer) error {
	ctx, cancel := context.WithTimeout(context.Background(), j.limit)
	defer cancel()
	defer time.AfterFunc(j.limit+jobGrace, func() { exitWith(fmt.Errorf("it had not ended after %v", j.limit)) }).Stop()
	rows, err := j.run(ctx, j.name)
	if err != nil {
		return err
	}
	return json.NewEncoder(out).Encode(rows)
}
