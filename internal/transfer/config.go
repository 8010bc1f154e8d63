package transfer

import (
	"runtime"

	"github.com/gpumem/gpumem/internal/format/bytesize"
)

// Config holds an engine's settings. Sizes are in bytes.
type Config struct {
	// The ring has Slots slots of SlotSize. One stream holds at most StreamSlots of them, and Reserve of them are
	// kept for streams that have caught up with their work.
	SlotSize, Slots, StreamSlots, Reserve int
	// Users' readers fill at most ReadSlots at once, and StreamReadSlots for one stream. Both leave some to the transfers
	// that cannot hang.
	ReadSlots, StreamReadSlots int
	// FenceEvery is how many slots that uploads have filled share one fence.
	FenceEvery int

	// A transfer of up to SerialMax stays on the calling goroutine. It goes in steps of at least MinStep, so that the
	// CPU copies one while the device copies another.
	SerialMax, MinStep int
	// A larger one is split among up to Workers goroutines, in pieces from MinPiece to SlotSize.
	Workers, MinPiece int

	// An upload from BypassMin to ColdAbove is staged with non-temporal stores, which keep its source in the caches. A
	// smaller one is staged through the caches, because the driver reads it back with the CPU.
	BypassMin int
	// A transfer above ColdAbove fits no cache.
	ColdAbove int
	// LinkWorkers is how many workers it usually takes to saturate the link to the GPU with cached stores. With fewer,
	// uploads above ColdAbove start with non-temporal stores.
	LinkWorkers int

	// DirectMin is the size from which it pays to ask the driver whether a slice is pinned already.
	DirectMin int

	// Bounces are for copies between Host and GPU buffers, and Relays for copies to a device with no direct path.
	Bounces, Relays AreaConfig
}

// AreaConfig has the two sizes of an Area, and how many can be Large.
type AreaConfig struct{ Large, MostLarge, Small int }

// Defaults are the settings for this machine.
//
// Cutting a copy into pieces costs a tenth even with no staging, and larger slots are no faster.
func Defaults() Config {
	processors := runtime.GOMAXPROCS(0)
	return Config{
		SlotSize: 2 * bytesize.MiB, Slots: 48, StreamSlots: 28, Reserve: 8,
		ReadSlots: 28, StreamReadSlots: 24,
		FenceEvery: 4,
		SerialMax:  1536 * bytesize.KiB, MinStep: 256 * bytesize.KiB,
		Workers: min(processors-processors/8, 14), MinPiece: 256 * bytesize.KiB,
		BypassMin: 32 * bytesize.KiB, ColdAbove: 64 * bytesize.MiB, LinkWorkers: 11,
		DirectMin: 256 * bytesize.KiB,
		Bounces:   AreaConfig{Large: 4 * bytesize.MiB, MostLarge: 16, Small: 256 * bytesize.KiB},
		Relays:    AreaConfig{Large: 16 * bytesize.MiB, MostLarge: 4, Small: bytesize.MiB},
	}
}

// maxSteps bounds the copies of a transfer on one goroutine, since each costs microseconds.
const maxSteps = 3

// step is the size of each copy in a transfer that stays on the calling goroutine.
func (c *Config) step(size int) int {
	return min(max(c.MinStep, bytesize.RoundUp((size+maxSteps-1)/maxSteps, alignment)), c.SlotSize)
}

// split chooses the piece size and the number of goroutines for a transfer that runs in parallel.
func (c *Config) split(size int) (piece, workers int) {
	// Two pieces each, so that those who start first make up for those who are slow to wake.
	piece = min(bytesize.RoundUp(max(size/(2*c.Workers), c.MinPiece), alignment), c.SlotSize)
	return piece, max(1, min(c.Workers, size/(2*piece)))
}
