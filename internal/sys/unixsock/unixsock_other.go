//go:build !linux

package unixsock

import (
	"errors"
	"net"
)

// PeerUser needs Linux.
func PeerUser(*net.UnixConn) (uid int, err error) { return 0, errors.ErrUnsupported }
