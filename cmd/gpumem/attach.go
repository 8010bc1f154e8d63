package main

import (
	"context"
	"errors"
	"io"
	"maps"
	"slices"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/share"
)

type attachCommand struct {
	Checksum bool   `help:"Read each tensor from the device and print its SHA-256."`
	JSON     bool   `help:"Print JSON."`
	Path     string `arg:"" help:"The owner's Unix socket."`
}

func (c *attachCommand) Run(ctx context.Context, out io.Writer) error {
	name, err := share.FindDevice(ctx, c.Path)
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
	client, err := share.Attach(ctx, dev, c.Path)
	if err != nil {
		return tensorsReport{}, err
	}
	defer client.Close()
	tensors, err := client.TakeAll(ctx)
	if err != nil {
		return tensorsReport{}, err
	}
	elapsed := time.Since(start)
	report, err := describeTensors(ctx, s, slices.Sorted(maps.Keys(tensors)), tensors, c.Checksum)
	report.Seconds = elapsed.Seconds()
	return report, err
}
