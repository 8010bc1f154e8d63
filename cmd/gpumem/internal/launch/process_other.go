//go:build !unix

package launch

import (
	"os"
	"os/exec"
	"syscall"
)

func setProcessGroup(*exec.Cmd) {}

// signalGroup can only kill, and only the rank itself.
func signalGroup(rank *os.Process, _ syscall.Signal) { _ = rank.Kill() }
