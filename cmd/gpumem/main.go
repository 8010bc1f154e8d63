// Command gpumem inspects, checks and measures this machine's devices, loads and shares models, replays allocation
// traces, and starts the ranks of a job.
package main

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"os"

	"github.com/alecthomas/kong"
)

// Exit statuses.
const (
	exitFailure = 1
	exitUsage   = 2
)

type commands struct {
	Info    infoCommand      `cmd:"" help:"List the devices, their memory and their features."`
	Check   checkCommand     `cmd:"" help:"Run each feature on this machine, and verify the bytes."`
	Bench   benchCommand     `cmd:"" help:"Time allocation, pinning and copies beside the plain driver calls."`
	Load    loadCommand      `cmd:"" help:"Load a safetensors model onto a device, and list its tensors."`
	Serve   serveCommand     `cmd:"" help:"Keep a safetensors model on a device for other processes, until interrupted."`
	Attach  attachCommand    `cmd:"" help:"List the tensors that another process offers on a socket."`
	Replay  replayCommand    `cmd:"" help:"Run an allocation log through an allocator, and report memory and speed."`
	Launch  runCommand       `cmd:"" name:"run" help:"Run a program as the ranks of a job on this machine."`
	Version kong.VersionFlag `help:"Print the version."`
}

func main() {
	os.Exit(run(context.Background(), os.Args[1:], os.Stdout, os.Stderr))
}

func run(ctx context.Context, args []string, stdout, stderr io.Writer) int {
	answered := false // by --help or --version
	out := &checkedWriter{Writer: stdout}
	parser := kong.Must(&commands{},
		kong.Name("gpumem"),
		kong.Description("Inspect, check and measure GPU memory, load and share models, replay allocation traces, and start ranks."),
		kong.Vars{"version": "gpumem " + version()},
		kong.Writers(stdout, stderr),
		kong.Exit(func(int) { answered = true }),
		kong.BindTo(ctx, (*context.Context)(nil)),
		kong.BindTo(out, (*io.Writer)(nil)),
	)
	command, err := parser.Parse(args)
	if answered {
		return 0
	}
	if err != nil {
		printError(stderr, err)
		fmt.Fprintln(stderr, `Run "gpumem --help" or "gpumem COMMAND --help" for usage.`)
		return exitUsage
	}
	if err := cmp.Or(command.Run(), out.failure()); err != nil {
		printLastError(stderr, err)
		return exitStatus(err)
	}
	return 0
}
