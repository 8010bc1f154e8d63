package unixsock

import (
	"bytes"
	"fmt"
	"net"
	"os"
)

// PeerPID is 0 if the other process is in a PID namespace that this one does not see.
func PeerPID(conn *net.UnixConn) int {
	peer, err := peerCredentials(conn)
	if err != nil { // The connection is closed.
		return 0
	}
	return int(peer.Pid)
}

// FindProcess is nil unless the process with this number has the birth that BirthOf once gave.
func FindProcess(pid int, birth string) *Process {
	if birth != "" && BirthOf(pid) == birth {
		return &Process{pid: pid}
	}
	return nil
}

// BirthOf tells a process from others that have had its number. It is "" if that cannot be seen.
func BirthOf(pid int) string {
	const startTime = 22
	return (&Process{pid: pid}).statField(startTime)
}

// Stopped reports whether a signal or a debugger has stopped the process.
func (p *Process) Stopped() bool {
	const state = 3
	now := p.statField(state)
	return now == "T" || now == "t"
}

// Exiting reports whether a process is on its way out. Its address space goes first, then its sockets and the GPU's driver,
// which can take many seconds. One that only waits for its parent has finished.
func Exiting(pid int) bool {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	has := func(line string) bool { return bytes.Contains(status, []byte("\n"+line)) }
	return err == nil && !has("VmSize:") && (!has("State:\tZ") || !has("Threads:\t1\n"))
}

// statField counts as proc(5) does. The second field is a name in brackets, which may hold anything.
func (p *Process) statField(number int) string {
	if p == nil || p.pid <= 0 {
		return ""
	}
	stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", p.pid)) // A failure leaves no fields.
	if fields := bytes.Fields(stat[bytes.LastIndexByte(stat, ')')+1:]); number-3 < len(fields) {
		return string(fields[number-3])
	}
	return ""
}
