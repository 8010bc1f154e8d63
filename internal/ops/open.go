package ops

import (
	"cmp"
	"errors"
	"log/slog"

	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/driver/backends"
	"github.com/gpumem/gpumem/internal/ops/alloclog"
)

// Open opens the named device or, given "", the one that the environment or the machine suggests.
func Open(name string, cfg backends.Config) (*core.Device, error) {
	cfg.Logger = cmp.Or(cfg.Logger, slog.New(slog.DiscardHandler))
	drv, err := backends.Open(name, cfg)
	if err != nil {
		return nil, err
	}
	return NewDevice(drv, cfg.Logger)
}

// NewDevice makes a device of an open driver, which it closes with itself or if it fails.
func NewDevice(drv driver.Device, logger *slog.Logger) (*core.Device, error) {
	d := core.NewDevice(drv, logger, newState)
	if err := alloclog.StartIfAsked(d); err != nil {
		return nil, errors.Join(err, d.Close())
	}
	return d, nil
}
