package safetensors

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"github.com/gpumem/gpumem"
)

// maxOpenFiles bounds a model's descriptors, however many shards it has.
const maxOpenFiles = 8

var (
	errModelClosed = fmt.Errorf("the model is %w", gpumem.ErrClosed)
	errChanged     = errors.New("the file has changed since its header was read; open the model again")
)

// shard is one file of a model.
type shard struct {
	path     string // "" for a user's reader
	data     io.ReaderAt
	metadata []byte
}

// addFile makes a file the model's next shard, and gives its entries.
func (m *Model) addFile(path string) ([]entry, error) {
	f := &cachedFile{cache: &m.files, path: path}
	// The program may change its working directory before the file is reopened, so keep an absolute path.
	if dir, err := os.Getwd(); err == nil && !filepath.IsAbs(path) && filepath.VolumeName(path) == "" && !os.IsPathSeparator(path[0]) {
		f.path = inFolder(dir, path)
	}
	if err := f.check(); err != nil {
		return nil, err
	}
	h, err := readHeader(f, f.identity.Size(), len(m.shards))
	m.shards = append(m.shards, &shard{path: path, data: f, metadata: h.metadata})
	return h.entries, err
}

// check fails if the shard is a file that is no longer the one whose header was read.
func (s *shard) check() error {
	if f, ok := s.data.(*cachedFile); ok {
		if err := f.check(); err != nil {
			return fmt.Errorf("%s: %w", printable(s.path), err)
		}
	}
	return nil
}

// openRegular opens a regular file. It calls Stat first, because opening a pipe would wait for a writer.
func openRegular(path string) (*os.File, fs.FileInfo, error) {
	info, err := os.Stat(path)
	if err != nil {
		return nil, nil, explainPath(path, err)
	}
	if !info.Mode().IsRegular() {
		return nil, nil, errors.New("it is a folder, a pipe or a device, and must be a regular file")
	}
	file, err := os.Open(path)
	if err != nil {
		return nil, nil, withoutPath(err)
	}
	if info, err = file.Stat(); err != nil {
		file.Close()
		return nil, nil, withoutPath(err)
	}
	return file, info, nil
}

// fileCache keeps a few files open, and opens the others when they are read.
type fileCache struct {
	mu     sync.Mutex
	idle   sync.Cond     // a file has lost its last reader
	open   []*cachedFile // oldest first
	closed bool
}

type cachedFile struct {
	cache    *fileCache
	path     string
	identity fs.FileInfo // from the first open

	// under cache.mu
	file    *os.File
	readers int
}

func (f *cachedFile) ReadAt(p []byte, offset int64) (int, error) {
	file, err := f.acquire()
	if err != nil {
		return 0, err
	}
	defer f.release()
	n, err := file.ReadAt(p, offset)
	return n, withoutPath(err)
}

func (f *cachedFile) check() error {
	file, err := f.acquire()
	if err != nil {
		return err
	}
	defer f.release()
	info, err := file.Stat()
	if err == nil && !f.unchanged(info) {
		return errChanged
	}
	return withoutPath(err)
}

func (f *cachedFile) unchanged(now fs.FileInfo) bool {
	return os.SameFile(f.identity, now) && f.identity.Size() == now.Size() && f.identity.ModTime().Equal(now.ModTime())
}

func (f *cachedFile) acquire() (*os.File, error) {
	c := f.cache
	c.mu.Lock()
	defer c.mu.Unlock()
	for !c.closed && f.file == nil && !c.makeRoom() {
		if c.idle.L == nil {
			c.idle.L = &c.mu
		}
		c.idle.Wait()
	}
	if c.closed {
		return nil, errModelClosed
	}
	if f.file == nil {
		if err := f.reopen(); err != nil {
			return nil, err
		}
	}
	f.readers++
	return f.file, nil
}

func (f *cachedFile) reopen() error {
	file, info, err := openRegular(f.path)
	switch {
	case err != nil:
		return err
	case f.identity == nil:
		f.identity = info
	case !f.unchanged(info):
		file.Close()
		return errChanged
	}
	f.file, f.cache.open = file, append(f.cache.open, f)
	return nil
}

func (f *cachedFile) release() {
	f.cache.mu.Lock()
	defer f.cache.mu.Unlock()
	if f.readers--; f.readers == 0 {
		f.cache.idle.Broadcast()
	}
}

// makeRoom reports whether one more file may be opened, after closing an idle one if need be.
func (c *fileCache) makeRoom() bool {
	if len(c.open) < maxOpenFiles {
		return true
	}
	i := slices.IndexFunc(c.open, func(f *cachedFile) bool { return f.readers == 0 })
	if i >= 0 {
		c.open[i].file.Close()
		c.open[i].file = nil
		c.open = slices.Delete(c.open, i, i+1)
	}
	return i >= 0
}

func (c *fileCache) isClosed() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.closed
}

func (c *fileCache) close() {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, f := range c.open {
		f.file.Close() // takes effect once the reads under way have ended
	}
	c.open, c.closed = nil, true
	c.idle.Broadcast()
}
