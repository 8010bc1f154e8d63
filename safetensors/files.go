package safetensors

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"slices"
	"sync"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/sys/pagecache"
)

// maxOpenFiles bounds a model's ordinary descriptors, and those for direct reads, however many shards it has.
const maxOpenFiles = 8

var (
	errModelClosed = fmt.Errorf("the model is %w", gpumem.ErrClosed)
	errChanged     = errors.New("the file has changed since its header was read; open the model again")
)

// fileCache keeps a few files open, and opens the others when they are read.
type fileCache struct {
	mu     sync.Mutex
	idle   sync.Cond     // a file has lost its last reader
	open   []*cachedFile // oldest first
	held   []io.Closer   // open until the model closes
	closed bool
}

// cachedFile is a file that has ReadAt.
type cachedFile struct {
	knownFile
	cache  *fileCache
	direct bool // its reads bypass the page cache

	// under cache.mu
	file    readerAtFile
	readers int
}

type readerAtFile interface {
	fs.File
	io.ReaderAt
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

func (f *cachedFile) acquire() (readerAtFile, error) {
	c := f.cache
	c.mu.Lock()
	defer c.mu.Unlock()
	for !c.closed && f.file == nil && !c.makeRoom(f.direct) {
		if c.idle.L == nil {
			c.idle.L = &c.mu
		}
		c.idle.Wait()
	}
	if c.closed {
		return nil, errModelClosed
	}
	if f.file == nil {
		if err := f.enterCache(); err != nil {
			return nil, err
		}
	}
	f.readers++
	return f.file, nil
}

func (f *cachedFile) enterCache() error {
	opened, err := f.reopen()
	if err != nil {
		return err
	}
	file, ok := opened.(readerAtFile)
	if !ok {
		err = errChanged
	} else if local, ok := opened.(*os.File); ok && f.direct {
		err = pagecache.Bypass(local)
	}
	if err != nil {
		opened.Close()
		return err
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

// makeRoom reports whether one more file may be opened, after closing an idle one if need be. Direct descriptors have
// room of their own, since an ordinary one may be all that is left of a file that has been removed.
func (c *fileCache) makeRoom(direct bool) bool {
	alike := 0
	for _, f := range c.open {
		if f.direct == direct {
			alike++
		}
	}
	if alike < maxOpenFiles {
		return true
	}
	i := slices.IndexFunc(c.open, func(f *cachedFile) bool { return f.direct == direct && f.readers == 0 })
	if i >= 0 {
		c.open[i].file.Close()
		c.open[i].file = nil
		c.open = slices.Delete(c.open, i, i+1)
	}
	return i >= 0
}

func (c *fileCache) hold(f io.Closer) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.held = append(c.held, f)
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
	for _, f := range c.held {
		f.Close()
	}
	c.open, c.held, c.closed = nil, nil, true
	c.idle.Broadcast()
}
