package unixsock

import (
	"errors"
	"net"
	"time"

	"golang.org/x/sys/unix"
)

// PeerUser is the effective user of the other process when it connected.
func PeerUser(conn *net.UnixConn) (uid int, err error) {
	peer, err := peerCredentials(conn)
	if err != nil {
		return 0, err
	}
	return int(peer.Uid), nil
}

func peerCredentials(conn *net.UnixConn) (peer *unix.Ucred, err error) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return nil, err
	}
	closed := raw.Control(func(fd uintptr) { peer, err = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED) })
	return peer, errors.Join(closed, err)
}

// Read reads once, with room for mostFDs descriptors. They are close-on-exec, and the caller's to close. lost says
// that the kernel dropped some.
func Read(conn *net.UnixConn, p []byte, mostFDs int) (n int, fds []int, lost bool, err error) {
	control := make([]byte, unix.CmsgSpace(4*mostFDs))
	n, used, flags, _, err := conn.ReadMsgUnix(p, control)
	if err != nil {
		return 0, nil, false, err
	}
	messages, err := unix.ParseSocketControlMessage(control[:used])
	for i := range messages {
		some, _ := unix.ParseUnixRights(&messages[i]) // Other kinds carry none.
		fds = append(fds, some...)
	}
	return n, fds, flags&unix.MSG_CTRUNC != 0, err
}

// Write writes once, with the descriptors. The kernel counts those that a user has sent and nobody has received yet
// against the descriptor limit, so a refusal on that ground is tried again for a while.
func Write(conn *net.UnixConn, p []byte, fds []int) (n int, err error) {
	const patience = 10 * time.Second
	var rights []byte
	if len(fds) > 0 {
		rights = unix.UnixRights(fds...)
	}
	for start := time.Now(); ; time.Sleep(time.Millisecond) {
		if n, _, err = conn.WriteMsgUnix(p, rights, nil); !errors.Is(err, unix.ETOOMANYREFS) || time.Since(start) > patience {
			return n, err
		}
	}
}
