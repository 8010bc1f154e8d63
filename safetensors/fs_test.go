package safetensors_test

import (
	"archive/zip"
	"bytes"
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"reflect"
	"strings"
	"sync/atomic"
	"testing"
	"testing/fstest"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/safetensors"
)

// limitedFS hides all but one way to read its files, cannot be listed, and counts.
type limitedFS struct {
	files       fs.FS
	offers      string
	open, bytes atomic.Int64
}

var offers = map[string]safetensors.ReadMethod{
	"ReadRange": safetensors.Ranges, "ReadAt": safetensors.Ranges, "Seek": safetensors.Ranges,
	"Read": safetensors.Sequential, "a Seek that fails": safetensors.Sequential,
}

type (
	plainFile struct {
		fs.File
		of   *limitedFS
		name string
		info fs.FileInfo
	}
	seekFile   struct{ plainFile }
	readAtFile struct{ plainFile }
	rangeFile  struct{ readAtFile }
)

func (l *limitedFS) Open(name string) (fs.File, error) {
	file, err := l.files.Open(name)
	if err != nil {
		return nil, err
	}
	l.open.Add(1)
	info := must.Get(file.Stat())
	f := plainFile{file, l, name, snapshot{info, info.Size(), info.ModTime()}}
	return map[string]fs.File{
		"ReadRange": rangeFile{readAtFile{f}}, "ReadAt": readAtFile{f}, "Seek": seekFile{f}, "a Seek that fails": seekFile{f}, "Read": f,
	}[l.offers], nil
}

// snapshot is what an object store's client gives: the file as it was when it was opened.
type snapshot struct {
	fs.FileInfo
	size     int64
	modified time.Time
}

func (s snapshot) Size() int64        { return s.size }
func (s snapshot) ModTime() time.Time { return s.modified }

func (f plainFile) Stat() (fs.FileInfo, error) { return f.info, nil }

func (f plainFile) Read(p []byte) (int, error) {
	n, err := f.File.Read(p[:min(len(p), 100_001)])
	f.of.bytes.Add(int64(n))
	return n, err
}

func (f plainFile) Close() error {
	f.of.open.Add(-1)
	return f.File.Close()
}

func (f seekFile) Seek(offset int64, whence int) (int64, error) {
	if f.of.offers != "Seek" {
		return 0, errors.ErrUnsupported
	}
	return f.File.(io.Seeker).Seek(offset, whence)
}

func (f readAtFile) ReadAt(p []byte, offset int64) (int, error) {
	f.of.bytes.Add(int64(len(p)))
	return f.File.(io.ReaderAt).ReadAt(p, offset)
}

func (f rangeFile) RangeLimits() (int64, int) { return 4 << 20, 2 }

func (f rangeFile) ReadRange(_ context.Context, offset, size int64) (io.ReadCloser, error) {
	return io.NopCloser(io.NewSectionReader(f, offset, size)), nil
}

func (f rangeFile) CheckUnchanged(context.Context) error {
	if !must.Get(fs.Stat(f.of.files, f.name)).ModTime().Equal(f.info.ModTime()) {
		return errors.New("the file has changed")
	}
	return nil
}

func openFS(t *testing.T, fsys fs.FS, name string, opts ...safetensors.OpenOption) *safetensors.Model {
	t.Helper()
	m, err := safetensors.OpenFS(fsys, name, opts...)
	must.Pass(t, err)
	t.Cleanup(func() { m.Close() })
	return m
}

func oneFile(data []byte) fstest.MapFS { return fstest.MapFS{"w": {Data: data}} }

// loadAndCompare loads the tensors of want, and says how they were read.
func loadAndCompare(t *testing.T, s *gpumem.Stream, m *safetensors.Model, want map[string][]byte, opts ...safetensors.LoadOption) (reads []safetensors.FileRead) {
	t.Helper()
	opts = append(opts, safetensors.WithReads(func(r []safetensors.FileRead) { reads = r }))
	for name := range want {
		opts = append(opts, safetensors.WithNames(name))
	}
	tensors, err := m.Load(t.Context(), s, s.Device().Allocator(gpumem.GPU), opts...)
	must.Pass(t, err)
	defer tensors.Free()
	for name, data := range want {
		if !bytes.Equal(download(t, s, tensors[name]), data) {
			t.Errorf("%s has the wrong bytes after the reads %+v", name, reads)
		}
	}
	return reads
}

func TestCasesLoadFromEveryKindOfFS(t *testing.T) {
	s, a := newStream(t)
	var archive bytes.Buffer
	w := zip.NewWriter(&archive)
	must.Pass(t, errors.Join(w.AddFS(os.DirFS("testdata")), w.Close()))
	systems := []fs.FS{os.DirFS("testdata"), must.Get(zip.NewReader(bytes.NewReader(archive.Bytes()), int64(archive.Len())))}
	for offer := range offers {
		systems = append(systems, &limitedFS{files: os.DirFS("testdata"), offers: offer})
	}
	for _, fsys := range systems {
		for name, want := range expected() {
			m, err := safetensors.OpenFS(fsys, name)
			if want == nil {
				if wantError(t, err, name); !errors.Is(err, safetensors.ErrMalformed) {
					t.Errorf("%v is not ErrMalformed", err)
				}
			} else if must.Pass(t, err); !reflect.DeepEqual(digestsOf(t, s, a, m), want) {
				t.Errorf("%s from %T is wrong", name, fsys)
			}
			m.Close()
		}
		if l, ok := fsys.(*limitedFS); ok && l.open.Load() != 0 {
			t.Errorf("with %s, %d files are left open", l.offers, l.open.Load())
		}
	}
}

func TestADamagedArchiveFailsTheLoad(t *testing.T) {
	s, a := newStream(t)
	var archive bytes.Buffer
	w := zip.NewWriter(&archive)
	must.Pass(t, errors.Join(w.AddFS(oneFile(encode(rawBytes("a", noise(200_000))))), w.Close()))
	archive.Bytes()[100_000]++ // Noise is stored as it is, so only the checksum shows this.
	m := openFS(t, must.Get(zip.NewReader(bytes.NewReader(archive.Bytes()), int64(archive.Len()))), "w")
	if _, err := m.Load(t.Context(), s, a); !errors.Is(err, zip.ErrChecksum) {
		t.Errorf("got %v", err)
	}
}

// matrix is stored after an odd number of bytes.
func matrix(rows, columns int) (file []byte, part func(dim, rank, ranks int) map[string][]byte) {
	data := noise(rows * columns)
	return encode(rawBytes("before", noise(3)), stored{"w", "U8", []int{rows, columns}, data}), func(dim, rank, ranks int) map[string][]byte {
		if dim == 0 {
			return map[string][]byte{"w": data[rank*len(data)/ranks:][:len(data)/ranks]}
		}
		var want []byte
		for row := range rows {
			want = append(want, data[row*columns+rank*columns/ranks:][:columns/ranks]...)
		}
		return map[string][]byte{"w": want}
	}
}

func TestARankReadsLittleMoreThanItsPart(t *testing.T) {
	s, _ := newStream(t)
	const size, ranks = 6 << 20, 4
	for _, c := range []struct{ dim, columns, most int }{
		{0, 4096, size / ranks},
		{1, 512 << 10, size / ranks},
		{1, 4096, size}, // The gaps are too short to skip.
	} {
		file, part := matrix(size/c.columns, c.columns)
		for offer, method := range offers {
			fsys := &limitedFS{files: oneFile(file), offers: offer}
			m := openFS(t, fsys, "w")
			fsys.bytes.Store(0)
			reads := loadAndCompare(t, s, m, part(c.dim, 2, ranks), everyPart(safetensors.Split(c.dim, 2, ranks)))
			most := int64(c.most)
			if method == safetensors.Sequential {
				most = int64(len(file))
			}
			if n := fsys.bytes.Load(); n > most || len(reads) != 1 || reads[0].Bytes != n || reads[0].Method != method || reads[0].File != "w" {
				t.Errorf("%+v with %s read %d bytes, and reported %+v", c, offer, n, reads)
			}
		}
	}
}

func TestPartsThatSplitBytesNeedAFileThatSeeks(t *testing.T) {
	s, a := newStream(t)
	shape, data, part := []int{4, 7}, noise(14), everyPart(safetensors.Split(1, 1, 3))
	for offer, method := range offers {
		m := openFS(t, &limitedFS{files: oneFile(encode(stored{"w", "F4", shape, data})), offers: offer}, "w")
		if method == safetensors.Sequential {
			_, err := m.Load(t.Context(), s, a, part)
			wantError(t, err, `"w"`, "inside a byte", "neither ReadAt nor Seek")
		} else {
			loadAndCompare(t, s, m, map[string][]byte{"w": pick(data, 4, shape, 1, 3, 2)}, part)
		}
	}
}

func TestAFileOfAnFSThatShrinksFailsTheLoad(t *testing.T) {
	s, a := newStream(t)
	for offer := range offers {
		files := oneFile(encode(rawBytes("a", noise(5<<20))))
		m := openFS(t, &limitedFS{files: files, offers: offer}, "w")
		_, err := m.Load(t.Context(), s, a, safetensors.WithProgress(func(done, _ int) {
			if done == 0 {
				files["w"].Data = files["w"].Data[:3<<20]
			}
		}))
		if err == nil || !strings.Contains(err.Error(), "has changed") && !errors.Is(err, io.ErrUnexpectedEOF) && !errors.Is(err, fs.ErrInvalid) || a.Stats().InUse != 0 {
			t.Errorf("with %s: got %v and %v", offer, err, a.Stats())
		}
	}
}

func TestAFileOfAnFSThatIsOverwrittenFailsTheLoad(t *testing.T) {
	s, a := newStream(t)
	for offer := range offers {
		files := oneFile(encode(rawBytes("a", noise(100)), rawBytes("b", noise(100))))
		fsys := &limitedFS{files: files, offers: offer}
		m := openFS(t, fsys, "w")
		overwrite := safetensors.WithProgress(func(done, total int) {
			if done == total {
				files["w"].ModTime = files["w"].ModTime.Add(time.Second)
			}
		})
		_, err := m.Load(t.Context(), s, a, safetensors.WithNames("b"), overwrite)
		if m.Close(); err == nil || !strings.Contains(err.Error(), "w: the file has changed") || a.Stats().InUse != 0 || fsys.open.Load() != 0 {
			t.Errorf("with %s: got %v, %d bytes in use and %d open files", offer, err, a.Stats().InUse, fsys.open.Load())
		}
	}
}

func TestAFolderThatCannotBeListedIsProbed(t *testing.T) {
	files := fstest.MapFS{}
	for _, name := range []string{"unet/diffusion_pytorch_model.safetensors", "unet/diffusion_pytorch_model.fp16.safetensors", "adapter_model.safetensors", "odd/weights.safetensors"} {
		files[name] = &fstest.MapFile{Data: encode(rawBytes("a", nil))}
	}
	fsys := &limitedFS{files: files, offers: "ReadAt"}
	for want, m := range map[string]*safetensors.Model{
		"unet/diffusion_pytorch_model.safetensors":      openFS(t, fsys, "unet"),
		"unet/diffusion_pytorch_model.fp16.safetensors": openFS(t, fsys, "unet", safetensors.WithVariant("fp16")),
		"adapter_model.safetensors":                     openFS(t, fsys, "."),
		"odd/weights.safetensors":                       openFS(t, files, "odd"),
	} {
		if info, _ := m.Lookup("a"); info.File != want {
			t.Errorf("opened %q, want %q", info.File, want)
		}
	}
	_, err := safetensors.OpenFS(fsys, "odd")
	if wantError(t, err, "cannot be listed", `"model.safetensors"`); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("%v is not ErrNotExist", err)
	}
}

func TestOpenFSRefusesBadArguments(t *testing.T) {
	s, a := newStream(t)
	_, err := safetensors.OpenFS(nil, "w")
	wantError(t, err, "is nil")
	files := oneFile(encode(rawBytes("a", noise(1))))
	for _, name := range []string{"", "/w", "../w", "w/"} {
		_, err = safetensors.OpenFS(files, name)
		wantError(t, err, "no slash at either end")
	}
	_, err = openFS(t, files, "w").Load(t.Context(), s, a, safetensors.WithDirectIO(true))
	if wantError(t, err, "only for local files"); !errors.Is(err, errors.ErrUnsupported) || a.Stats().PeakReserved != 0 {
		t.Errorf("got %v and %v", err, a.Stats())
	}
}

// Each file of the folder has one tensor, named after the file. Those named *.json hold the index.
func FuzzFolderOfAnFS(f *testing.F) {
	for _, files := range []string{"model.safetensors", "a-1-of-2.safetensors|a-2-of-2.safetensors", indexName + "|in|sub/in", "x.safetensors.index.fp16.json|x.fp16.safetensors"} {
		for _, shard := range []string{"in", "./x/../in", "../out", `sub\\in`} {
			f.Add(files, `{"weight_map":{"in":"`+shard+`"}}`, "", true)
			f.Add(files, `{"weight_map":{"sub/in":"`+shard+`"}}`, "fp16", false)
		}
	}
	f.Fuzz(func(t *testing.T, names, index, variant string, listed bool) {
		files := fstest.MapFS{"out": {Data: encode(rawBytes("in", noise(1)))}}
		for name := range strings.SplitSeq(names, "|") {
			if !fs.ValidPath("m/" + name) {
				t.Skip()
			}
			header := fmt.Sprintf(`{%s:{"dtype":"U8","shape":[0],"data_offsets":[0,0]}}`, must.Get(json.Marshal(name)))
			data := append(binary.LittleEndian.AppendUint64(nil, uint64(len(header))), header...)
			if strings.HasSuffix(name, ".json") {
				data = []byte(index)
			}
			files["m/"+name] = &fstest.MapFile{Data: data}
		}
		counted := &limitedFS{files: files, offers: "ReadRange"}
		m, err := safetensors.OpenFS(map[bool]fs.FS{true: files, false: counted}[listed], "m", safetensors.WithVariant(variant))
		if err != nil {
			wantError(t, err, "gpumem: open m: ")
		} else if m.Len() == 0 {
			t.Error("the model is empty")
		}
		for info := range m.All() {
			if info.File != "m/"+info.Name {
				t.Errorf("read %+v", info)
			}
		}
		if m.Close(); counted.open.Load() != 0 {
			t.Errorf("%d files are still open after %v", counted.open.Load(), err)
		}
	})
}
