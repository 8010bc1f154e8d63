package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/share"
)

type attachCommand struct {
	Model    string        `placeholder:"NAME" help:"The model to take, if the owner has several."`
	Wait     bool          `help:"Wait for the owner to start, for up to --timeout."`
	Config   bool          `xor:"config-json,config-checksum" help:"Print the model's config.json instead of its tensors."`
	Checksum bool          `xor:"config-checksum" help:"Read each tensor from the device and print its SHA-256."`
	Timeout  time.Duration `default:"1m" help:"How long to wait for the owner, which does not answer while it loads its model."`
	JSON     bool          `xor:"config-json" help:"Print JSON."`
	Path     string        `arg:"" help:"The owner's Unix socket."`
}

type attachReport struct {
	tensorsReport
	Generation uint64 `json:"generation,omitempty"`
}

// AfterApply runs once the flags have their values.
func (c *attachCommand) AfterApply() error { return checkTimeout(c.Timeout) }

func (c *attachCommand) Run(ctx context.Context, out io.Writer) error {
	err := c.list(ctx, out)
	if errors.Is(err, context.DeadlineExceeded) {
		return fmt.Errorf("%w; the owner is stopped or still loading, or needs a --timeout above %v", err, c.Timeout)
	}
	return err
}

func (c *attachCommand) list(ctx context.Context, out io.Writer) error {
	asking, cancel := context.WithTimeout(ctx, c.Timeout)
	defer cancel()
	if c.Wait {
		if err := share.WaitForOwner(asking, c.Path); err != nil {
			return err
		}
	}
	name, err := share.FindDevice(asking, c.Path)
	if err != nil {
		return err
	}
	dev, err := gpumem.Open(name)
	if err != nil {
		return err
	}
	report, config, err := c.attach(ctx, dev)
	if err := errors.Join(err, dev.Close()); err != nil {
		return err
	}
	switch {
	case c.Config && len(config) == 0:
		return errors.New("the owner has no config for this model")
	case c.Config:
		_, err := out.Write(config)
		return err
	case c.JSON:
		return printJSON(out, report)
	}
	return report.print(out, false)
}

func (c *attachCommand) attach(ctx context.Context, dev *gpumem.Device) (_ attachReport, config []byte, _ error) {
	s, err := dev.NewStream()
	if err != nil {
		return attachReport{}, nil, err
	}
	start := time.Now()
	asking, cancel := context.WithTimeout(ctx, c.Timeout)
	defer cancel()
	client, err := share.AttachWith(asking, dev, c.Path, share.WithModel(c.Model))
	if err != nil {
		return attachReport{}, nil, err
	}
	defer client.Close()
	model, err := client.TakeModel(asking)
	if err != nil {
		return attachReport{}, nil, err
	}
	elapsed := time.Since(start)
	report, err := describeTensors(ctx, s, slices.Sorted(maps.Keys(model.Tensors)), model.Tensors, c.Checksum)
	report.Seconds = elapsed.Seconds()
	return attachReport{report, model.Generation}, model.Config, err
}
