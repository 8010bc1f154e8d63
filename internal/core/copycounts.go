package core

import (
	"sync/atomic"

	"github.com/gpumem/gpumem/internal/driver"
)

// Direction is which way a copy goes. Managed memory counts as the device's.
type Direction uint8

// The directions.
const (
	HostToHost Direction = iota
	HostToDevice
	DeviceToHost
	DeviceToDevice
	FromPeer // counted on the destination's device
	DirectionCount
)

var directions = func() (table [driver.KindCount][driver.KindCount]Direction) {
	for other := range driver.KindCount {
		for _, kind := range []driver.Kind{driver.GPU, driver.Managed} {
			table[kind][other] |= HostToDevice
			table[other][kind] |= DeviceToHost
		}
	}
	return table
}()

// DirectionOf classifies a copy within one device.
func DirectionOf(dst, src driver.Kind) Direction { return directions[dst][src] }

// copyCounts are the bytes that users have asked to copy. The steps of a staged copy are not counted again.
type copyCounts struct {
	_     [cacheLine]byte
	bytes [DirectionCount]atomic.Int64
	_     [cacheLine]byte
}

// CountCopy counts a copy unless it failed, and returns err.
func (d *Device) CountCopy(way Direction, size int, err error) error {
	if err == nil && size > 0 {
		d.copied.bytes[way].Add(int64(size))
	}
	return err
}

// Copied is the bytes that have been queued for copying.
func (d *Device) Copied(way Direction) int64 { return d.copied.bytes[way].Load() }
