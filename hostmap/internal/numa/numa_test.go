package numa

import (
	"fmt"
	"testing"
	"testing/fstest"
)

func TestNearest(t *testing.T) {
	for _, c := range []struct {
		online string
		node   int
		want   string
	}{
		{"0-3\n", 1, "1 [2 3 4 8 10 11] <nil>"},
		{"0-3\n", -1, "-1 [] <nil>"},
		{"0\n", -1, "0 [0 1] <nil>"},
		{"", -1, "-1 [] <nil>"},
		{"0-3\n", 2, "2 [] <nil>"},
		{"0-3\n", 3, `3 [] node3/cpulist: "5-1" is neither a number nor a range`},
	} {
		root := fstest.MapFS{
			"online": {Data: []byte(c.online)}, "node0/cpulist": {Data: []byte("0-1\n")}, "node1/cpulist": {Data: []byte("2-4,8,10-11\n")},
			"node2/cpulist": {Data: []byte("\n")}, "node3/cpulist": {Data: []byte("5-1\n")},
		}
		if got := fmt.Sprint(Nearest(root, c.node)); got != c.want {
			t.Errorf("node %d of %q: got %s, want %s", c.node, c.online, got, c.want)
		}
	}
}
