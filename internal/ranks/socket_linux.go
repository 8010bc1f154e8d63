package ranks

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/gpumem/gpumem/internal/sys/unixsock"
)

// thisNode is equal for processes that reach each other's abstract sockets. Host names prove nothing: containers
// on one machine differ in them, and cloned machines do not.
var thisNode = sync.OnceValue(func() string {
	boot, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	if err != nil {
		name, _ := os.Hostname()
		boot = []byte(name)
	}
	network, _ := os.Readlink("/proc/self/ns/net")
	return string(boot) + network
})

// socketName is in the abstract namespace, so nothing is left behind.
func socketName(m member) string { return "@gpumem-rank-" + m.ID }

func listen(self member) (*net.UnixListener, error) {
	if self.Size == 1 {
		return nil, nil
	}
	return net.ListenUnix("unix", &net.UnixAddr{Net: "unix", Name: socketName(self)})
}

func dial(ctx context.Context, peer member) (*net.UnixConn, error) {
	var conn net.Conn
	err := poll(ctx, func() (done bool, err error) {
		conn, err = new(net.Dialer).DialContext(ctx, "unix", socketName(peer))
		if errors.Is(err, unix.EAGAIN) { // Its backlog is full.
			return false, nil
		}
		return true, err
	})
	if err != nil {
		return nil, err
	}
	if err := checkUser(conn.(*net.UnixConn)); err != nil {
		conn.Close()
		return nil, err
	}
	return conn.(*net.UnixConn), nil
}

func checkUser(conn *net.UnixConn) error {
	uid, err := unixsock.PeerUser(conn)
	if err == nil && uid != os.Geteuid() {
		return fmt.Errorf("its socket belongs to user %d; the ranks of a node must run as one user", uid)
	}
	return err
}

// A header is the kind, the count of descriptors, and the lengths of the topic and the body.
const (
	headerSize   = 1 + 1 + 4 + 4
	largestFrame = 1 << 30
)

func writeFrame(conn *net.UnixConn, f frame) error {
	data := []byte{byte(f.kind), byte(len(f.fds))}
	data = binary.LittleEndian.AppendUint32(data, uint32(len(f.topic)))
	data = binary.LittleEndian.AppendUint32(data, uint32(len(f.body)))
	data = append(append(data, f.topic...), f.body...)
	sent, err := unixsock.Write(conn, data, f.fds)
	if err == nil && sent < len(data) {
		_, err = conn.Write(data[sent:])
	}
	return err
}

// readFrame never reads ahead, so descriptors arrive with the header that they were sent with.
func readFrame(conn *net.UnixConn) (frame, error) {
	header := make([]byte, headerSize)
	got, fds, _, err := unixsock.Read(conn, header, MaxDescriptors) // The header's count shows a loss.
	if err != nil {
		return frame{}, err
	}
	f := frame{fds: fds}
	if _, err = io.ReadFull(conn, header[got:]); err == nil {
		err = f.readRest(conn, header)
	}
	if err != nil {
		CloseDescriptors(f.fds)
		return frame{}, err
	}
	return f, nil
}

func (f *frame) readRest(conn io.Reader, header []byte) error {
	topicSize, bodySize := int64(binary.LittleEndian.Uint32(header[2:])), int64(binary.LittleEndian.Uint32(header[6:]))
	if topicSize+bodySize > largestFrame {
		return errors.New("a frame is too long")
	}
	data := make([]byte, topicSize+bodySize)
	_, err := io.ReadFull(conn, data)
	f.kind, f.dropped = frameKind(header[0]), int(header[1]) != len(f.fds)
	f.topic, f.body = string(data[:topicSize]), data[topicSize:]
	return err
}

func isHungUp(err error) bool { return errors.Is(err, unix.EPIPE) || errors.Is(err, unix.ECONNRESET) }

func duplicate(fd int) (int, error) { return unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0) }

// CloseDescriptors closes what AllGatherDescriptors returned.
func CloseDescriptors(lists ...[]int) {
	for _, fds := range lists {
		for _, fd := range fds {
			unix.Close(fd)
		}
	}
}
