//go:build !unix

package launch

import (
	"os"
	"os/exec"
	"syscall"
)

func isolate(*exec.Cmd) {}

// signalAll can only kill, and only the rank itself.
func signalAll(rank *os.Process, _ syscall.Signal) { _ = rank.Kill() }
