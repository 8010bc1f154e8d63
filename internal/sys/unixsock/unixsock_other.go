//go:build !linux

package unixsock

import (
	"errors"
	"net"
)

// PeerUser needs Linux.
func PeerUser(*net.UnixConn) (uid int, err error) { return 0, errors.ErrUnsupported }

// Process is the one that made a connection.
type Process struct{}

// PeerProcess needs Linux.
func PeerProcess(*net.UnixConn) *Process { return nil }

// Exited is never known.
func (*Process) Exited() bool { return false }

// Close has nothing to release.
func (*Process) Close() {}

// PeerPID needs Linux.
func PeerPID(*net.UnixConn) int { return 0 }

// FindProcess needs Linux.
func FindProcess(int, string) *Process { return nil }

// BirthOf is never known.
func BirthOf(int) string { return "" }

// Exiting is never known.
func Exiting(int) bool { return false }

// Stopped is never known.
func (*Process) Stopped() bool { return false }
