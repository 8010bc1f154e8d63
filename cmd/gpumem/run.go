package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/alecthomas/kong"

	"github.com/gpumem/gpumem/cmd/gpumem/internal/launch"
	"github.com/gpumem/gpumem/internal/ranks"
)

type runCommand struct {
	Ranks   int           `short:"n" required:"" placeholder:"N" help:"How many processes to start."`
	Grace   time.Duration `default:"5s" help:"How long a rank has to stop before it is killed."`
	Program []string      `arg:"" passthrough:"partial" help:"The program and its arguments."`
}

func (c *runCommand) command() []string {
	if len(c.Program) > 0 && c.Program[0] == "--" {
		return c.Program[1:]
	}
	return c.Program
}

// AfterApply runs once the required flags are known to be there.
func (c *runCommand) AfterApply() error {
	switch {
	case len(c.command()) == 0:
		return errors.New(`name a program after "--"`)
	case c.Grace < 0:
		return fmt.Errorf("--grace %v is negative", c.Grace)
	}
	return ranks.CheckSize(c.Ranks)
}

func (c *runCommand) Run(ctx context.Context, cli *kong.Context) error {
	signals := make(chan os.Signal, 2)
	for _, s := range []os.Signal{os.Interrupt, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGPIPE} {
		if !signal.Ignored(s) { // as under nohup
			signal.Notify(signals, s)
		}
	}
	defer signal.Stop(signals)
	return launch.Job{
		Size: c.Ranks, Command: c.command(), Grace: c.Grace, Signals: signals, Stdout: cli.Stdout, Stderr: cli.Stderr,
	}.Run(ctx)
}

// exitStatus is the command's exit status for err: that of the rank, if one failed.
func exitStatus(err error) int {
	if exit, ok := errors.AsType[*launch.ExitError](err); ok {
		return exit.Status
	}
	return exitFailure
}
