package safetensors

import (
	"context"
	"fmt"
	"io"
	"io/fs"
	"os"
)

// rangeFile is what package httpfs opens: a file that is best read in long stretches, many at once. A model
// keeps it open until Close.
type rangeFile interface {
	fs.File
	// ReaderAt reads the header.
	io.ReaderAt
	// ReadRange starts to read size bytes, all within the file. ctx is that of the load.
	ReadRange(ctx context.Context, offset, size int64) (io.ReadCloser, error)
	// RangeLimits gives the longest range that is worth asking for, and how many to read at once. Each takes up to 2 MiB
	// of memory, whatever its length. A size of 0 asks for a single pass through the file.
	RangeLimits() (size int64, parallel int)
	// CheckUnchanged fails if the contents have changed since the file was opened. A read shows that only as it starts.
	CheckUnchanged(ctx context.Context) error
}

// shard is one file of a model.
type shard struct {
	path     string      // "" for a user's reader
	data     io.ReaderAt // a user's reader, a rangeFile, a *cachedFile or a *streamFile
	direct   *cachedFile // nil unless it is a file of the system's
	metadata []byte
}

// openShard reads the header of the model's file with that number.
func (m *Model) openShard(path string, number int) (*shard, []entry, error) {
	file, info, err := m.store.openRegular(path)
	if err != nil {
		return nil, nil, err
	}
	s, known := &shard{path: path}, knownFile{m.store, m.store.lasting(path), info}
	var headerSource io.ReaderAt
	switch file := file.(type) {
	case rangeFile:
		m.files.hold(file)
		s.data, headerSource = file, file
	case readerAtFile:
		defer file.Close()
		s.data, headerSource = &cachedFile{knownFile: known, cache: &m.files}, file
		if _, local := file.(*os.File); local {
			s.direct = &cachedFile{knownFile: known, cache: &m.files, direct: true}
		}
	default:
		s.data = &streamFile{knownFile: known, seeks: canSeek(file)}
		headerSource = s.data
		file.Close()
	}
	h, err := readHeader(headerSource, info.Size(), number)
	s.metadata = h.metadata
	if f, ok := s.data.(*cachedFile); ok && err == nil && m.store.fsys == nil {
		err = f.check() // This keeps it open, so that it still loads if it is renamed or removed.
	}
	return s, h.entries, withoutPath(err)
}

// check fails if the shard is a file that is no longer the one whose header was read.
func (s *shard) check() (err error) {
	switch f := s.data.(type) {
	case *cachedFile:
		err = f.check()
	case *streamFile:
		err = f.checkAnew()
	}
	return s.named(err)
}

// checkAtSource finds the changes that check cannot see in a file that is not the system's. It may take a round trip.
func (s *shard) checkAtSource(ctx context.Context) (err error) {
	switch f := s.data.(type) {
	case rangeFile:
		err = f.CheckUnchanged(ctx)
	case *cachedFile:
		err = f.checkAnew() // Its Stat may only repeat what was true when it was opened.
	}
	return s.named(err)
}

func (s *shard) named(err error) error {
	if err == nil || s.path == "" {
		return err
	}
	return fmt.Errorf("%s: %w", printable(s.path), err)
}
