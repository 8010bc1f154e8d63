//go:build linux && cgo

package main

// #include "internal.h"
import "C"

import (
	"errors"
	"fmt"

	"github.com/gpumem/gpumem/internal/driver"
)

//export gpumem_go_device_allow_peer
func gpumem_go_device_allow_peer(handle, peerHandle C.gpumem_device) C.gpumem_status {
	return devices.with(handle, func(d *device) error {
		peer, err := devices.get(peerHandle)
		if err != nil || peer == d {
			return err
		}
		if err := allowPeer(d.Core().Driver(), peer.Core().Driver()); err != nil {
			return fmt.Errorf("let %s reach %s: %w", peer.Core().Info().Name(), d.Core().Info().Name(), err)
		}
		return nil
	})
}

func allowPeer(device, peer driver.Device) error {
	owner, user := device.Optional().Peers, peer.Optional().Peers
	if owner == nil || user == nil {
		return fmt.Errorf("%w: only GPUs have peers", errors.ErrUnsupported)
	}
	if err := user.EnablePeer(owner.AsPeer()); err != nil {
		return err
	}
	return owner.OpenToPeer(user.AsPeer())
}
