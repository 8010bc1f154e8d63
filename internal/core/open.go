package core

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

// Options are the settings of Open.
type Options struct {
	Logger       *slog.Logger
	HostCapacity int

	// The rest is for tests.

	// Library is the path of a library to load instead of the CUDA driver.
	Library string
	// Portable opens the host device as it is on systems other than Linux.
	Portable bool
	// Wrap puts a layer around the driver.
	Wrap func(driver.Device) driver.Device
}

// Open opens the named device or, given "", the one that the environment or the machine suggests.
func Open(name string, opts Options) (*Device, error) {
	if opts.HostCapacity < 0 {
		return nil, fmt.Errorf("the host capacity %d is negative", opts.HostCapacity)
	}
	if opts.Logger == nil {
		opts.Logger = slog.New(slog.DiscardHandler)
	}
	drv, err := chooseDriver(name, opts)
	if err != nil {
		return nil, err
	}
	if opts.Wrap != nil {
		drv = opts.Wrap(drv)
	}
	d := newDevice(drv, opts.Logger)
	if err := d.traceIfAsked(); err != nil {
		return nil, errors.Join(err, d.Close())
	}
	return d, nil
}

func chooseDriver(name string, opts Options) (driver.Device, error) {
	if name != "" {
		return openDriver(name, opts)
	}
	if name = strings.TrimSpace(os.Getenv(deviceVariable)); name != "" {
		drv, err := openDriver(name, opts)
		if err != nil {
			return nil, fmt.Errorf("%s=%q: %w", deviceVariable, name, err)
		}
		return drv, nil
	}
	drv, err := openDriver("cuda:0", opts)
	if errors.Is(err, driver.ErrNoGPU) {
		opts.Logger.Info("using the host device", "reason", err)
		return openDriver("host", opts)
	}
	return drv, err
}

func openDriver(name string, opts Options) (driver.Device, error) {
	backend, number, numbered := strings.Cut(strings.ToLower(strings.TrimSpace(name)), ":")
	if !numbered {
		number = "0"
	}
	ordinal, err := strconv.ParseUint(number, 10, 31)
	switch {
	case backend == "host" && !numbered:
		return host.Open(host.Config{Capacity: opts.HostCapacity, Portable: opts.Portable})
	case backend == "cuda" && err == nil:
		return cuda.Open(int(ordinal), cuda.Config{Logger: opts.Logger, Library: opts.Library})
	}
	return nil, errors.New(`no device has that name; use "cuda:N" or "host"`)
}

// Devices lists the GPUs and then the host device. The error is that of a driver that is present but broken.
func Devices() ([]driver.Info, error) {
	gpus, err := cuda.Devices()
	if errors.Is(err, driver.ErrNoGPU) {
		err = nil
	}
	return append(gpus, host.Describe()), err
}
