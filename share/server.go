package share

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/control"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/sys/callargs"
)

// Server offers one device's tensors on a Unix socket.
type Server struct {
	dev      *core.Device
	settings listenSettings
	catalog  control.Catalog
	socket   *socketFile
	channels channelSet
	offers   chan *Channel
	life     context.Context
	workers  sync.WaitGroup
	close    func() error
	keeper   *keeper // nil with no budget

	mu        sync.Mutex
	published map[string]*publication // nil once closed
	serial    uint64
	stats     Stats

	models         map[string]*generation // under mu; nil once closed
	lastGeneration uint64                 // under mu
}

// ListenOption is a setting of [Listen].
type ListenOption func(*listenSettings)

type listenSettings struct {
	budget   *budgetSettings
	users    []int
	metadata map[string]string
	ready    <-chan struct{}
	timeout  time.Duration
	catalog  control.Catalog // only gpumem serve has one
}

// WithUsers lets other users attach too, by their numeric IDs as this process sees them.
func WithUsers(uids ...int) ListenOption {
	return func(s *listenSettings) { s.users = append(s.users, uids...) }
}

// WithMetadata gives every client these strings, such as a model's name.
func WithMetadata(metadata map[string]string) ListenOption {
	return func(s *listenSettings) { s.metadata = maps.Clone(metadata) }
}

// WithReady keeps clients waiting until ready is closed, so that none sees half of what is being published. The members
// of a budget do not wait.
func WithReady(ready <-chan struct{}) ListenOption {
	return func(s *listenSettings) { s.ready = ready }
}

// Stats counts what a server has at one moment.
type Stats struct {
	Published int // names, not counting those in models
	Clients   int // connections
	Leases    int // tensors that clients have taken and not released
	Channels  int // that are open, accepted or not

	_ struct{}
}

// Listen makes a socket at path, to which only this user may attach. It replaces a socket that nobody listens on,
// and never a live one ([gpumem.ErrBusy]) or any other file ([os.ErrExist]). The server closes with its device.
func Listen(dev *gpumem.Device, path string, opts ...ListenOption) (*Server, error) {
	settings := callargs.Apply(listenSettings{timeout: ioTimeout}, opts)
	srv, err := listen(dev, path, settings)
	return srv, fail(err, "listen on %q", path)
}

func listen(dev *gpumem.Device, path string, settings listenSettings) (*Server, error) {
	if err := dev.Require(gpumem.FeatureSharing); err != nil {
		return nil, err
	}
	if i := slices.IndexFunc(settings.users, func(uid int) bool { return uid < 0 }); i >= 0 {
		return nil, fmt.Errorf("%d is not a user ID; name each user by the number that id -u prints", settings.users[i])
	}
	d := (*core.Device)(dev)
	s := &Server{dev: d, settings: settings, offers: make(chan *Channel), published: map[string]*publication{}}
	if s.models, s.catalog = map[string]*generation{}, settings.catalog; s.catalog == nil {
		s.catalog = ownersCatalog{s, map[string]int{}}
	}
	if _, err := encodeFrame(s.greeting()); err != nil {
		return nil, fmt.Errorf("the metadata is too large: %w", err)
	}
	if err := settings.budget.check(d); err != nil {
		return nil, err
	}
	if settings.budget != nil {
		settings.budget.ownGivesUp = settings.catalog != nil
	}
	var mode os.FileMode = 0o600
	if len(settings.users) > 0 {
		mode = 0o666 // A mode cannot name users, so their credentials decide.
	}
	var err error
	if s.socket, err = claimSocket(path, mode); err != nil {
		return nil, err
	}
	s.channels.dev = d
	life, end := context.WithCancel(context.Background())
	s.life, s.keeper = life, newKeeper(life, settings.budget, s.socket.path, d.Logger())
	s.workers.Go(s.acceptClients)
	s.close = closeWithDevice(d, func() error {
		end()
		return s.shutDown()
	})
	return s, nil
}

// closeWithDevice returns a function that runs shutDown once, unless the device's Close has.
func closeWithDevice(dev *core.Device, shutDown func() error) func() error {
	var once sync.Once
	closeOnce := func() (err error) {
		once.Do(func() { err = shutDown() })
		return err
	}
	forget := dev.OnClose(closeOnce)
	return func() error {
		defer forget()
		return closeOnce()
	}
}

func (s *Server) greeting() reply {
	info := s.dev.Info()
	return reply{Version: version, Device: deviceID{info.Backend, info.UUID}, description: description{Metadata: s.settings.metadata}}
}

func (s *Server) awaitReady() error {
	if s.settings.ready != nil {
		select {
		case <-s.settings.ready:
		case <-s.life.Done():
			return errServerClosed
		}
	}
	return nil
}

func (s *Server) acceptClients() {
	// A keeper must hear at once from the last one's members, or it would give their memory to the owner's loads.
	if s.keeper == nil && s.awaitReady() != nil {
		return
	}
	for s.life.Err() == nil {
		conn, err := s.socket.Accept()
		if unix, ok := conn.(*net.UnixConn); ok {
			s.workers.Go(func() { s.serve(link{unix, s.settings.timeout}) })
		} else if !errors.Is(err, net.ErrClosed) {
			// Most likely out of descriptors, which passes as clients leave.
			s.dev.Logger().Warn("could not accept a client", "socket", s.socket.path, "error", err)
			time.Sleep(50 * time.Millisecond)
		}
	}
}

// Accept waits for a client to open a channel. One that has ended by then is skipped. Clients attach and
// take without it.
func (s *Server) Accept(ctx context.Context) (*Channel, error) {
	const op = "accept a channel"
	if s == nil || s.dev == nil {
		return nil, fail(errNoServer, op)
	}
	if err := callargs.CheckContext(ctx); err != nil {
		return nil, fail(err, op)
	}
	select {
	case c := <-s.offers:
		return c, nil
	case <-s.life.Done():
		return nil, fail(errServerClosed, op)
	case <-s.dev.Driver().Latch().Done():
		return nil, fail(s.dev.Driver().Latch().Err(), op)
	case <-ctx.Done():
		return nil, fail(ctx.Err(), op)
	}
}

// Stats counts what the server has now, which is nothing once it has closed.
func (s *Server) Stats() Stats {
	if s == nil {
		return Stats{}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	stats := s.stats
	stats.Published, stats.Channels = len(s.published), s.channels.count()
	return stats
}

func (s *Server) count(counter *int, change int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	*counter += change
}

// Close removes the socket, ends every channel and withdraws every name and model. Clients keep what they have taken
// and not released, and that memory is retired, as if they had been lost: see [gpumem.Breakdown.Retired].
func (s *Server) Close() error {
	if s == nil || s.dev == nil {
		return nil
	}
	return s.close()
}

func (s *Server) shutDown() error {
	s.keeper.closeRoll()
	err := s.socket.Close()
	s.workers.Wait()
	s.channels.close()
	s.mu.Lock()
	published := slices.Collect(maps.Values(s.published))
	models := s.models
	s.published, s.models = nil, nil
	s.mu.Unlock()
	for _, g := range models {
		g.drop()
	}
	for _, p := range published {
		p.unref()
	}
	return fail(err, "close the server")
}
