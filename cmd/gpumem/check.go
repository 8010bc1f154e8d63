package main

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"

	"github.com/gpumem/gpumem/cmd/gpumem/internal/selfcheck"
	"github.com/gpumem/gpumem/internal/format/display"
	"github.com/gpumem/gpumem/internal/ranks"
)

type checkCommand struct {
	Device  string        `placeholder:"D" help:"cuda:N or host, for every rank. The default is $$GPUMEM_DEVICE, else a GPU for each rank, else host."`
	Ranks   int           `short:"n" default:"2" placeholder:"N" help:"How many processes run the checks of collectives (default: ${default})."`
	Timeout time.Duration `default:"1m" help:"How long each check may take."`
	JSON    bool          `help:"Print JSON."`
	Worker  string        `hidden:"" help:"Be one of the check's own processes."`
}

// AfterApply runs once the flags have their values.
func (c *checkCommand) AfterApply() error {
	return cmp.Or(checkTimeout(c.Timeout), ranks.CheckSize(c.Ranks))
}

func checkTimeout(timeout time.Duration) error {
	if timeout <= 0 {
		return fmt.Errorf("--timeout is %v; it must be above 0", timeout)
	}
	return nil
}

func (c *checkCommand) Run(ctx context.Context, out io.Writer) error {
	if c.Worker != "" {
		return selfcheck.Work(ctx, c.Worker, out)
	}
	self, err := os.Executable()
	if err != nil {
		return fmt.Errorf("find this program, to start its other processes: %w", err)
	}
	ctx, stop := signal.NotifyContext(ctx, os.Interrupt, syscall.SIGTERM)
	defer stop()
	report := selfcheck.Run(ctx, selfcheck.Config{Worker: []string{self, "check", "--worker"}, Device: c.Device, Ranks: c.Ranks, Timeout: c.Timeout})
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	if !c.JSON {
		printChecks(out, report)
	} else if err := printJSON(out, report); err != nil {
		return err
	}
	var failed []string
	for _, r := range report.Checks {
		if r.Status == selfcheck.Failed {
			failed = append(failed, r.Name)
		}
	}
	if len(failed) > 0 {
		return fmt.Errorf("%d of %d checks failed: %s", len(failed), len(report.Checks), strings.Join(failed, ", "))
	}
	return nil
}

func printChecks(out io.Writer, report selfcheck.Report) {
	if report.Device == "host" {
		fmt.Fprintln(out, "On the host device, which is no GPU:")
	} else if report.Device != "" {
		fmt.Fprintf(out, "On %s:\n", display.Printable(report.Device))
	}
	for _, r := range report.Checks {
		label := fmt.Sprintf("%-10s %-12s", r.Name, r.Status)
		for line := range strings.SplitSeq(strings.TrimSpace(r.Path+"\n"+r.Detail), "\n") {
			fmt.Fprintln(out, label, display.Printable(strings.TrimPrefix(line, "gpumem: ")))
			label = strings.Repeat(" ", len(label))
		}
	}
}
