package share

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/gpumem/gpumem"
)

// maxPath is what a sockaddr_un holds on Linux.
const maxPath = 107

// socketAddress spells a path so that it names a file, whose mode guards it, and never an abstract socket. One that is
// too long is reached through a descriptor of its folder, so the address is good only until release.
func socketAddress(path string) (address string, release func(), err error) {
	// The longest that "/proc/self/fd/N/" can be.
	const maxName = maxPath - len("/proc/self/fd/2147483647/")
	if strings.HasPrefix(path, "@") {
		path = "./" + path
	}
	dir, name := filepath.Split(path)
	switch {
	case path == "" || strings.ContainsRune(path, 0):
		return "", nil, errors.New("the socket's path is empty or has a NUL in it")
	case len(path) <= maxPath:
		return path, func() {}, nil
	case len(name) > maxName:
		return "", nil, fmt.Errorf("the path has %d bytes, and a Unix socket's may have %d unless its file name has at most %d; "+
			"use a shorter name", len(path), maxPath, maxName)
	}
	folder, err := openForNaming(dir)
	if err != nil {
		return "", nil, fmt.Errorf("reach the socket's folder: %w", err)
	}
	alias := fmt.Sprintf("/proc/self/fd/%d/", folder.Fd())
	if _, err := os.Stat(alias); errors.Is(err, fs.ErrNotExist) {
		folder.Close()
		return "", nil, fmt.Errorf("the path has %d bytes, and without /proc a Unix socket's may have %d; use a shorter folder", len(path), maxPath)
	}
	return alias + name, func() { folder.Close() }, nil
}

// socketFile is a listener that removes its file when it closes, unless that has become another's.
type socketFile struct {
	net.Listener
	path string // absolute, in case the process changes folder
	file fs.FileInfo
}

func claimSocket(path string, mode os.FileMode) (*socketFile, error) {
	address, release, err := socketAddress(path)
	if err != nil {
		return nil, err
	}
	defer release()
	s := new(socketFile)
	if s.path, err = filepath.Abs(path); err != nil {
		return nil, err
	}
	unlock, err := lockFolder(filepath.Dir(path))
	if err != nil {
		return nil, fmt.Errorf("%w; the socket needs a local folder that exists and that this user can read and write", err)
	}
	defer unlock()
	if err := removeIfStale(address); err != nil {
		return nil, err
	}
	if s.Listener, err = listenWithMode(address, mode); err != nil {
		return nil, err
	}
	if s.file, err = os.Lstat(path); err != nil {
		return nil, errors.Join(err, s.Listener.Close())
	}
	return s, nil
}

func removeIfStale(path string) error {
	file, err := os.Lstat(path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil
	case err != nil:
		return err
	case file.Mode().Type() != fs.ModeSocket:
		return fmt.Errorf("%w and is not a socket; move it, or choose another path", fs.ErrExist)
	}
	conn, err := net.Dial("unix", path)
	switch {
	case errors.Is(err, syscall.ECONNREFUSED):
		return os.Remove(path)
	case errors.Is(err, fs.ErrNotExist):
		return nil // Its server has just closed.
	case err == nil:
		conn.Close()
		return fmt.Errorf("%w: another process is listening there; stop it, or choose another path", gpumem.ErrBusy)
	}
	return fmt.Errorf("%w: another process may be listening there (%w); choose another path", gpumem.ErrBusy, err)
}

// Close removes the file first: while the socket is live, no other server replaces it.
func (s *socketFile) Close() (err error) {
	if file, missing := os.Lstat(s.path); missing == nil && os.SameFile(file, s.file) {
		err = os.Remove(s.path)
	}
	return errors.Join(err, s.Listener.Close())
}

func dial(ctx context.Context, path string) (link, error) {
	var conn *net.UnixConn
	address, release, err := socketAddress(path)
	if err == nil {
		defer release()
		conn, err = new(net.Dialer).DialUnix(ctx, "unix", nil, &net.UnixAddr{Net: "unix", Name: address})
	}
	switch {
	case errors.Is(err, fs.ErrNotExist), errors.Is(err, syscall.ECONNREFUSED):
		err = noOwnerError{err}
	case errors.Is(err, fs.ErrPermission):
		err = fmt.Errorf("%w; run as the owner's user, or have the owner allow user %d", err, os.Geteuid())
	}
	return link{conn, ioTimeout}, err
}

// noOwnerError matches [ErrPeerGone], so that one test serves a client that waits for its owner to start or come back.
type noOwnerError struct{ cause error }

func (e noOwnerError) Error() string {
	return fmt.Sprintf("nothing is listening there (%v); check the path, and that the owner is running", e.cause)
}

func (e noOwnerError) Unwrap() []error { return []error{e.cause, ErrPeerGone} }
