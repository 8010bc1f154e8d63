package unixsock

import (
	"errors"
	"net"
	"os"

	"golang.org/x/sys/unix"
)

// Process is the one that made a connection.
type Process struct {
	pid   int      // 0 if it is in another PID namespace
	pidfd *os.File // only then, since a number costs no descriptor
}

// PeerProcess is nil if the peer is this process, or if its end could not be seen. That is so for one in another PID
// namespace before Linux 6.5.
func PeerProcess(conn *net.UnixConn) (p *Process) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return nil
	}
	_ = raw.Control(func(fd uintptr) { // It fails only on a closed connection, which leaves p nil.
		peer, err := unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED)
		switch {
		case err != nil || int(peer.Pid) == os.Getpid():
		case peer.Pid > 0:
			p = &Process{pid: int(peer.Pid)}
		default:
			if pidfd, err := unix.GetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_PEERPIDFD); err == nil {
				p = &Process{pidfd: os.NewFile(uintptr(pidfd), "pidfd")}
			}
		}
	})
	return p
}

// Exited reports whether all the process's threads have ended. It is false in doubt, as when the number has been reused.
func (p *Process) Exited() bool {
	if p.pidfd != nil {
		return readable(int(p.pidfd.Fd()))
	}
	pidfd, err := unix.PidfdOpen(p.pid, 0)
	if err != nil { // This way takes a process for alive until its parent has waited for it.
		return errors.Is(unix.Kill(p.pid, 0), unix.ESRCH)
	}
	defer unix.Close(pidfd)
	return readable(pidfd)
}

func readable(fd int) bool {
	fds := []unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}} //nolint:gosec // A descriptor fits.
	_, err := unix.Poll(fds, 0)
	return err == nil && fds[0].Revents&unix.POLLIN != 0
}

// Close works on a nil Process too.
func (p *Process) Close() {
	if p != nil && p.pidfd != nil {
		p.pidfd.Close()
	}
}
