package share

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
)

// watch is a pair of sockets whose owner's end closes when a generation does. Clients wait on the other end, so their
// connection stays free. A session has at most one, however often its client asks.
type watch struct {
	of           *generation
	ours, theirs *os.File
	stop         func() bool
}

func (w *watch) close() {
	if w != nil {
		w.stop()
		closeAll([]*os.File{w.ours, w.theirs})
	}
}

func (c *session) watchModel(after uint64) error {
	g := c.server.currentGeneration(c.model)
	switch {
	case c.model == "":
		return c.refuse(codeFailed, errors.New("only a model has generations, and this client is not attached to one"))
	case g == nil:
		return c.link.send(reply{Error: c.server.noSuchModel(c.model)})
	}
	current := reply{description: description{Generation: g.Generation}}
	if g.Generation > after {
		return c.link.send(current)
	}
	if c.watch == nil || c.watch.of != g {
		ends, err := socketPair()
		if err != nil {
			return c.refuse(codeFailed, fmt.Errorf("the owner could not make a socket to wait on: %w", err))
		}
		c.watch.close()
		c.watch = &watch{g, ends[0], ends[1], context.AfterFunc(g.current, func() { ends[0].Close() })}
	}
	return c.link.send(current, c.watch.theirs)
}

// WaitForNewer waits until the client's model has a generation above the given one, and returns it. The client's other
// calls go on meanwhile. It fails with [ErrNotFound] if the model is withdrawn, and with [ErrPeerGone] if the owner ends.
func (c *Client) WaitForNewer(ctx context.Context, generation uint64) (uint64, error) {
	const op = "wait for a generation above %d"
	for {
		w, err := call(ctx, c, func() (watchReply, error) { return c.askToWatch(generation) }, watchReply.close)
		if err != nil || w.socket == nil {
			return w.generation, fail(err, op, generation)
		}
		// Whatever ends this read, the next request reports it.
		stopAtCancel, stopAtClose := context.AfterFunc(ctx, w.close), context.AfterFunc(c.life, w.close)
		_, _ = w.socket.Read(make([]byte, 1))
		stopAtCancel()
		stopAtClose()
		w.close()
	}
}

// watchReply has either the newer generation or a socket to wait on.
type watchReply struct {
	generation uint64
	socket     net.Conn
}

func (w watchReply) close() {
	if w.socket != nil {
		w.socket.Close()
	}
}

func (c *Client) askToWatch(after uint64) (w watchReply, _ error) {
	err := c.exchange(request{Op: opWatch, Generation: after}, func(f *frame) (err error) {
		switch {
		case f.More:
		case f.Generation > after:
			w.generation = f.Generation
		default:
			if err = f.expectFiles(1); err == nil {
				w.socket, err = net.FileConn(f.files[0])
			}
		}
		return err
	})
	if err != nil {
		w.close()
		return watchReply{}, err
	}
	return w, nil
}
