package testkit

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"
)

const holderVariable = "GPUMEM_TEST_HOLDS_NETWORK"

// A test binary that is started with holderVariable only keeps its network namespace alive, until its input ends.
func init() {
	if os.Getenv(holderVariable) == "" {
		return
	}
	if raiseLoopback() == nil {
		fmt.Println("up")
		_, _ = io.Copy(io.Discard, os.Stdin)
	}
	os.Exit(0)
}

func raiseLoopback() error {
	socket, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM, 0)
	request, badName := unix.NewIfreq("lo")
	if err := errors.Join(err, badName); err != nil {
		return err
	}
	request.SetUint16(unix.IFF_UP)
	return unix.IoctlIfreq(socket, unix.SIOCSIFFLAGS, request)
}

// LoopbackOnly returns what to put before commands so that they share a network with no interface but loopback.
// torchrun and mpirun listen on every one, whatever they are told. It is empty where the system allows no such network.
func LoopbackOnly(tb testing.TB) []string {
	tb.Helper()
	holder := exec.CommandContext(tb.Context(), "/proc/self/exe")
	holder.Env = append(os.Environ(), holderVariable+"=1")
	holder.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags:  syscall.CLONE_NEWUSER | syscall.CLONE_NEWNET,
		UidMappings: []syscall.SysProcIDMap{{HostID: os.Getuid(), Size: 1}},
		GidMappings: []syscall.SysProcIDMap{{HostID: os.Getgid(), Size: 1}},
	}
	_, noInput := holder.StdinPipe()
	output, err := holder.StdoutPipe()
	if err = errors.Join(noInput, err); err == nil {
		err = holder.Start()
	}
	var enter []string
	if err == nil {
		tb.Cleanup(func() { _ = holder.Wait() }) // The end of the test's context kills it.
		enter = []string{"nsenter", "--user", "--net", "--preserve-credentials", "--target", fmt.Sprint(holder.Process.Pid)}
		_, err = bufio.NewReader(output).ReadString('\n')
	}
	if err == nil {
		err = exec.CommandContext(tb.Context(), enter[0], append(enter[1:], "true")...).Run()
	}
	if err != nil {
		tb.Logf("the commands use the machine's network: %v", err)
		return nil
	}
	return enter
}
