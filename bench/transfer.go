package main

import (
	"context"
	"errors"

	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/measure"
)

func init() { register("transfer", benchTransfer) }

func benchTransfer(b *bench) (err error) {
	rig, err := measure.NewTimer(b.dev, b.Runs, b.Peers)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, rig.Close()) }()
	large := b.scaled(bytesize.GiB)
	c, err := rig.Copy(context.Background(), large, true)
	if err != nil {
		return err
	}
	slice := " a Go slice of " + bytesize.Format(large)
	upload := microseconds(us, c.Upload.Ours)
	b.add(faster("Upload"+slice, 5, upload, microseconds("driver", c.Upload.Driver)))
	b.add(faster("Upload"+slice+", against the link", 0.8, upload, microseconds("driver, pinned", c.PinnedUpload.Driver)))
	b.add(faster("Download into"+slice, 2.5, microseconds(us, c.Download.Ours), microseconds("driver", c.Download.Driver)))

	for size := 64; size <= large/16; size *= 2 {
		if c, err = rig.Copy(context.Background(), size, false); err != nil {
			return err
		}
		name := bytesize.Format(size) + " and wait"
		b.add(within("Upload "+name, 1.2, microseconds(us, c.Upload.Ours), microseconds("driver", c.Upload.Driver)))
		b.add(within("Download "+name, 1.2, microseconds(us, c.Download.Ours), microseconds("driver", c.Download.Driver)))
	}
	return nil
}

// microseconds takes 0 for a peer that was not measured.
func microseconds(who string, nanoseconds float64) figure {
	if nanoseconds == 0 {
		return failed(who, errNoPeers)
	}
	return figure{Who: who, Value: nanoseconds / 1e3, Unit: "us"}
}
