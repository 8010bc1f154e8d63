package rankstore

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"
	"syscall"
)

// Folder is a Store with a file for each key. It takes no locks, which network file systems do badly.
type Folder string

// OpenFolder makes the folder if it is missing.
func OpenFolder(dir string) (Folder, error) {
	dir, err := filepath.Abs(dir)
	if err == nil {
		err = os.MkdirAll(dir, 0o700)
	}
	if err != nil {
		return "", fmt.Errorf("make the folder where ranks meet: %w", err)
	}
	return Folder(dir), nil
}

// OpenPrivateFolder opens this user's folder among the machine's temporary files.
func OpenPrivateFolder() (Folder, error) {
	folder, err := OpenFolder(filepath.Join(os.TempDir(), fmt.Sprintf("gpumem-ranks-%d", os.Getuid())))
	if err != nil {
		return "", err
	}
	info, err := os.Lstat(string(folder))
	if err != nil {
		return "", err
	}
	if !info.IsDir() || !isPrivate(info) {
		return "", fmt.Errorf("%s is not a folder of this user's alone; remove it, or name another", folder)
	}
	return folder, nil
}

func (f Folder) path(key string) string { return filepath.Join(string(f), url.QueryEscape(key)) }

// Set renames a finished file into place, so that nobody reads half a value.
func (f Folder) Set(_ context.Context, key string, value []byte) error {
	file, err := os.CreateTemp(string(f), ".writing-")
	if err != nil {
		return err
	}
	_, err = file.Write(value)
	if err = errors.Join(err, file.Close()); err == nil {
		err = os.Rename(file.Name(), f.path(key))
	}
	if err != nil {
		os.Remove(file.Name())
	}
	return err
}

// Get implements Store.
func (f Folder) Get(_ context.Context, key string) ([]byte, bool, error) {
	// NFS remembers that a name was missing until it looks at the folder again, which opening it forces.
	dir, err := os.Open(string(f))
	if err != nil {
		return nil, false, err
	}
	dir.Close()
	value, err := os.ReadFile(f.path(key))
	// ESTALE is a file that another machine has replaced under the read.
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ESTALE) {
		return nil, false, nil
	}
	return value, err == nil, err
}

// Delete implements Store.
func (f Folder) Delete(_ context.Context, key string) error {
	if err := os.Remove(f.path(key)); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}
