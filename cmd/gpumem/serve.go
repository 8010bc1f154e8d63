package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"os/signal"
	"slices"
	"syscall"
	"time"

	"github.com/alecthomas/kong"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/cmd/gpumem/internal/models"
	"github.com/gpumem/gpumem/internal/control"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/format/display"
	"github.com/gpumem/gpumem/safetensors"
	"github.com/gpumem/gpumem/share"
)

type serveCommand struct {
	Device    string        `placeholder:"D" help:"cuda:N or host. The default is $$GPUMEM_DEVICE, else cuda:0, else host."`
	Socket    string        `required:"" placeholder:"PATH" help:"The Unix socket to make."`
	AllowUser []int         `placeholder:"UID" help:"Let these users attach too."`
	Limit     sizeFlag      `placeholder:"SIZE" help:"The most memory for all models, such as 60GiB. They then load on demand, and those with no client make room."`
	Budget    *sizeFlag     `placeholder:"SIZE" help:"Keep one budget, such as 60GiB, for the models and the processes that join it. Models then load on demand."`
	MaxWait   time.Duration `default:"30s" help:"How long a model waits for room under --limit or --budget."`
	HTTP      string        `name:"http" placeholder:"HOST:PORT" help:"Serve the memory page there, and Prometheus metrics at /metrics, with no password."`
	Models    []string      `arg:"" optional:"" sep:"none" name:"model" help:"PATH or NAME=PATH, of a .safetensors file, a model's folder, or its index. PATH may be an http(s) URL, which for a folder ends in a slash."`
	modelFlags

	names, paths []string
}

// AfterApply runs once the flags have their values.
func (c *serveCommand) AfterApply() error {
	if c.MaxWait < 0 {
		return fmt.Errorf("--max-wait %v is negative", c.MaxWait)
	}
	if c.Budget != nil && *c.Budget == 0 {
		return errors.New("--budget is 0; give a size such as 60GiB, or leave the flag out")
	}
	for _, argument := range c.Models {
		if err := models.CheckArgument(argument); err != nil {
			return err
		}
		name, path := models.SplitArgument(argument)
		if path == "" {
			return fmt.Errorf("%.200q has no path; write PATH or NAME=PATH", argument)
		}
		if name = cmp.Or(name, control.DefaultModel); slices.Contains(c.names, name) {
			return fmt.Errorf("two models have the name %q; give each its own, as in a=PATH b=PATH", name)
		}
		c.names, c.paths = append(c.names, name), append(c.paths, path)
	}
	return nil
}

func (c *serveCommand) Run(ctx context.Context, out io.Writer, cli *kong.Context) error {
	ctx, stop := signal.NotifyContext(ctx, os.Interrupt, syscall.SIGTERM)
	defer stop()
	defer context.AfterFunc(ctx, stop)() // A second signal ends the process at once.
	hangups := make(chan os.Signal, 1)
	signal.Notify(hangups, syscall.SIGHUP)
	defer signal.Stop(hangups)
	logOutput := newLogWriter(cli.Stderr)
	defer logOutput.Close()

	web, err := listenForHTTP(ctx, c.HTTP)
	if err != nil {
		return err
	}
	defer web.Close()

	// Open the models first, so that a bad file fails before the slow start of CUDA.
	var sources []*models.Source
	for _, path := range c.paths {
		source, err := c.openSource(ctx, path, cli.Stderr, logOutput)
		if err != nil && ctx.Err() != nil {
			return nil // interrupted
		}
		if err != nil {
			return err
		}
		defer source.Close()
		sources = append(sources, source)
	}
	log := slog.New(slog.NewTextHandler(logOutput, nil))
	dev, err := gpumem.Open(c.Device, gpumem.WithLogger(log))
	if err != nil {
		return err
	}
	// Listen before loading, so that a socket that is in use fails before the long load. Under a budget nothing
	// loads before ready, which would keep the last server's members from reporting what they hold.
	ready := make(chan struct{})
	catalog, err := c.listen(ctx, dev, log, logOutput, ready)
	if err != nil {
		return errors.Join(err, dev.Close())
	}
	err = web.Serve(dev, catalog.Server(), log)
	for i, source := range sources {
		if err == nil {
			err = catalog.Add(ctx, c.names[i], source)
		}
		source.Close()
	}
	if err == nil {
		close(ready)
		fmt.Fprintf(out, "serving %s, on %s at %s\n", c.summarize(sources), dev.Info().Name, display.Printable(c.Socket))
		web.Announce(out)
		reloadAtHangups(ctx, catalog, hangups, log)
	}
	if ctx.Err() != nil {
		err = nil // An interrupt is how this command ends, during the load too.
		log.Info("stopping")
	}
	web.Close()
	return errors.Join(err, catalog.Close(), dev.Close())
}

func (c *serveCommand) listen(ctx context.Context, dev *gpumem.Device, log *slog.Logger, logOutput io.Writer, ready <-chan struct{}) (*models.Catalog, error) {
	return models.Listen(ctx, dev, c.Socket, models.Config{
		Limit: int(c.Limit), SharedBudget: c.budget(), MaxWait: c.MaxWait, Log: log,
		Open: func(ctx context.Context, path string) (*models.Source, error) {
			return c.openSource(ctx, path, logOutput, logOutput)
		},
	}, share.WithReady(ready), share.WithUsers(c.AllowUser...))
}

// openSource opens a model and reads its config. Notes and the progress of its load go to stderr, and how it was read to log.
func (c *serveCommand) openSource(ctx context.Context, path string, stderr, log io.Writer) (*models.Source, error) {
	model, err := c.openModel(ctx, path, stderr)
	if err != nil {
		return nil, err
	}
	config, err := models.ReadConfig(model.Folder())
	if err != nil {
		fmt.Fprintln(stderr, "gpumem: note:", display.Printable(fmt.Sprintf("clients of %s get no config: %v", model.Name, err)))
	}
	load := func(ctx context.Context, s *gpumem.Stream, a *gpumem.Allocator) (safetensors.Tensors, error) {
		tensors, _, reads, err := c.loadModel(ctx, model.Model, s, a, stderr)
		if err == nil && len(reads) > 0 {
			fmt.Fprintln(log, "gpumem: reads:", summarizeReads(reads))
		}
		return tensors, err
	}
	return &models.Source{Path: path, Label: model.Name, Model: model.Model, Config: config, Load: load, Closer: model}, nil
}

// budget is 0 for none.
func (c *serveCommand) budget() int {
	if c.Budget == nil {
		return 0
	}
	return int(*c.Budget)
}

func (c *serveCommand) summarize(sources []*models.Source) string {
	budget := "a budget of " + bytesize.Format(c.budget())
	switch {
	case c.Budget == nil:
		return summarizeModels(sources)
	case len(sources) == 0:
		return budget
	}
	return summarizeModels(sources) + ", and " + budget
}

func summarizeModels(sources []*models.Source) string {
	count, size := display.Count(len(sources), "model"), 0
	if len(sources) == 1 {
		count = display.Count(sources[0].Model.Len(), "tensor")
	}
	for _, source := range sources {
		size += source.Model.Size()
	}
	return count + ", " + bytesize.Format(size)
}

// reloadAtHangups returns when ctx ends.
func reloadAtHangups(ctx context.Context, catalog *models.Catalog, hangups <-chan os.Signal, log *slog.Logger) {
	for {
		select {
		case <-hangups:
			log.Info("reloading every model", "signal", "SIGHUP")
			_ = catalog.Change(ctx, control.Request{Op: control.OpReload}) // The catalog logs each failure.
		case <-ctx.Done():
			return
		}
	}
}
