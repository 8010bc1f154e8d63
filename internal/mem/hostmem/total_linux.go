package hostmem

import (
	"io/fs"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

func total() int {
	var info unix.Sysinfo_t
	if unix.Sysinfo(&info) != nil {
		return 0
	}
	return capByCgroup(os.DirFS("/"), int(info.Totalram)*int(info.Unit))
}

// capByCgroup lowers size to the tightest memory limit of this process's control groups and their ancestors.
func capByCgroup(root fs.FS, size int) int {
	groups, err := fs.ReadFile(root, "proc/self/cgroup")
	if err != nil {
		return size
	}
	for line := range strings.Lines(string(groups)) {
		fields := strings.SplitN(strings.TrimSpace(line), ":", 3)
		switch {
		case len(fields) < 3:
		case fields[1] == "":
			size = capByAncestors(root, "sys/fs/cgroup", fields[2], "memory.max", size)
		case slices.Contains(strings.Split(fields[1], ","), "memory"):
			size = capByAncestors(root, "sys/fs/cgroup/memory", fields[2], "memory.limit_in_bytes", size)
		}
	}
	return size
}

func capByAncestors(root fs.FS, mount, group, file string, size int) int {
	for group = path.Clean("/" + group); ; group = path.Dir(group) {
		// A missing file, or the word "max", means no limit.
		text, _ := fs.ReadFile(root, path.Join(mount, group, file))
		if limit, err := strconv.Atoi(strings.TrimSpace(string(text))); err == nil && limit > 0 {
			size = min(size, limit)
		}
		if group == "/" {
			return size
		}
	}
}
