package transfer

import (
	"runtime"

	"github.com/gpumem/gpumem/internal/bytesize"
)

// Config holds an engine's settings. Sizes are in bytes.
type Config struct {
	// The ring has Slots slots of SlotSize. One stream holds at most StreamSlots of them, and Reserve of them are
	// kept for streams that have caught up with their work.
	SlotSize, Slots, StreamSlots, Reserve int
	// FenceEvery is how many slots that uploads have filled share one fence.
	FenceEvery int

	// A transfer of up to SerialMax stays on the calling goroutine. It goes in steps of UploadStep or DownloadStep,
	// so that the CPU copies one while the device copies another.
	SerialMax, UploadStep, DownloadStep int
	// A larger one is shared by up to Workers goroutines, in pieces from MinPiece to SlotSize.
	Workers, MinPiece int

	// DirectMin is the size from which it pays to ask the driver whether a slice is pinned already.
	DirectMin int
}

// Defaults are the settings for this machine.
func Defaults() Config {
	processors := runtime.GOMAXPROCS(0)
	return Config{
		SlotSize: 2 * bytesize.MiB, Slots: 48, StreamSlots: 28, Reserve: 8,
		FenceEvery: 4,
		SerialMax:  2 * bytesize.MiB, UploadStep: 256 * bytesize.KiB, DownloadStep: 256 * bytesize.KiB,
		Workers: min(processors-processors/8, 14), MinPiece: 256 * bytesize.KiB,
		DirectMin: 256 * bytesize.KiB,
	}
}

// split chooses the piece size and the number of goroutines for a transfer that is shared out.
func (c *Config) split(size int) (piece, workers int) {
	// Two pieces each, so that those who start first make up for those who are slow to wake.
	piece = min(bytesize.RoundUp(max(size/(2*c.Workers), c.MinPiece), alignment), c.SlotSize)
	return piece, max(1, min(c.Workers, size/(2*piece)))
}
