package observe

import (
	"errors"
	"fmt"
	"io"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/diag/tracelog"
	"github.com/gpumem/gpumem/internal/driver"
	"github.com/gpumem/gpumem/internal/ops/alloclog"
)

// LogConfig holds the settings of [StartLog].
type LogConfig struct {
	// Kinds is the memory to record. The default is [gpumem.GPU] alone, since a log does not tell kinds apart and
	// is replayed on one allocator.
	Kinds []gpumem.Kind

	_ struct{}
}

// Log streams a device's allocations as an RMM log, which gpumem replay reads.
type Log struct {
	live *tracelog.Live
	stop func() error
}

var errNoLog = errors.New("the log was never started; get one from StartLog")

// StartLog records to w until [Log.Close], or until dev closes. The log begins with the buffers that are live.
//
// A goroutine writes to w from a queue of 256 KiB. While that is full, allocation waits. If a write fails, or keeps
// allocation waiting for two seconds, the recording stops and the program goes on. w must not call the device.
func StartLog(dev *gpumem.Device, w io.Writer, config LogConfig) (*Log, error) {
	const op = "start a log"
	kinds, err := recordedKinds(config.Kinds)
	if err != nil {
		return nil, fail(op, err)
	}
	if w == nil {
		return nil, fail(op, errNoWriter)
	}
	d := (*core.Device)(dev)
	if err := d.Enter(); err != nil {
		return nil, fail(op, err)
	}
	defer d.Exit()
	l := &Log{live: tracelog.NewLive(w, tracelog.LiveConfig{
		Failed: func(err error) { d.Logger().Error("the allocation log has stopped", "error", err) },
	})}
	if l.stop, err = alloclog.Start(d, l.live, kinds); err != nil {
		return nil, fail(op, err)
	}
	return l, nil
}

// Err waits for what is queued to be written, and returns the error that has stopped the recording, or nil.
func (l *Log) Err() error {
	if l == nil || l.live == nil {
		return fail("record", errNoLog)
	}
	return fail("record", l.live.Flush())
}

// Close ends the recording, writes what is queued and returns [Log.Err]. It does not close the writer.
func (l *Log) Close() error {
	if l == nil || l.stop == nil {
		return nil
	}
	return fail("record", l.stop())
}

func recordedKinds(asked []gpumem.Kind) (kinds []driver.Kind, err error) {
	if len(asked) == 0 {
		return []driver.Kind{driver.GPU}, nil
	}
	for _, kind := range asked {
		if driver.Kind(kind) >= driver.KindCount {
			return nil, fmt.Errorf("%v is not a kind of memory", kind)
		}
		kinds = append(kinds, driver.Kind(kind))
	}
	return kinds, nil
}
