// Package backends opens a driver by a device's name. No other code imports the back ends.
package backends

import (
	"errors"
	"fmt"
	"log/slog"
	"os"
	"strconv"
	"strings"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/driver/cuda"
	"github.com/gpumem/gpumem/internal/driver/host"
)

const deviceVariable = "GPUMEM_DEVICE"

// Config holds the settings of Open.
type Config struct {
	// Logger must not be nil.
	Logger       *slog.Logger
	HostCapacity int
	// Library is the file to load as the CUDA driver; "" is the system's.
	Library string
}

// Open opens the named device or, given "", the one that the environment or the machine suggests.
func Open(name string, cfg Config) (driver.Device, error) {
	if cfg.HostCapacity < 0 {
		return nil, fmt.Errorf("the host capacity %d is negative", cfg.HostCapacity)
	}
	if name != "" {
		return openNamed(name, cfg)
	}
	if name = strings.TrimSpace(os.Getenv(deviceVariable)); name != "" {
		drv, err := openNamed(name, cfg)
		if err != nil {
			return nil, fmt.Errorf("%s=%q: %w", deviceVariable, name, err)
		}
		return drv, nil
	}
	drv, err := openNamed("cuda:0", cfg)
	if errors.Is(err, driver.ErrNoGPU) {
		cfg.Logger.Info("using the host device", "reason", err)
		return openNamed("host", cfg)
	}
	return drv, err
}

func openNamed(name string, cfg Config) (driver.Device, error) {
	backend, number, numbered := strings.Cut(strings.ToLower(strings.TrimSpace(name)), ":")
	if !numbered {
		number = "0"
	}
	ordinal, err := strconv.ParseUint(number, 10, 31)
	switch {
	case backend == "host" && !numbered:
		return host.Open(host.Config{Capacity: cfg.HostCapacity})
	case backend == "cuda" && err == nil:
		return cuda.Open(int(ordinal), cuda.Config{Logger: cfg.Logger, Library: cfg.Library})
	}
	return nil, errors.New(`no device has that name; use "cuda:N" or "host"`)
}

// List gives the GPUs and then the host device. The error is that of a driver that is present but broken.
func List() ([]driver.Info, error) {
	gpus, err := cuda.Devices()
	if errors.Is(err, driver.ErrNoGPU) {
		err = nil
	}
	return append(gpus, host.Describe()), err
}
