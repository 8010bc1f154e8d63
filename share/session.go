package share

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"sync"

	"github.com/gpumem/gpumem/internal/control"
	"github.com/gpumem/gpumem/internal/sys/shm"
	"github.com/gpumem/gpumem/internal/sys/unixsock"
)

// session is the owner's side of one connection. One goroutine runs it.
type session struct {
	server    *Server
	link      link
	process   *unixsock.Process // nil if its end cannot be seen
	leases    map[uint64]*publication
	lastLease uint64
	mappings  *mappings
	channels  []*Channel

	user       int
	model      string // "" for the tensors that are published one by one
	leaveModel func() // ends the connection's count as a client of the model
	watch      *watch
}

func (s *Server) serve(l link) {
	s.count(&s.stats.Clients, 1)
	defer context.AfterFunc(s.life, func() { l.Close() })()
	c := &session{server: s, link: l, process: unixsock.PeerProcess(l.UnixConn), leases: map[uint64]*publication{}}
	c.leaveModel, c.mappings = func() {}, c.newMappings()
	err := c.greet()
	for err == nil {
		err = c.answer()
	}
	l.Close()
	switch _, refused := errors.AsType[*refusal](err); {
	case refused:
		s.dev.Logger().Warn("refused a client", "socket", s.socket.path, "error", err)
	case s.life.Err() == nil && (!errors.Is(err, io.EOF) || len(c.leases) > 0):
		s.dev.Logger().Warn("lost a client", "socket", s.socket.path, "unreleased", len(c.leases), "error", err)
	}
	c.abandon()
}

// abandon ends a lost client's channels and leases.
func (c *session) abandon() {
	cause := ErrPeerGone
	if c.server.life.Err() != nil {
		cause = errServerClosed
	}
	for _, channel := range c.channels {
		channel.end(cause)
	}
	c.watch.close()
	disconnect := sync.OnceFunc(func() { c.server.count(&c.server.stats.Clients, -1) })
	defer disconnect()
	if c.mappings.any() {
		disconnect() // The wait for its process may be long.
	}
	c.mappings.end(c.process)
	c.retireLeases()
	c.server.count(&c.server.stats.Leases, -len(c.leases))
	c.leaveModel() // last, so that a model with no client has no lease either
}

func (c *session) greet() error {
	uid, err := unixsock.PeerUser(c.link.UnixConn)
	if err != nil {
		return err
	}
	hello, err := c.link.receiveWithTimeout(c.link, maxHello)
	var refused *refusal
	switch {
	case err != nil:
		return err
	case uid != os.Geteuid() && !slices.Contains(c.server.settings.users, uid):
		refused = &refusal{codeDenied, fmt.Sprintf("the owner does not let user %d attach", uid)}
	case hello.Op != opHello || hello.Version < version:
		refused = &refusal{codeVersion, fmt.Sprintf("the owner expects a hello of protocol version %d or later", version)}
	case hello.Member:
		c.user = uid
		return c.link.send(c.server.greeting())
	case c.server.awaitReady() != nil:
		return errServerClosed
	default:
		var greeting reply
		if greeting, refused = c.chooseModel(hello.Model); refused == nil {
			c.user = uid
			return c.link.send(greeting)
		}
	}
	return errors.Join(refused, c.link.send(reply{Error: refused}))
}

// answer deals with one request. An error ends the connection.
func (c *session) answer() error {
	r, err := c.link.receiveRequest()
	if err != nil {
		return err
	}
	if r.Op != opJoin && c.server.awaitReady() != nil {
		return errServerClosed
	}
	switch r.Op {
	case opList:
		return c.withModel(c.list)
	case opTake:
		return c.withModel(func() error { return c.take(r) })
	case opWatch:
		return c.withModel(func() error { return c.watchModel(r.Generation) })
	case control.OpStatus:
		return c.sendStatus()
	case control.OpAdd, control.OpRemove, control.OpReload:
		return c.changeModels(r)
	case opRelease:
		return c.release(r.Leases)
	case opChannel:
		return c.openChannel(r.Name)
	case opJoin:
		return c.joinBudget(r)
	}
	return c.refuse(codeUnknownOp, fmt.Errorf("the owner does not know the request %.64q; it may be an older release", r.Op))
}

func (c *session) refuse(code string, cause error) error {
	return c.link.send(reply{Error: &refusal{code, cause.Error()}})
}

func (c *session) list() error {
	found, _, refused := c.server.refPublications(c.model, nil, true)
	if refused != nil {
		return c.link.send(reply{Error: refused})
	}
	infos := make([]tensorInfo, len(found))
	for i, p := range found {
		infos[i] = p.info
	}
	unrefAll(found)
	for ; len(infos) > tensorsPerFrame; infos = infos[tensorsPerFrame:] {
		if err := c.link.send(reply{Tensors: infos[:tensorsPerFrame], More: true}); err != nil {
			return err
		}
	}
	return c.link.send(reply{Tensors: infos})
}

func (c *session) take(r request) error {
	rest, about, refused := c.server.refPublications(c.model, r.Names, r.All)
	if refused != nil {
		return c.link.send(reply{Error: refused})
	}
	defer func() { unrefAll(rest) }()
	if len(c.leases)+len(rest) > maxLeases {
		return c.refuse(codeFailed, fmt.Errorf("a client may have %d tensors at once; release some", maxLeases))
	}
	if r.Describe {
		if err := c.link.send(reply{description: about, More: true}); err != nil {
			return err
		}
	}
	for listed, more := map[uint64]bool{}, true; more; {
		f, err := pack(rest, listed)
		if err != nil {
			return c.refuse(codeFailed, fmt.Errorf("the owner could not export its memory: %w", err))
		}
		for i := range f.Tensors {
			c.lastLease++
			f.Tensors[i].Lease, c.leases[c.lastLease] = c.lastLease, rest[i]
		}
		c.server.count(&c.server.stats.Leases, len(f.Tensors))
		leased := rest[:len(f.Tensors)]
		rest, more = rest[len(leased):], f.More
		if err := c.sendLeases(f, leased); err != nil {
			return err
		}
	}
	return nil
}

// sendLeases closes the frame's files.
func (c *session) sendLeases(f frame, leased []*publication) error {
	defer closeAll(f.files)
	err := c.mappings.add(leased)
	if err == nil {
		err = c.link.send(f.reply, f.files...)
	}
	if err != nil {
		c.mappings.drop(leased...) // No client can map a chunk without the whole frame.
	}
	return err
}

// pack fills one frame from the start of the list, with the chunks that are not listed yet.
func pack(list []*publication, listed map[uint64]bool) (f frame, err error) {
	for _, p := range list {
		if f.More = len(f.Tensors) == tensorsPerFrame || len(f.files) == filesPerFrame; f.More {
			break
		}
		info := p.info
		if chunk := p.export.Chunk; chunk != nil {
			info.Chunk, info.Offset = 2*chunk.ID, p.export.Offset
			if info.Writable {
				info.Chunk++
			}
			if !listed[info.Chunk] {
				file, err := chunk.File(info.Writable)
				if err != nil {
					closeAll(f.files)
					return frame{}, err
				}
				listed[info.Chunk] = true
				f.Chunks, f.files = append(f.Chunks, chunkInfo{info.Chunk, chunk.Size, info.Writable}), append(f.files, file)
			}
		}
		f.Tensors = append(f.Tensors, info)
	}
	return f, nil
}

func (c *session) release(leases []uint64) error {
	for _, lease := range leases {
		p := c.leases[lease]
		if p == nil {
			return fmt.Errorf("it released the lease %d, which it does not have", lease)
		}
		delete(c.leases, lease)
		c.mappings.drop(p)
		p.unref()
		c.server.count(&c.server.stats.Leases, -1)
	}
	return nil
}

func (c *session) openChannel(name string) error {
	c.channels = slices.DeleteFunc(c.channels, func(channel *Channel) bool { return channel.Err() != nil })
	if len(c.channels) >= maxChannels {
		return c.refuse(codeFailed, fmt.Errorf("a client may have %d channels at once; close some", maxChannels))
	}
	if err := checkName(name); err != nil {
		return c.refuse(codeFailed, err)
	}
	const apart = 128 // so that the counters share no cache line
	size := os.Getpagesize()
	channel, files, err := c.server.newChannel(name, pageLayout{Size: size, Signal: 0, Wait: apart})
	if err != nil {
		return c.refuse(codeFailed, fmt.Errorf("the owner could not make a channel: %w", err))
	}
	defer closeAll(files)
	c.channels = append(c.channels, channel)
	c.server.workers.Go(func() {
		select {
		case c.server.offers <- channel:
		case <-channel.Done():
		}
	})
	return c.link.send(reply{Channel: pageLayout{Size: size, Signal: apart, Wait: 0}}, files...)
}

// newChannel returns the owner's side, and the client's page and lifeline.
func (s *Server) newChannel(name string, layout pageLayout) (*Channel, []*os.File, error) {
	page, err := shm.Create("gpumem-channel", layout.Size)
	if err != nil {
		return nil, nil, err
	}
	ends, err := socketPair()
	if err != nil {
		page.Close()
		return nil, nil, err
	}
	defer ends[0].Close()
	theirs := []*os.File{page, ends[1]}
	channel, err := s.channels.open(name, layout, page, ends[0])
	if err != nil {
		closeAll(theirs)
		return nil, nil, err
	}
	return channel, theirs, nil
}
