//go:build unix

package launch

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"sync"
	"syscall"
	"time"
)

// janitorScript reads "+ N" for a process group that has started, and "- N" for one that has ended. Its input ends only
// if this process dies.
const janitorScript = `
trap '' HUP INT QUIT TERM
groups=' '
while read -r change group; do
	case $change in
	+) groups="$groups$group " ;;
	-) groups="${groups%% $group *} ${groups#* $group }" ;;
	esac
done
for group in $groups; do kill -s KILL -- "-$group"; done
rm -rf -- "$1" || { sleep 1; rm -rf -- "$1"; }`

// janitor is a process that kills the ranks' process groups and removes the job's folder if this process is killed.
// It is a shell, so that killing every gpumem by name spares it. A nil janitor does nothing.
type janitor struct {
	process *exec.Cmd
	mu      sync.Mutex
	input   *os.File
}

// startJanitor gives nil where there is no shell, since a job can do without.
func startJanitor(folder string) *janitor {
	read, write, err := os.Pipe()
	if err != nil {
		return nil
	}
	defer read.Close()
	cmd := exec.CommandContext(context.Background(), "/bin/sh", "-c", janitorScript, "janitor", folder)
	cmd.Stdin, cmd.SysProcAttr = read, &syscall.SysProcAttr{Setsid: true}
	if cmd.Start() != nil {
		write.Close()
		return nil
	}
	return &janitor{process: cmd, input: write}
}

func (j *janitor) watch(leader *os.Process)  { j.tell("+", leader) }
func (j *janitor) forget(leader *os.Process) { j.tell("-", leader) }

func (j *janitor) tell(change string, leader *os.Process) {
	if j == nil {
		return
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	_ = j.input.SetWriteDeadline(time.Now().Add(time.Second))
	if _, err := fmt.Fprintln(j.input, change, leader.Pid); err != nil {
		_ = j.process.Process.Kill() // With a wrong list, it could kill a stranger that has reused a number.
	}
}

func (j *janitor) dismiss() {
	if j != nil {
		_ = j.process.Process.Kill()
		_ = j.process.Wait() // It reports the kill.
		j.input.Close()
	}
}
