package share

import (
	"errors"
	"io"
	"net"
	"os"
	"runtime"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gpumem/gpumem/internal/sys/unixsock"
)

func writeWithFiles(conn *net.UnixConn, data []byte, files []*os.File) (int, error) {
	defer runtime.KeepAlive(files)
	fds := make([]int, len(files))
	for i, f := range files {
		fds[i] = int(f.Fd())
	}
	return unixsock.Write(conn, data, fds)
}

// readWithFiles receives descriptors close-on-exec.
func readWithFiles(conn *net.UnixConn, p []byte) (n int, files []*os.File, lost bool, err error) {
	n, fds, lost, err := unixsock.Read(conn, p, filesPerFrame)
	for _, fd := range fds {
		files = append(files, os.NewFile(uintptr(fd), "shared"))
	}
	if n == 0 && err == nil {
		err = io.EOF
	}
	return n, files, lost, err
}

func socketPair() (ends []*os.File, err error) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, os.NewSyscallError("socketpair", err)
	}
	return []*os.File{os.NewFile(uintptr(fds[0]), "lifeline"), os.NewFile(uintptr(fds[1]), "lifeline")}, nil
}

// listenWithMode sets the mode before anybody can connect. Closing the listener leaves the file.
func listenWithMode(path string, mode os.FileMode) (net.Listener, error) {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, os.NewSyscallError("socket", err)
	}
	socket := os.NewFile(uintptr(fd), path)
	defer socket.Close()
	if err := unix.Bind(fd, &unix.SockaddrUnix{Name: path}); err != nil {
		return nil, os.NewSyscallError("bind", err)
	}
	var listener net.Listener
	if err = os.Chmod(path, mode); err == nil {
		err = os.NewSyscallError("listen", unix.Listen(fd, unix.SOMAXCONN))
	}
	if err == nil {
		listener, err = net.FileListener(socket)
	}
	if err != nil {
		os.Remove(path)
	}
	return listener, err
}

// openForNaming needs no right to read the folder.
func openForNaming(dir string) (*os.File, error) {
	return os.OpenFile(dir, unix.O_PATH|unix.O_DIRECTORY, 0)
}

// openOwnFile refuses what another user could have put in a folder such as /tmp.
func openOwnFile(path string) (*os.File, error) {
	file, err := os.OpenFile(path, os.O_RDONLY|unix.O_NOFOLLOW|unix.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	var stat unix.Stat_t
	err = os.NewSyscallError("fstat", unix.Fstat(int(file.Fd()), &stat))
	if err == nil && (stat.Mode&unix.S_IFMT != unix.S_IFREG || int(stat.Uid) != os.Geteuid() || stat.Mode&0o022 != 0) {
		err = errors.New("it is not a regular file that only this user can write")
	}
	if err != nil {
		file.Close()
		return nil, err
	}
	return file, nil
}

// lockFolder keeps other servers from looking at a socket there while this one replaces it.
func lockFolder(path string) (unlock func(), err error) {
	folder, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	for start := time.Now(); ; time.Sleep(time.Millisecond) {
		err := unix.Flock(int(folder.Fd()), unix.LOCK_EX|unix.LOCK_NB)
		if err == nil {
			return func() {
				_ = unix.Flock(int(folder.Fd()), unix.LOCK_UN) // A child that is being started shares the descriptor.
				folder.Close()
			}, nil
		}
		if !errors.Is(err, unix.EWOULDBLOCK) || time.Since(start) > ioTimeout {
			folder.Close()
			return nil, &os.PathError{Op: "lock", Path: path, Err: err}
		}
	}
}

func checkPlatform() error { return nil }
