package core

import (
	"errors"
	"fmt"
	"time"

	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/format/display"
)

// MaxSize bounds every size, so that sums and roundings cannot overflow. It is half of a process's addresses.
const MaxSize = 64 * bytesize.TiB

// MaxRank is the most dimensions of a tensor. Users see no constant, so that it can be raised.
const MaxRank = 8

const defaultMaxWait = 2 * time.Second

// Strategy is how an allocator gets and keeps memory.
type Strategy uint8

// The strategies.
const (
	Pool Strategy = iota
	DriverPool
	Direct

	strategyCount
)

func (s Strategy) String() string {
	return display.Enum("Strategy", s, "pool", "driver", "direct")
}

// Resource returns raw memory, and the function that gives it back.
type Resource func(size int) (addr uintptr, release func() error, err error)

// Config describes an allocator. The root package documents the fields.
type Config struct {
	Name      string
	Kind      driver.Kind
	Strategy  Strategy
	Limit     int
	Budget    *Budget
	Reserve   int
	ChunkSize int
	PageSize  int
	MaxWait   time.Duration
	Resource  Resource
	Shareable bool
}

// CheckSize refuses a size that is negative or that no process could hold.
func CheckSize(what string, size int) error {
	if size < 0 {
		return fmt.Errorf("%s %d is negative", what, size)
	}
	if size > MaxSize {
		return fmt.Errorf("%s %d is above the greatest, %s", what, size, bytesize.Format(MaxSize))
	}
	return nil
}

func (c *Config) check() error {
	err := errors.Join(CheckSize("Reserve", c.Reserve), CheckSize("ChunkSize", c.ChunkSize), CheckSize("PageSize", c.PageSize))
	switch {
	case err != nil:
		return err
	case c.Kind >= driver.KindCount:
		return fmt.Errorf("%v is not a kind of memory", c.Kind)
	case c.Strategy >= strategyCount:
		return fmt.Errorf("%v is not a strategy", c.Strategy)
	case c.Limit < 0:
		return fmt.Errorf("the Limit %d is negative", c.Limit)
	case c.Limit > 0 && c.Reserve > c.Limit:
		return fmt.Errorf("the Reserve of %s is above the Limit of %s", bytesize.Format(c.Reserve), bytesize.Format(c.Limit))
	case c.Strategy == DriverPool && (c.Kind != driver.GPU || c.Resource != nil):
		return errors.New("the DriverPool strategy takes GPU memory from the driver, and no other Kind or Resource")
	case c.Strategy == Direct && c.Reserve > 0:
		return errors.New("the Direct strategy keeps no memory, so it cannot Reserve any")
	case c.Strategy != Pool && c.ChunkSize+c.PageSize > 0:
		return errors.New("only the Pool strategy has a ChunkSize or a PageSize")
	case c.PageSize > 0 && (c.Kind != driver.GPU || c.Resource != nil || c.ChunkSize > 0):
		return errors.New("only a pool of the driver's GPU memory with no ChunkSize has a PageSize")
	}
	return nil
}

// pageSize is the page size of a pool, or 0 and the reason that it is made of chunks.
func (c *Config) pageSize(drv driver.Device) (size int, whyChunks string, err error) {
	switch {
	case c.Resource != nil:
		return 0, "the memory comes from a Resource", nil
	case c.Kind != driver.GPU:
		return 0, "", nil
	case c.ChunkSize > 0:
		return 0, "ChunkSize is set", nil
	}
	if err := drv.Supports(driver.FeatureVirtualMemory); err != nil {
		if c.PageSize > 0 {
			return 0, "", err
		}
		return 0, err.Error(), nil
	}
	unit := drv.Info().PageSize
	size = c.PageSize
	if size == 0 {
		size = unit
	}
	if size%unit != 0 {
		return 0, "", fmt.Errorf("the PageSize %d is not a multiple of the device's %s", size, bytesize.Format(unit))
	}
	return size, "", nil
}
