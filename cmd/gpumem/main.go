// Command gpumem inspects, checks and measures this machine's devices, loads and shares models, replays allocation
// traces, and starts the ranks of a job.
package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"reflect"

	"github.com/alecthomas/kong"
)

// Exit statuses.
const (
	exitFailure = 1
	exitUsage   = 2
)

type commands struct {
	Info    infoCommand   `cmd:"" help:"List the devices, their memory and their features."`
	Check   checkCommand  `cmd:"" help:"Run each feature on this machine, and verify the bytes."`
	Bench   benchCommand  `cmd:"" help:"Time allocation, pinning and copies beside the plain driver calls."`
	Load    loadCommand   `cmd:"" help:"Load a safetensors model onto a device, and list its tensors."`
	Serve   serveCommand  `cmd:"" help:"Keep safetensors models on a device for other processes, and one memory budget for them all."`
	Add     addCommand    `cmd:"" help:"Give a running server another model."`
	Remove  removeCommand `cmd:"" help:"Take a model from a running server."`
	Reload  reloadCommand `cmd:"" help:"Have a running server read its models again, and replace each in one step."`
	Status  statusCommand `cmd:"" help:"Show a running server's models and members, and what each holds."`
	Attach  attachCommand `cmd:"" help:"List the tensors that another process offers on a socket."`
	Replay  replayCommand `cmd:"" help:"Run an allocation log through an allocator, and report memory and speed."`
	Launch  runCommand    `cmd:"" name:"run" help:"Run a program as the ranks of a job on this machine."`
	Version versionFlag   `help:"Print the version."`
}

// versionFlag is kong.VersionFlag, but for writing to the output that run checks.
type versionFlag bool

// BeforeReset runs if the flag is given, before a missing command is reported.
func (versionFlag) BeforeReset(parser *kong.Kong, out io.Writer) error {
	fmt.Fprintln(out, "gpumem", version())
	parser.Exit(0)
	return nil
}

// verbatim keeps an argument's bytes. The parser's own mapper replaces those that are not UTF-8, which a file's name may have.
func verbatim(ctx *kong.DecodeContext, target reflect.Value) error {
	token, err := ctx.Scan.PopValue("string")
	if err == nil {
		target.SetString(token.String())
	}
	return err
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
		kong.Help(func(options kong.HelpOptions, cli *kong.Context) error {
			out.err = cmp.Or(out.err, kong.DefaultHelpPrinter(options, cli)) // It needs stdout itself, for the terminal's width.
			return nil
		}),
		kong.KindMapper(reflect.String, kong.MapperFunc(verbatim)),
		kong.Writers(stdout, stderr),
		kong.Exit(func(int) { answered = true }),
		kong.BindTo(ctx, (*context.Context)(nil)),
		kong.BindTo(out, (*io.Writer)(nil)),
	)
	command, err := parser.Parse(args)
	switch {
	case answered:
		err = nil
	case err == nil:
		err = command.Run()
	default:
		printError(stderr, errors.New(hideArgumentSecrets(err.Error())))
		fmt.Fprintln(stderr, `Run "gpumem --help" or "gpumem COMMAND --help" for usage.`)
		return exitUsage
	}
	if err := cmp.Or(err, out.failure()); err != nil {
		printLastError(stderr, err)
		return exitStatus(err)
	}
	return 0
}
