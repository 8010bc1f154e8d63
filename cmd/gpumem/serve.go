package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"syscall"

	"github.com/alecthomas/kong"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/format/display"
	"github.com/gpumem/gpumem/safetensors"
	"github.com/gpumem/gpumem/share"
)

type serveCommand struct {
	Device    string `placeholder:"D" help:"cuda:N or host. The default is $$GPUMEM_DEVICE, else cuda:0, else host."`
	Socket    string `required:"" placeholder:"PATH" help:"The Unix socket to make."`
	AllowUser []int  `placeholder:"UID" help:"Let these users attach too."`
	Model     string `arg:"" help:"A .safetensors file, a model's folder, or its index: a path, or an http(s) URL. A folder's URL ends in a slash."`
	modelFlags
}

func (c *serveCommand) Run(ctx context.Context, out io.Writer, cli *kong.Context) error {
	ctx, stop := signal.NotifyContext(ctx, os.Interrupt, syscall.SIGTERM)
	defer stop()
	model, err := c.openModel(ctx, c.Model, cli.Stderr)
	if err != nil {
		if ctx.Err() != nil {
			return nil // interrupted
		}
		return err
	}
	defer model.Close()
	dev, err := gpumem.Open(c.Device)
	if err != nil {
		return err
	}
	if err = c.startServer(ctx, model.Model, dev, cli.Stderr); err == nil {
		fmt.Fprintf(out, "serving %s, %s, on %s at %s\n", display.Count(model.Len(), "tensor"), bytesize.Format(model.Size()), dev.Info().Name, display.Printable(c.Socket))
		model.Close()
		<-ctx.Done()
	}
	if ctx.Err() != nil {
		err = nil // An interrupt is how this command ends, during the load too.
	}
	stop()
	return errors.Join(err, dev.Close())
}

// startServer loads the model and publishes its tensors. The server runs until the device closes.
func (c *serveCommand) startServer(ctx context.Context, model *safetensors.Model, dev *gpumem.Device, stderr io.Writer) error {
	// Listen first, so that a socket that is in use fails before the long load.
	ready := make(chan struct{})
	server, err := share.Listen(dev, c.Socket, share.WithReady(ready), share.WithUsers(c.AllowUser...), share.WithMetadata(model.Metadata()))
	if err != nil {
		return err
	}
	s, err := dev.NewStream()
	if err != nil {
		return err
	}
	pool, err := newModelPool(dev, model)
	if err != nil {
		return err
	}
	tensors, _, reads, err := c.loadModel(ctx, model, s, pool, stderr)
	if err != nil {
		return err
	}
	defer tensors.Free()
	if len(reads) > 0 {
		fmt.Fprintln(stderr, "gpumem: reads:", summarizeReads(reads))
	}
	for info := range model.All() {
		if err := server.Publish(ctx, info.Name, tensors[info.Name]); err != nil {
			return err
		}
	}
	close(ready)
	return nil
}

// newModelPool reserves one chunk for the whole model, which a client then maps in one step.
func newModelPool(dev *gpumem.Device, model *safetensors.Model) (*gpumem.Allocator, error) {
	const alignment = 256
	return dev.NewAllocator(gpumem.AllocatorConfig{Name: "model", Shareable: true, Reserve: model.Size() + alignment*model.Len()})
}
