package pagecache

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/gpumem/gpumem/internal/testutil/must"
)

func TestBothWaysOfCountingTellColdFromCached(t *testing.T) {
	const size = 8 << 20
	path, offsets := filepath.Join(t.TempDir(), "f"), []int64{0, 1<<20 + 1, 3 << 20, 5 << 20, size - 1}
	must.Pass(t, os.WriteFile(path, make([]byte, size), 0o600))
	f := must.Get(os.Open(path))
	defer f.Close()
	fd := int(f.Fd())
	mapped, err := countMapped(fd, size, offsets)
	if err != nil {
		t.Skip("mincore does not tell here:", err)
	}
	readable, err := countReadable(fd, offsets)
	if mapped != len(offsets) || err == nil && readable != len(offsets) {
		t.Errorf("of a file that was just written, %d and %d of %d are cached", mapped, readable, len(offsets))
	}
	must.Pass(t, Evict(path))
	if must.Get(countMapped(fd, size, offsets)) > 0 || err != nil {
		t.Skip("the file system keeps its files in memory, or has no reads that do not wait:", err)
	}
	if readable := must.Get(countReadable(fd, offsets)); readable > len(offsets)/2 {
		t.Errorf("%d of %d are cached after an eviction", readable, len(offsets))
	}
}
