package share

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"time"
)

const lengthSize = 4

var errFilesLost = errors.New("descriptors were lost on the way, most likely because this process has too many open; raise ulimit -n")

// readFrame decodes the next frame into message. It takes memory as bytes arrive, not as the length promises.
func readFrame(r io.Reader, limit int, message any) error {
	var head [lengthSize]byte
	if _, err := io.ReadFull(r, head[:]); err != nil {
		return err
	}
	length := int64(binary.LittleEndian.Uint32(head[:]))
	if length > int64(limit) {
		return fmt.Errorf("a frame of %d bytes is over the limit of %d", length, limit)
	}
	body, err := io.ReadAll(io.LimitReader(r, length))
	switch {
	case err != nil:
		return err
	case int64(len(body)) < length:
		return io.ErrUnexpectedEOF
	case !bytes.HasPrefix(bytes.TrimSpace(body), []byte("{")):
		return errors.New("a frame is not a JSON object")
	}
	return json.Unmarshal(body, message)
}

func encodeFrame(message any) ([]byte, error) {
	body, err := json.Marshal(message)
	if err == nil && len(body) > maxFrame {
		err = fmt.Errorf("a frame of %d bytes is over the limit of %d", len(body), maxFrame)
	}
	return append(binary.LittleEndian.AppendUint32(nil, uint32(len(body))), body...), err
}

// link is a connection. One goroutine at a time may send, and one receive.
type link struct {
	*net.UnixConn
	timeout time.Duration
}

// send does not close the files.
func (l link) send(message any, files ...*os.File) error {
	frame, err := encodeFrame(message)
	if err != nil {
		return err
	}
	if err := l.SetWriteDeadline(time.Now().Add(l.timeout)); err != nil {
		return err
	}
	sent := 0
	if len(files) > 0 {
		sent, err = writeWithFiles(l.UnixConn, frame, files)
	}
	if err == nil && sent < len(frame) {
		_, err = l.Write(frame[sent:])
	}
	return err
}

// receiveRequest waits without limit for a frame's first byte, and for l.timeout for the rest. The kernel closes any
// descriptors that were sent with it.
func (l link) receiveRequest() (r request, err error) {
	var first [1]byte
	if err := l.SetReadDeadline(time.Time{}); err != nil {
		return r, err
	}
	if _, err := io.ReadFull(l, first[:]); err != nil {
		return r, err
	}
	return l.receiveWithTimeout(io.MultiReader(bytes.NewReader(first[:]), l), maxFrame)
}

func (l link) receiveWithTimeout(from io.Reader, limit int) (r request, err error) {
	if err = l.SetReadDeadline(time.Now().Add(l.timeout)); err == nil {
		err = readFrame(from, limit, &r)
	}
	return r, err
}

// frame is a reply with its descriptors, which whoever receives it closes.
type frame struct {
	reply
	files []*os.File
	lost  bool
}

func (f *frame) expectFiles(count int) error {
	switch {
	case f.lost:
		return errFilesLost
	case len(f.files) < count:
		return fmt.Errorf("the owner sent %d descriptors where %d were due", len(f.files), count)
	}
	return nil
}

func (l link) receiveReply() (*frame, error) {
	f := new(frame)
	if err := readFrame(fileReader{l.UnixConn, f}, maxFrame, &f.reply); err != nil {
		closeAll(f.files)
		return nil, err
	}
	return f, nil
}

// fileReader collects the descriptors that come with what it reads.
type fileReader struct {
	conn *net.UnixConn
	into *frame
}

func (r fileReader) Read(p []byte) (int, error) {
	n, files, lost, err := readWithFiles(r.conn, p)
	r.into.files, r.into.lost = append(r.into.files, files...), r.into.lost || lost
	return n, err
}

func closeAll(files []*os.File) {
	for _, f := range files {
		f.Close()
	}
}
