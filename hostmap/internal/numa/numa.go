// Package numa reads the machine's NUMA nodes, and places memory on one.
package numa

import (
	"fmt"
	"io/fs"
	"strconv"
	"strings"
)

// Root is the folder in which Linux describes the nodes.
const Root = "/sys/devices/system/node"

// Nearest returns node and its CPUs. A node of -1 is unknown and stays so, unless the machine has only one.
func Nearest(root fs.FS, node int) (nearest int, cpus []int, err error) {
	if node < 0 {
		online, _ := readList(root, "online") // A system without NUMA has no such file.
		if len(online) != 1 {
			return -1, nil, nil
		}
		node = online[0]
	}
	cpus, err = readList(root, fmt.Sprintf("node%d/cpulist", node))
	return node, cpus, err
}

// readList reads numbers in the kernel's form: "0-3,8".
func readList(root fs.FS, name string) (list []int, err error) {
	text, err := fs.ReadFile(root, name)
	if err != nil {
		return nil, err
	}
	for _, part := range strings.FieldsFunc(string(text), func(r rune) bool { return r == ',' || r == '\n' }) {
		from, to, isRange := strings.Cut(part, "-")
		if !isRange {
			to = from
		}
		first, firstErr := strconv.ParseUint(from, 10, 16)
		last, lastErr := strconv.ParseUint(to, 10, 16)
		if firstErr != nil || lastErr != nil || first > last {
			return nil, fmt.Errorf("%s: %q is neither a number nor a range", name, part)
		}
		for n := first; n <= last; n++ {
			list = append(list, int(n))
		}
	}
	return list, nil
}
