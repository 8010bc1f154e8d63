package core

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"sync"
	"time"
	"weak"

	"github.com/gpumem/gpumem/internal/driver"
)

// PeerPath is how another device's GPU memory is copied to this one's.
type PeerPath struct {
	Direct bool
	Reason string
}

// peerPaths remembers what has been found out about other devices, without keeping them from the collector.
type peerPaths struct {
	finding sync.Mutex
	known   sync.Map // PeerPath by weak.Pointer[Device]
}

// SharesDriver reports whether the devices can use each other's events and pinned memory.
func (d *Device) SharesDriver(other *Device) bool {
	return d == other || d.info.Backend == "cuda" && other.info.Backend == "cuda"
}

func (d *Device) sameGPU(other *Device) bool {
	return d.SharesDriver(other) && d.info.Ordinal == other.info.Ordinal
}

// PeerPath sets up and proves peer access the first time, which may wait for the work on both devices.
func (d *Device) PeerPath(from *Device) (PeerPath, error) {
	for _, dev := range [...]*Device{d, from} {
		if err := dev.Enter(); err != nil {
			return PeerPath{}, err
		}
		defer dev.Exit() //nolint:gocritic // Both must stay open for what follows.
	}
	switch {
	case d.sameGPU(from):
		return PeerPath{true, "both are the same device"}, nil
	case !d.SharesDriver(from):
		return PeerPath{false, "the host device shares no memory with another device"}, nil
	}
	key := weak.Make(from)
	if path, ok := d.peers.known.Load(key); ok {
		return path.(PeerPath), nil
	}
	d.peers.finding.Lock()
	defer d.peers.finding.Unlock()
	if path, ok := d.peers.known.Load(key); ok {
		return path.(PeerPath), nil
	}
	path, err := d.findPeerPath(from)
	if err != nil {
		return PeerPath{}, fmt.Errorf("set up peer access to %s: %w", from.name, err)
	}
	d.logger.Info("chose a path for copies", "from", from.name, "direct", path.Direct, "reason", path.Reason)
	d.peers.known.Store(key, path)
	return path, nil
}

func (d *Device) findPeerPath(from *Device) (PeerPath, error) {
	err := d.drv.EnablePeer(from.drv.AsPeer())
	if err == nil {
		err = d.provePeer(from)
	}
	if errors.Is(err, errors.ErrUnsupported) {
		return PeerPath{false, err.Error()}, nil
	}
	return PeerPath{true, "peer access is enabled, and a test copy arrived intact"}, err
}

// provePeer makes a small copy, since some machines offer peer access and then lose the bytes.
func (d *Device) provePeer(from *Device) error {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	sent, arrived := []byte(rand.Text()), []byte(rand.Text())
	return from.withSample(ctx, sent, func(src Buffer, srcStream *Stream) error {
		return d.withSample(ctx, arrived, func(dst Buffer, s *Stream) error {
			if err := withPeerCopy(dst, s, src, srcStream, peerCopy.direct); err != nil {
				return err
			}
			if err := dst.Download(ctx, s, arrived); err != nil || bytes.Equal(arrived, sent) {
				return err
			}
			return fmt.Errorf("%w: a test copy by peer access gave wrong bytes; check the machine's IOMMU and PCIe ACS settings",
				errors.ErrUnsupported)
		})
	})
}

// withSample calls use with a stream of its own and GPU memory that holds data.
func (d *Device) withSample(ctx context.Context, data []byte, use func(Buffer, *Stream) error) error {
	s, err := d.NewStream(0)
	if err != nil {
		return err
	}
	defer s.Close()
	b, err := d.Default(driver.GPU).Alloc(s, len(data))
	if err != nil {
		return err
	}
	defer b.Free()
	if err := b.Upload(ctx, s, data); err != nil {
		return err
	}
	return use(b, s)
}
