package safetensors

import (
	"cmp"
	"errors"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"sync/atomic"

	"golang.org/x/sync/errgroup"
)

// store is where a model's files are: in fsys or, if that is nil, at paths of the system. It takes paths with the
// system's separator either way, and leaves them out of its errors.
type store struct{ fsys fs.FS }

// name is a path as the user would write it.
func (st store) name(file string) string {
	if st.fsys == nil {
		return file
	}
	return path.Clean(filepath.ToSlash(file))
}

func (st store) stat(path string) (fs.FileInfo, error) {
	if st.fsys != nil {
		info, err := fs.Stat(st.fsys, st.name(path))
		return info, withoutPath(err)
	}
	info, err := os.Stat(path)
	if err != nil {
		return nil, explainPath(path, err)
	}
	return info, nil
}

func (st store) list(path string) (listing []fs.DirEntry, err error) {
	if st.fsys != nil {
		listing, err = fs.ReadDir(st.fsys, st.name(path))
	} else {
		listing, err = os.ReadDir(cmp.Or(path, "."))
	}
	return listing, withoutPath(err)
}

func (st store) open(path string) (fs.File, error) {
	if st.fsys != nil {
		return st.fsys.Open(st.name(path))
	}
	return os.Open(path)
}

// openRegular opens a regular file. It calls stat first, because opening a pipe would wait for a writer.
func (st store) openRegular(path string) (fs.File, fs.FileInfo, error) {
	// Without a Stat method, that would only open the file twice.
	if _, canStat := st.fsys.(fs.StatFS); canStat || st.fsys == nil {
		if err := checkRegular(st.stat(path)); err != nil {
			return nil, nil, err
		}
	}
	file, err := st.open(path)
	if err != nil {
		return nil, nil, withoutPath(err)
	}
	info, err := file.Stat()
	if err := checkRegular(info, withoutPath(err)); err != nil {
		file.Close()
		return nil, nil, err
	}
	return file, info, nil
}

func checkRegular(info fs.FileInfo, err error) error {
	switch {
	case err != nil:
		return err
	case !info.Mode().IsRegular():
		return errors.New("it is a folder, a pipe or a device, and must be a regular file")
	case info.Size() < 0:
		return errors.New("its file system does not know its size")
	}
	return nil
}

// lasting is a path that still leads to the file after the program has changed its working directory.
func (st store) lasting(path string) string {
	if st.fsys != nil || filepath.IsAbs(path) || filepath.VolumeName(path) != "" || os.IsPathSeparator(path[0]) {
		return path
	}
	dir, _ := os.Getwd() // Without one, the path stays as it is.
	return inFolder(dir, path)
}

// forEach visits count files until one fails, and returns the error of the first that did. It visits several at once
// in an fs.FS, where each visit may take a round trip.
func (st store) forEach(count int, visit func(i int) error) error {
	var group errgroup.Group
	if group.SetLimit(1); st.fsys != nil {
		group.SetLimit(maxOpenFiles)
	}
	var failed atomic.Bool
	errs := make([]error, count)
	for i := 0; i < count && !failed.Load(); i++ {
		group.Go(func() error {
			if errs[i] = visit(i); errs[i] != nil {
				failed.Store(true)
			}
			return nil
		})
	}
	return cmp.Or(group.Wait(), cmp.Or(errs...))
}

// knownFile is a file that has been opened once.
type knownFile struct {
	store    store
	path     string
	identity fs.FileInfo
}

// reopen fails if the file is no longer the same.
func (f knownFile) reopen() (fs.File, error) {
	file, info, err := f.store.openRegular(f.path)
	if err == nil && !f.unchanged(info) {
		file.Close()
		return nil, errChanged
	}
	return file, err
}

func (f knownFile) checkAnew() error {
	file, err := f.reopen()
	if err == nil {
		file.Close()
	}
	return err
}

func (f knownFile) unchanged(now fs.FileInfo) bool {
	hasInode := os.SameFile(now, now)
	return (!hasInode || os.SameFile(f.identity, now)) && f.identity.Size() == now.Size() && f.identity.ModTime().Equal(now.ModTime())
}
