package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/gpumem/gpumem/cmd/gpumem/internal/models"
	"github.com/gpumem/gpumem/internal/control"
	"github.com/gpumem/gpumem/internal/format/display"
)

// serverFlags are the flags of every command that asks something of a running server.
type serverFlags struct {
	Socket  string        `required:"" placeholder:"PATH" help:"The server's Unix socket."`
	Timeout time.Duration `default:"1m" help:"How long the server may stay silent, as it does while it starts."`
}

func (f serverFlags) ask(ctx context.Context, r control.Request) (control.Status, error) {
	status, err := control.Ask(ctx, f.Socket, r, f.Timeout)
	if errors.Is(err, context.DeadlineExceeded) {
		err = fmt.Errorf("%w; the server is stopped or still starting, or needs a --timeout above %v", err, f.Timeout)
	}
	return status, err
}

// change makes the request, and prints the rows of the models that it was for.
func (f serverFlags) change(ctx context.Context, out io.Writer, r control.Request) (err error) {
	if r.Path, err = pathForServer(r.Path); err != nil {
		return err
	}
	status, err := f.ask(ctx, r)
	if err != nil {
		return err
	}
	return printModels(out, slices.DeleteFunc(status.Models, func(m control.ModelStatus) bool { return r.Model != "" && m.Name != r.Model }))
}

// pathForServer makes a path absolute, since the server has another working folder. It leaves links and ".." alone.
func pathForServer(path string) (string, error) {
	if path != "" && !filepath.IsAbs(path) && !strings.Contains(path, "://") {
		folder, err := os.Getwd()
		if err != nil {
			return "", err
		}
		path = folder + string(filepath.Separator) + path
	}
	if !utf8.ValidString(path) {
		return "", fmt.Errorf("the path %q is not UTF-8, so it cannot be sent to the server; give it a link whose name is", display.WithoutSecrets(path))
	}
	return path, nil
}

// checkModelArgument checks NAME=PATH, or NAME alone if the path is optional.
func checkModelArgument(argument string, needsPath bool) error {
	name, path, hasPath := strings.Cut(argument, "=")
	if path == "" && (needsPath || hasPath) {
		return fmt.Errorf("%.200q is not NAME=PATH", argument)
	}
	return models.CheckName(name)
}

type addCommand struct {
	serverFlags
	Model string `arg:"" help:"NAME=PATH, of a .safetensors file, a model's folder, or its index. PATH may be an http(s) URL."`
}

// AfterApply runs once the flags have their values.
func (c *addCommand) AfterApply() error {
	return errors.Join(checkTimeout(c.Timeout), checkModelArgument(c.Model, true))
}

func (c *addCommand) Run(ctx context.Context, out io.Writer) error {
	name, path, _ := strings.Cut(c.Model, "=")
	return c.change(ctx, out, control.Request{Op: control.OpAdd, Model: name, Path: path})
}

type removeCommand struct {
	serverFlags
	Name string `arg:"" help:"The model's name."`
}

// AfterApply runs once the flags have their values.
func (c *removeCommand) AfterApply() error {
	return errors.Join(checkTimeout(c.Timeout), models.CheckName(c.Name))
}

func (c *removeCommand) Run(ctx context.Context, out io.Writer) error {
	return c.change(ctx, out, control.Request{Op: control.OpRemove, Model: c.Name})
}

type reloadCommand struct {
	serverFlags
	Model string `arg:"" optional:"" help:"NAME, or NAME=PATH to read it from elsewhere. The default is every model."`
}

// AfterApply runs once the flags have their values.
func (c *reloadCommand) AfterApply() error {
	if c.Model == "" {
		return checkTimeout(c.Timeout)
	}
	return errors.Join(checkTimeout(c.Timeout), checkModelArgument(c.Model, false))
}

func (c *reloadCommand) Run(ctx context.Context, out io.Writer) error {
	name, path, _ := strings.Cut(c.Model, "=")
	return c.change(ctx, out, control.Request{Op: control.OpReload, Model: name, Path: path})
}
