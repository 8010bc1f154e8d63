package safetensors

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
)

// cacheBlob matches a link's target in Hugging Face's cache, where a file's name is the hash of its contents.
var cacheBlob = regexp.MustCompile(`(^|/)blobs/([0-9a-f]{40}|[0-9a-f]{64})$`)

// replaceFile has fill write a new file beside path, and renames it over path once it is on the disk.
func replaceFile(ctx context.Context, path string, fill func(io.Writer) error) (err error) {
	old, err := checkReplaceable(path)
	if err != nil {
		return err
	}
	if path, err = followLinks(path); err != nil {
		return err
	}
	folder, _ := filepath.Split(path)
	temp, err := createTemp(folder, old)
	if err != nil {
		return fmt.Errorf("cannot make a new file in its folder: %w", withoutPath(err))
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
			return withoutPath(err)
		}
	}
	syncFolder(folder)
	return nil
}

// checkReplaceable describes the file at path, or gives nil if there is none.
func checkReplaceable(path string) (fs.FileInfo, error) {
	old, err := os.Stat(path)
	switch {
	case path == "":
		return nil, errors.New("the path is empty")
	case errors.Is(err, fs.ErrNotExist):
		return nil, nil
	case err != nil:
		return nil, withoutPath(err)
	case !old.Mode().IsRegular():
		return nil, errors.New("it is a folder, a pipe or a device; give the path of a file, or use Write")
	}
	return old, nil
}

// followLinks gives the path to replace. Unlike filepath.EvalSymlinks, it allows the last target not to exist.
func followLinks(path string) (string, error) {
	const mostLinks = 255
	for range mostLinks {
		target, err := os.Readlink(path)
		if err != nil || cacheBlob.MatchString(filepath.ToSlash(target)) {
			return path, nil
		}
		if folder, _ := filepath.Split(path); !filepath.IsAbs(target) {
			target = inFolder(folder, target)
		}
		path = target
	}
	return "", errors.New("its symbolic links form a loop")
}

// createTemp makes a file with the permissions of old, or else those of any new file.
func createTemp(folder string, old fs.FileInfo) (*os.File, error) {
	mode := fs.FileMode(0o666)
	if old != nil {
		mode = old.Mode().Perm()
	}
	temp, err := os.OpenFile(inFolder(folder, ".safetensors-"+rand.Text()+".tmp"), os.O_WRONLY|os.O_CREATE|os.O_EXCL, mode)
	if err == nil && old != nil {
		_ = temp.Chmod(mode) // undoes the umask; some file systems have no modes
	}
	return temp, err
}

// syncFolder makes a rename last, where the system can. The new file is in place either way.
func syncFolder(folder string) {
	if dir, err := os.Open(inFolder(folder, ".")); err == nil {
		_ = dir.Sync()
		dir.Close()
	}
}
