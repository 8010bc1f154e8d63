package main

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
)

// checkPagePath fails before a long replay, and keeps the page from taking the place of the trace.
func (c *replayCommand) checkPagePath() error {
	if c.HTML == "" {
		return nil
	}
	if _, err := os.Stat(filepath.Dir(c.HTML)); err != nil {
		return c.errPage(err)
	}
	page, _ := os.Stat(c.HTML)
	log, _ := os.Stat(c.File)
	if c.File == "-" {
		log, _ = os.Stdin.Stat()
	}
	switch {
	case os.SameFile(page, log):
		return c.errPage(errors.New("that is the trace itself; name another file"))
	case page != nil && !page.Mode().IsRegular():
		return c.errPage(errors.New("that is a folder, a pipe or a device; name a file"))
	}
	return nil
}

func (c *replayCommand) errPage(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("write the page to %s: %w", c.HTML, err)
}

// writeWhole leaves path as it was unless all of write's output reaches the disk.
func writeWhole(path string, write func(io.Writer) error) error {
	if target, err := filepath.EvalSymlinks(path); err == nil {
		path = target
	}
	draft := filepath.Join(filepath.Dir(path), ".gpumem-"+rand.Text()+".tmp")
	file, err := os.OpenFile(draft, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o666)
	if err != nil {
		return err
	}
	defer os.Remove(draft)
	if old, err := os.Stat(path); err == nil {
		_ = file.Chmod(old.Mode().Perm()) // some file systems have no modes
	}
	if err := errors.Join(write(file), file.Sync(), file.Close()); err != nil {
		return err
	}
	return os.Rename(draft, path)
}
