package ops

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"time"
	"weak"

	"github.com/gpumem/gpumem/internal/core"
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

func (p *peerPaths) forgetCollected() {
	for key := range p.known.Range {
		if key.(weak.Pointer[core.Device]).Value() == nil {
			p.known.Delete(key)
		}
	}
}

func sameGPU(d *core.Device, other *core.Device) bool {
	return d.SharesDriver(other) && d.Info().Ordinal == other.Info().Ordinal
}

// FindPeerPath sets up and proves peer access the first time, which may wait for the work on both devices.
func FindPeerPath(d *core.Device, from *core.Device) (PeerPath, error) {
	for _, dev := range [...]*core.Device{d, from} {
		if err := dev.Enter(); err != nil {
			return PeerPath{}, err
		}
		defer dev.Exit() //nolint:gocritic // Both must stay open for what follows.
	}
	switch {
	case sameGPU(d, from):
		return PeerPath{true, "both are the same device"}, nil
	case !d.SharesDriver(from):
		return PeerPath{false, "the host device shares no memory with another device"}, nil
	}
	key := weak.Make(from)
	if path, ok := stateOf(d).peers.known.Load(key); ok {
		return path.(PeerPath), nil
	}
	stateOf(d).peers.finding.Lock()
	defer stateOf(d).peers.finding.Unlock()
	if path, ok := stateOf(d).peers.known.Load(key); ok {
		return path.(PeerPath), nil
	}
	path, err := enablePeer(d, from)
	if err != nil {
		return PeerPath{}, fmt.Errorf("set up peer access to %s: %w", from.Info().Name(), err)
	}
	d.Logger().Info("chose a path for copies", "from", from.Info().Name(), "direct", path.Direct, "reason", path.Reason)
	stateOf(d).peers.forgetCollected()
	stateOf(d).peers.known.Store(key, path)
	return path, nil
}

func enablePeer(d *core.Device, from *core.Device) (PeerPath, error) {
	err := d.Driver().Optional().EnablePeer(from.Driver().Optional().AsPeer())
	if err == nil {
		err = provePeer(d, from)
	}
	if errors.Is(err, errors.ErrUnsupported) {
		return PeerPath{false, err.Error()}, nil
	}
	return PeerPath{true, "peer access is enabled, and a test copy arrived intact"}, err
}

// provePeer makes a small copy, since some machines offer peer access and then lose the bytes.
func provePeer(d *core.Device, from *core.Device) error {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	// Random bytes cannot be left over from an earlier test, so they can only have come by the copy.
	sent, arrived := fmt.Appendf(nil, "%016x", rand.Uint64()), fmt.Appendf(nil, "%016x", rand.Uint64())
	return withSample(ctx, from, sent, func(src core.Buffer, srcStream *core.Stream) error {
		return withSample(ctx, d, arrived, func(dst core.Buffer, s *core.Stream) error {
			err := withPeerCopy(dst, s, src, srcStream, func(c peerCopy) error {
				if err := c.openSource(); err != nil {
					return err
				}
				return c.direct()
			})
			if err != nil {
				return err
			}
			if err := Download(ctx, dst, s, arrived); err != nil || bytes.Equal(arrived, sent) {
				return err
			}
			return fmt.Errorf("%w: a test copy by peer access gave wrong bytes; check the machine's IOMMU and PCIe ACS settings",
				errors.ErrUnsupported)
		})
	})
}

// withSample calls use with a stream of its own and GPU memory that holds data.
func withSample(ctx context.Context, d *core.Device, data []byte, use func(core.Buffer, *core.Stream) error) error {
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
	if err := Upload(ctx, b, s, data); err != nil {
		return err
	}
	return use(b, s)
}
