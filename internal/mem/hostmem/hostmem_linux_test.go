package hostmem

import (
	"testing"
	"testing/fstest"
)

func TestCgroupLimits(t *testing.T) {
	for want, files := range map[int]map[string]string{
		1000: {"proc/self/cgroup": "0::/a\n", "sys/fs/cgroup/a/memory.max": "max\n"},
		300:  {"proc/self/cgroup": "0::/a/b\n", "sys/fs/cgroup/a/b/memory.max": "500\n", "sys/fs/cgroup/a/memory.max": "300\n"},
		200:  {"proc/self/cgroup": "3:cpu:/\n2:memory:/hidden\n", "sys/fs/cgroup/memory/memory.limit_in_bytes": "200\n"},
	} {
		root := fstest.MapFS{}
		for name, text := range files {
			root[name] = &fstest.MapFile{Data: []byte(text)}
		}
		if got := capByCgroup(root, 1000); got != want {
			t.Errorf("%v: got %d, want %d", files, got, want)
		}
	}
	if Total() <= 0 {
		t.Errorf("Total = %d", Total())
	}
}

func TestAllocPinnableIsAligned(t *testing.T) {
	const size, align = 3 * HugePage, 1 << 32
	addr, err := AllocPinnable(size, align, 0)
	if err != nil {
		t.Fatal(err)
	}
	Touch(addr, size)
	if addr%align != 0 || Unmapped(addr+size-1) || !Unmapped(1) {
		t.Errorf("the region at %#x is misaligned, or Unmapped is wrong", addr)
	}
	if err := Free(addr, size); err != nil {
		t.Error(err)
	}
}

func TestAllocPinnableFitsLargerHugePages(t *testing.T) {
	const huge = 512 << 20
	defer func(actual func() int) { systemHugePage = actual }(systemHugePage)
	systemHugePage = func() int { return huge }
	for range 3 { // Neighbours of this size cannot all be aligned by chance.
		const size = huge + HugePage
		addr, err := AllocPinnable(size, HugePage, -1)
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = Free(addr, size) })
		if addr%huge != 0 {
			t.Errorf("the region at %#x holds no whole huge page", addr)
		}
	}
}
