package tracelog

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
)

// Create opens a file for a new log, and never one that holds anything. It puts ".tag" before the extension of path
// if there is a tag, and then ".2", ".3" and so on until the name is free. A pipe or a device is opened as it is.
// direct is for LiveConfig: it is false for a pipe, whose reader may stop reading.
func Create(path, tag string) (file *os.File, direct bool, err error) {
	info, err := os.Stat(path)
	switch {
	case err == nil && info.IsDir(), os.IsPathSeparator(path[len(path)-1]):
		return nil, false, fmt.Errorf("that is a folder; name a file, such as %q", filepath.Join(path, "trace.csv"))
	case err == nil && (!info.Mode().IsRegular() || namesDescriptor(path)):
		// Without the flag, a pipe that nobody reads would block for ever.
		file, err = os.OpenFile(path, os.O_WRONLY|os.O_APPEND|syscall.O_NONBLOCK, 0)
		return file, info.Mode()&fs.ModeNamedPipe == 0, err
	case err == nil && info.Size() == 0 && tag == "":
		if file := claimEmpty(path); file != nil {
			return file, true, nil
		}
	}
	extension := filepath.Ext(path)
	stem := strings.TrimSuffix(path, extension)
	if tag != "" {
		stem += "." + tag
	}
	name := stem + extension
	for number := 2; ; number++ {
		file, err = os.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o666)
		if err == nil && !claim(file) {
			file.Close()
		} else if !errors.Is(err, fs.ErrExist) {
			return file, true, err
		}
		name = fmt.Sprintf("%s.%d%s", stem, number, extension)
	}
}

// namesDescriptor spots /dev/stderr and its like, which look regular when they are redirected to a file.
func namesDescriptor(path string) bool {
	return path == "/dev/stdout" || path == "/dev/stderr" || filepath.Base(filepath.Dir(path)) == "fd" &&
		(strings.HasPrefix(path, "/dev/") || strings.HasPrefix(path, "/proc/"))
}

// claimEmpty takes a file that was made for the log, as by mktemp. It returns nil if another log was quicker.
func claimEmpty(path string) *os.File {
	file, err := os.OpenFile(path, os.O_WRONLY, 0)
	if err != nil {
		return nil
	}
	if !claim(file) {
		file.Close()
		return nil
	}
	return file
}

// claim keeps other logs out of a file that is still empty.
func claim(file *os.File) bool {
	if lockedByAnother(file) {
		return false
	}
	info, err := file.Stat()
	return err != nil || info.Size() == 0
}
