package rankstore

import (
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"time"
)

// The requests of c10d's TCPStore that are used here. Its integers are in the machine's byte order.
const (
	opValidate   = 0
	opSet        = 1
	opCompareSet = 2
	opCheck      = 5
	opDelete     = 8

	torchMagic = 0x3C85F7CE
	// largestReply keeps a server of another kind from being taken at its word.
	largestReply = 1 << 28
)

// absent is a value that no key holds. Comparing with it reads a key in one step, and gives it back if the key is
// missing, where a plain read would make the server drop the connection.
var absent = []byte("\x00gpumem: no such key")

// Torch is a client of the store that torchrun's agent hosts.
type Torch struct {
	address string
	conn    chan net.Conn // holds the connection, or nil, while nobody uses it
}

// NewTorch connects at the first request.
func NewTorch(address string) *Torch {
	t := &Torch{address: address, conn: make(chan net.Conn, 1)}
	t.conn <- nil
	return t
}

// Set implements Store.
func (t *Torch) Set(ctx context.Context, key string, value []byte) error {
	// Setting has no reply, so a check behind it tells when the value has arrived.
	request := appendField(appendKey([]byte{opSet}, key), value)
	request = appendKey(binary.NativeEndian.AppendUint64(append(request, opCheck), 1), key)
	return t.ask(ctx, request, skip(1))
}

// Get implements Store.
func (t *Torch) Get(ctx context.Context, key string) (value []byte, found bool, err error) {
	request := appendField(appendField(appendKey([]byte{opCompareSet}, key), absent), absent)
	err = t.ask(ctx, request, func(reply io.Reader) error {
		var size uint64
		if err := binary.Read(reply, binary.NativeEndian, &size); err != nil {
			return err
		}
		if size > largestReply {
			return fmt.Errorf("the reply announces %d bytes, so this is not such a store", size)
		}
		value = make([]byte, size)
		_, err := io.ReadFull(reply, value)
		return err
	})
	if err != nil || bytes.Equal(value, absent) {
		return nil, false, err
	}
	return value, true, nil
}

// Delete implements Store.
func (t *Torch) Delete(ctx context.Context, key string) error {
	return t.ask(ctx, appendKey([]byte{opDelete}, key), skip(8))
}

// Close drops the connection.
func (t *Torch) Close() error {
	if conn := <-t.conn; conn != nil {
		conn.Close()
	}
	t.conn <- nil
	return nil
}

func (t *Torch) ask(ctx context.Context, request []byte, read func(io.Reader) error) error {
	var conn net.Conn
	var err error
	select {
	case conn = <-t.conn:
		conn, err = t.roundTrip(ctx, conn, request, read)
		t.conn <- conn
	case <-ctx.Done():
		err = ctx.Err()
	}
	if err == nil {
		return nil
	}
	if ctx.Err() != nil {
		err = context.Cause(ctx)
	}
	return fmt.Errorf("torchrun's store at %s: %w", t.address, err)
}

// roundTrip returns the connection only if it is fit for the next request.
func (t *Torch) roundTrip(ctx context.Context, conn net.Conn, request []byte, read func(io.Reader) error) (net.Conn, error) {
	var err error
	if conn == nil {
		if conn, err = new(net.Dialer).DialContext(ctx, "tcp", t.address); err != nil {
			return nil, err
		}
		request = append(binary.NativeEndian.AppendUint32([]byte{opValidate}, torchMagic), request...)
	}
	stop := context.AfterFunc(ctx, func() { _ = conn.SetDeadline(time.Now()) })
	if _, err = conn.Write(request); err == nil {
		err = read(conn)
	}
	if !stop() || err != nil {
		conn.Close()
		return nil, err
	}
	return conn, nil
}

func skip(count int64) func(io.Reader) error {
	return func(reply io.Reader) error {
		_, err := io.CopyN(io.Discard, reply, count)
		return err
	}
}

func appendKey(request []byte, key string) []byte { return appendField(request, []byte("/"+key)) }

func appendField(request, field []byte) []byte {
	return append(binary.NativeEndian.AppendUint64(request, uint64(len(field))), field...)
}
