package safetensors_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/sys/pagecache"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/safetensors"
)

// directFile writes a file, and skips the test if it cannot be read directly.
func directFile(t *testing.T, data []byte) (path string) {
	path = filepath.Join(folderOf(t, map[string][]byte{"w": data}), "w")
	f := must.Get(os.Open(path))
	defer f.Close()
	if err := pagecache.Bypass(f); err != nil {
		t.Skip("no direct I/O here:", err)
	}
	return path
}

func evict(t *testing.T, path string) {
	must.Pass(t, pagecache.Evict(path))
	f := must.Get(os.Open(path))
	defer f.Close()
	size := must.Get(f.Stat()).Size()
	if cached, err := pagecache.Count(f, size, []int64{size / 2}); err != nil || cached > 0 {
		t.Skip("no file is known to be cold here:", err)
	}
}

func TestDirectIOIsForColdFiles(t *testing.T) {
	s, _ := newStream(t)
	file, part := matrix(17, 1<<20)
	path := directFile(t, file)
	m := open(t, path)
	expect := func(m *safetensors.Model, method safetensors.ReadMethod, reason string, opts ...safetensors.LoadOption) {
		t.Helper()
		if reads := loadAndCompare(t, s, m, part(0, 0, 1), opts...); len(reads) != 1 || reads[0].Method != method || !strings.Contains(reads[0].Reason, reason) {
			t.Errorf("got %+v, want %s since %q", reads, method, reason)
		}
	}
	evict(t, path)
	expect(m, safetensors.Direct, "not cached")
	expect(openFS(t, os.DirFS(filepath.Dir(path)), "w"), safetensors.Direct, "not cached") // The first load left it cold.
	expect(m, safetensors.Buffered, "turned off", safetensors.WithDirectIO(false))
	expect(m, safetensors.Buffered, "is cached")
	expect(m, safetensors.Direct, "required", safetensors.WithDirectIO(true))

	evict(t, path)
	if reads := loadAndCompare(t, s, m, map[string][]byte{"before": noise(3)}); reads[0].Method != safetensors.Buffered {
		t.Errorf("a small load gave %+v", reads)
	}
	// The open file still loads, but cannot be opened again for direct reads.
	m = open(t, path)
	must.Pass(t, os.Rename(path, path+".moved"))
	evict(t, path+".moved")
	expect(m, safetensors.Buffered, "direct I/O failed: no such file")
	_, err := m.Load(t.Context(), s, s.Device().Allocator(gpumem.GPU), safetensors.WithDirectIO(true))
	wantError(t, err, "direct I/O is required", "no such file")
}

func TestAPartlyCachedFileGoesByItsLargerShare(t *testing.T) {
	s, _ := newStream(t)
	file, part := matrix(32, 1<<20)
	path := directFile(t, file)
	m := open(t, path)
	f := must.Get(os.Open(path))
	defer f.Close()
	for quarters, want := range map[int]safetensors.ReadMethod{1: safetensors.Direct, 3: safetensors.Buffered} {
		evict(t, path)
		tail := make([]byte, len(file)/4*quarters) // The system cannot read ahead of the end.
		must.Get(f.ReadAt(tail, int64(len(file)-len(tail))))
		if reads := loadAndCompare(t, s, m, part(0, 0, 1)); len(reads) != 1 || reads[0].Method != want {
			t.Errorf("with %d quarters cached, got %+v", quarters, reads)
		}
	}
}

func TestDirectReadsCloseNoFileThatTheModelKeptOpen(t *testing.T) {
	s, a := newStream(t)
	directFile(t, noise(1))
	const shards = 8
	files, want := map[string][]byte{}, map[string][]byte{}
	for i := range shards {
		name := fmt.Sprint(i)
		want[name] = []byte(name)
		files[fmt.Sprintf("model-%05d-of-%05d.safetensors", i+1, shards)] = encode(rawBytes(name, want[name]))
	}
	folder := folderOf(t, files)
	m := open(t, folder)
	remove := safetensors.WithProgress(func(done, _ int) {
		if done == 0 {
			must.Pass(t, os.RemoveAll(folder))
		}
	})
	must.Pass(t, must.Get(m.Load(t.Context(), s, a, safetensors.WithDirectIO(true), remove)).Free())
	loadAndCompare(t, s, m, want)
}

func TestDirectReadsOfAPartAreLittleMoreThanIt(t *testing.T) {
	s, _ := newStream(t)
	const size, ranks = 8 << 20, 4
	for _, c := range []struct{ dim, columns, most int }{
		{0, 4096, size/ranks + 3*pagecache.Block},
		{1, 256 << 10, size / ranks * 17 / 16}, // a block more for each row
		{1, 4096, size + 8*pagecache.Block},    // Every block holds some of the part.
	} {
		file, part := matrix(size/c.columns, c.columns)
		m := open(t, directFile(t, file))
		reads := loadAndCompare(t, s, m, part(c.dim, 3, ranks), everyPart(safetensors.Split(c.dim, 3, ranks)), safetensors.WithDirectIO(true))
		if len(reads) != 1 || reads[0].Method != safetensors.Direct || reads[0].Bytes > int64(c.most) {
			t.Errorf("%+v gave %+v", c, reads)
		}
	}
}

func TestShortRowsOfAColdFileShareThePageCache(t *testing.T) {
	s, _ := newStream(t)
	rows, columns := noise(16<<20), noise(8)
	path := directFile(t, encode(rawBytes("rows", rows), stored{"columns", "U8", []int{2, 4}, columns}))
	m := open(t, path)
	evict(t, path)
	want := map[string][]byte{"rows": rows, "columns": {columns[0], columns[1], columns[4], columns[5]}}
	reads := loadAndCompare(t, s, m, want, safetensors.WithParts(func(info safetensors.Info) (whole safetensors.Part) {
		if info.Name == "columns" {
			return safetensors.Split(1, 0, 2)
		}
		return whole
	}))
	if len(reads) != 2 || reads[0].Method != safetensors.Direct || reads[1].Method != safetensors.Buffered || reads[1].Bytes != 6 {
		t.Errorf("got %+v", reads)
	}
}

func TestColumnsOfAColdFileAreReadWithoutTheirGaps(t *testing.T) {
	s, _ := newStream(t)
	const rows, rowBytes = 2400, 28672 * 2 // the rows of Llama 70B's down_proj, in bfloat16
	file, part := matrix(rows, rowBytes)
	path := directFile(t, file)
	m := open(t, path)
	for _, ranks := range []int{8, 16} { // The second part is too short for direct I/O.
		evict(t, path)
		reads := loadAndCompare(t, s, m, part(1, 1, ranks), everyPart(safetensors.Split(1, 1, ranks)))
		if len(reads) != 1 || reads[0].Method != safetensors.Buffered || reads[0].Bytes != int64(rows*rowBytes/ranks) {
			t.Errorf("a part of %d bytes gave %+v", rows*rowBytes/ranks, reads)
		}
	}
}

func TestDriverCallsOfADirectLoadMayFail(t *testing.T) {
	want := noise(100_001)
	m := open(t, directFile(t, encode(rawBytes("a", noise(5)), rawBytes("b", want))))
	testdev.SweepSample(t, func(dev *gpumem.Device) error {
		s, err := dev.NewStream()
		if err != nil {
			return err
		}
		tensors, err := m.Load(t.Context(), s, dev.Allocator(gpumem.GPU), safetensors.WithDirectIO(true))
		if err != nil {
			return err
		}
		got := make([]byte, len(want))
		if err = gpumem.Download(t.Context(), s, got, tensors["b"]); err == nil && string(got) != string(want) {
			err = fmt.Errorf("the tensor of %d bytes is wrong", len(want))
		}
		return errors.Join(err, tensors.Free())
	})
}
