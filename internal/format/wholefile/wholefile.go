// Package wholefile writes a file completely, or leaves what was there.
package wholefile

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
)

// ErrNotFile refuses a path that a rename must not replace.
var ErrNotFile = errors.New("it is a folder, a pipe or a device; give the path of a file")

// Writer holds the settings of a write.
type Writer struct {
	// Program names the temporary file, .Program-*.tmp, which a crash can leave behind.
	Program string
	// KeepTarget, if set, reports whether a symbolic link's target must not change. The link is then replaced instead.
	KeepTarget func(target string) bool
}

// Write has fill write a new file beside path, and renames it over path once it is on the disk. Its own errors leave
// the path for the caller to name.
func (w Writer) Write(ctx context.Context, path string, fill func(io.Writer) error) (err error) {
	old, err := Check(path)
	if err != nil {
		return err
	}
	if path, err = w.followLinks(path); err != nil {
		return err
	}
	folder, _ := filepath.Split(path)
	temp, err := w.createTemp(folder, old)
	if err != nil {
		return fmt.Errorf("cannot make a new file in its folder: %w", cause(err))
	}
	defer func() {
		if err != nil {
			temp.Close()
			os.Remove(temp.Name())
		}
	}()
	if err := fill(temp); err != nil {
		return err
	}
	rename := func() error { return os.Rename(temp.Name(), path) }
	for _, step := range []func() error{temp.Sync, temp.Close, ctx.Err, rename} {
		if err := step(); err != nil {
			return cause(err)
		}
	}
	syncFolder(folder)
	return nil
}

// Check refuses a path that cannot be replaced. It describes the file there, or gives nil if there is none.
func Check(path string) (fs.FileInfo, error) {
	old, err := os.Stat(path)
	switch {
	case path == "":
		return nil, errors.New("the path is empty")
	case errors.Is(err, fs.ErrNotExist):
		return nil, nil
	case err != nil:
		return nil, cause(err)
	case !old.Mode().IsRegular():
		return nil, ErrNotFile
	}
	return old, nil
}

// followLinks gives the path to replace. Unlike filepath.EvalSymlinks, it allows the last target not to exist.
func (w Writer) followLinks(path string) (string, error) {
	const mostLinks = 255
	for range mostLinks {
		target, err := os.Readlink(path)
		if err != nil || w.KeepTarget != nil && w.KeepTarget(filepath.ToSlash(target)) {
			return path, nil
		}
		if folder, _ := filepath.Split(path); !filepath.IsAbs(target) {
			target = folder + target // filepath.Join would change what "link/.." means
		}
		path = target
	}
	return "", errors.New("its symbolic links form a loop")
}

// createTemp makes a file with the permissions of old, or else those of any new file.
func (w Writer) createTemp(folder string, old fs.FileInfo) (*os.File, error) {
	mode := fs.FileMode(0o666)
	if old != nil {
		mode = old.Mode().Perm()
	}
	temp, err := os.OpenFile(folder+"."+w.Program+"-"+rand.Text()+".tmp", os.O_WRONLY|os.O_CREATE|os.O_EXCL, mode)
	if err == nil && old != nil {
		_ = temp.Chmod(mode) // undoes the umask; some file systems have no modes
	}
	return temp, err
}

// syncFolder makes a rename survive a crash, where the system can. The new file is in place either way.
func syncFolder(folder string) {
	if dir, err := os.Open(folder + "."); err == nil {
		_ = dir.Sync()
		dir.Close()
	}
}

// cause drops the path from an error of package os.
func cause(err error) error { return cmp.Or(errors.Unwrap(err), err) }
