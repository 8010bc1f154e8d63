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
	Checksum bool          `help:"Read each tensor from the device and print its SHA-256."`
	Timeout  time.Duration `default:"1m" help:"How long to wait for the owner, which does not answer while it loads its model."`
	JSON     bool          `help:"Print JSON."`
	Path     string        `arg:"" help:"The owner's Unix socket."`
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
	name, err := share.FindDevice(asking, c.Path)
	if err != nil {
		return err
	}
	dev, err := gpumem.Open(name)
	if err != nil {
		return err
	}
	report, err := c.attach(ctx, dev)
	if err := errors.Join(err, dev.Close()); err != nil {
		return err
	}
	return report.print(out, c.JSON)
}

func (c *attachCommand) attach(ctx context.Context, dev *gpumem.Device) (tensorsReport, error) {
	s, err := dev.NewStream()
	if err != nil {
		return tensorsReport{}, err
	}
	start := time.Now()
	asking, cancel := context.WithTimeout(ctx, c.Timeout)
	defer cancel()
	client, err := share.Attach(asking, dev, c.Path)
	if err != nil {
		return tensorsReport{}, err
	}
	defer client.Close()
	tensors, err := client.TakeAll(asking)
	if err != nil {
		return tensorsReport{}, err
	}
	elapsed := time.Since(start)
	report, err := describeTensors(ctx, s, slices.Sorted(maps.Keys(tensors)), tensors, c.Checksum)
	report.Seconds = elapsed.Seconds()
	return report, err
}
