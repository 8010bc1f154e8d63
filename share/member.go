package share

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/format/display"
	"github.com/gpumem/gpumem/internal/mem/quota"
	"github.com/gpumem/gpumem/internal/sys/callargs"
)

var (
	errNoMember     = errors.New("the member is nil; get one from Join")
	errMemberClosed = fmt.Errorf("the member is %w", gpumem.ErrClosed)
)

// MemberConfig describes a member of a shared budget. The zero value is valid.
type MemberConfig struct {
	// Name appears in the keeper's status and logs, and in other members' errors. The default is the program's name.
	Name string
	// Guarantee is the bytes that the member always holds, whether it uses them or not. Joining waits for them.
	Guarantee int
	// TurnSize is the bytes that the member needs in all during a turn. A turn then begins only once they are granted, and
	// keeps them to its end, so that two members never each get half of what they need.
	TurnSize int
	// Evict, if set, is called when idle memory is not enough for a member, this one included, and before any is put to
	// sleep. It may free about lack bytes that the program can do without, or nothing. It runs on a goroutine of its own,
	// again and again while the shortage lasts, and must not wait for memory or close the member.
	Evict func(lack int)

	_ [0]func()
}

// Member is a process's part in a budget that a [Server] keeps.
type Member struct {
	dev    *core.Device
	config MemberConfig
	token  string // by which a keeper knows it again
	budget *core.Budget
	grant  *quota.Grant
	shared atomic.Bool                         // the budget has taken the grant
	dial   func(context.Context) (link, error) // gives a connection that is ready for the request to join

	life    context.Context // ends at Close, under mu
	errands sync.WaitGroup  // whatever may call the driver or Evict; added to under mu, while life lasts
	close   func() error
	left    chan struct{} // closed when the last connection has ended

	news     chan struct{} // wakes the connection's writer
	refunded atomic.Bool   // the grant may have become larger than it need be

	mu       sync.Mutex
	changed  chan struct{} // closed and replaced at each change that somebody may wait for
	keeper   *keeperLink   // nil while there is none
	patience time.Duration // for the keeper's answers
	wants    map[uint64]*want
	lastWant uint64
	turns
}

// Join makes this process a member of the budget that the server at path keeps, which must be on the same physical device
// as dev. If nothing listens at path yet, it fails at once with [ErrPeerGone]. The member closes with its device.
//
// If the server goes, the member goes on within what it holds, and joins the next one at path by itself.
func Join(ctx context.Context, dev *gpumem.Device, path string, config MemberConfig) (*Member, error) {
	m, err := joinAt(ctx, dev, path, config)
	return m, fail(err, "join the budget at %q", path)
}

func joinAt(ctx context.Context, dev *gpumem.Device, path string, config MemberConfig) (*Member, error) {
	if err := dev.Require(gpumem.FeatureSharing); err != nil {
		return nil, err
	}
	if whole, err := filepath.Abs(path); err == nil && path != "" {
		path = whole // The process may change folder before it joins again.
	}
	d := (*core.Device)(dev)
	return newMember(ctx, d, config, func(ctx context.Context) (link, error) { return dialKeeper(ctx, d, path) })
}

func dialKeeper(ctx context.Context, dev *core.Device, path string) (link, error) {
	l, greeting, err := connectWith(ctx, path, request{Member: true})
	if err != nil {
		return link{}, err
	}
	if ours, theirs := dev.Info(), greeting.Device; theirs != (deviceID{ours.Backend, ours.UUID}) {
		l.Close()
		return link{}, fmt.Errorf("the server is on the device %.80q, and %s is %q; use the server's device", theirs.UUID, ours.Name(), ours.UUID)
	}
	return l, nil
}

// Join is [Join] for the server's own process and device. Once the server has closed, the member goes on like any other,
// and joins the next one at the same path.
func (s *Server) Join(ctx context.Context, config MemberConfig) (*Member, error) {
	const op = "join the server's own budget"
	if s == nil || s.dev == nil {
		return nil, fail(errNoServer, op)
	}
	if s.keeper == nil {
		return nil, fail(errors.New("the server keeps none; give Listen the option WithBudget"), op)
	}
	if s.life.Err() != nil {
		return nil, fail(errServerClosed, op)
	}
	m, err := newMember(ctx, s.dev, config, func(ctx context.Context) (link, error) {
		if s.life.Err() != nil {
			return dialKeeper(ctx, s.dev, s.socket.path)
		}
		return s.keeper.dialLocally()
	})
	return m, fail(err, op)
}

func (k *keeper) dialLocally() (link, error) {
	files, err := socketPair()
	if err != nil {
		return link{}, err
	}
	defer closeAll(files)
	ours, err := net.FileConn(files[0])
	if err != nil {
		return link{}, err
	}
	theirs, err := net.FileConn(files[1])
	if err != nil {
		ours.Close()
		return link{}, err
	}
	go func(l link) {
		defer l.Close()
		if join, err := l.receiveRequest(); err == nil {
			k.serve(l, join, true)
		}
	}(link{theirs.(*net.UnixConn), ioTimeout})
	return link{ours.(*net.UnixConn), ioTimeout}, nil
}

func newMember(ctx context.Context, dev *core.Device, config MemberConfig, dial func(context.Context) (link, error)) (*Member, error) {
	config.Name = cmp.Or(config.Name, display.Short(filepath.Base(os.Args[0]), maxMemberName/2))
	budget, err := dev.BudgetToShare()
	if err := cmp.Or(callargs.CheckContext(ctx), checkMemberName(config.Name),
		core.CheckSize("the Guarantee", config.Guarantee), core.CheckSize("the TurnSize", config.TurnSize), err); err != nil {
		return nil, err
	}
	m := &Member{
		dev: dev, config: config, token: rand.Text(), budget: budget, dial: dial, wants: map[uint64]*want{}, patience: answerPatience,
		left: make(chan struct{}), news: make(chan struct{}, 1), changed: make(chan struct{}),
	}
	m.grant = quota.NewGrant(budget.Meter(), lender{m})
	life, end := context.WithCancel(context.Background())
	m.life = life
	k, err := m.enrol(ctx)
	if err != nil {
		end()
		return nil, err
	}
	go m.stayJoined(k)
	m.close = closeWithDevice(dev, func() error {
		m.shutDown(end)
		return nil
	})
	if err = m.awaitGuarantee(ctx); err == nil {
		err = budget.Share(dev, lender{m}, m.grant)
	}
	if err != nil {
		return nil, errors.Join(err, m.close())
	}
	m.shared.Store(true)
	return m, nil
}

func (m *Member) awaitGuarantee(ctx context.Context) error {
	w := m.newWant(false)
	defer w.Close()
	m.mu.Lock()
	for w.ask(m.config.Guarantee) != core.Met {
		if m.life.Err() != nil {
			m.mu.Unlock()
			return errMemberClosed
		}
		if !m.awaitChange(ctx.Done()) {
			m.mu.Unlock()
			return fmt.Errorf("%w while waiting for the guarantee; %s", ctx.Err(), lender{m}.Holders())
		}
	}
	m.mu.Unlock()
	return nil
}

// Budget is for [gpumem.AllocatorConfig.Budget]. It takes only allocators of [gpumem.GPU] memory on the member's device, and not
// the [gpumem.DriverPool] strategy. Its SetLimit sets a further limit for this member alone.
func (m *Member) Budget() *gpumem.Budget {
	if m == nil {
		return nil
	}
	return (*gpumem.Budget)(m.budget)
}

// Close leaves the budget, and ends the waits for it. Close the allocators first: those that are open get no more grants, so
// a sleeping one cannot wake, and what they have reserved stays counted until they give it back.
func (m *Member) Close() error {
	if m == nil || m.dev == nil {
		return nil
	}
	return m.close()
}

func (m *Member) shutDown(endLife func()) {
	m.mu.Lock()
	endLife()
	m.grant.SetProspect(0)
	m.announce()
	m.mu.Unlock()
	m.errands.Wait()
	m.mu.Lock()
	m.cancelSleep()
	m.nudge()
	m.mu.Unlock()
	if m.reserved() == 0 {
		select {
		case <-m.left:
		case <-time.After(answerPatience):
		}
	}
}

// reserved is 0 until the budget's allocators depend on the grant.
func (m *Member) reserved() int {
	if !m.shared.Load() {
		return 0
	}
	return m.budget.Meter().Used()
}

// announce wakes whoever waits for a change, and the writer. It needs the lock.
func (m *Member) announce() {
	close(m.changed)
	m.changed = make(chan struct{})
	m.budget.Notify()
	m.nudge()
}

func (m *Member) nudge() {
	select {
	case m.news <- struct{}{}:
	default:
	}
}

// awaitChange lets go of the lock meanwhile. It reports false if stop came first.
func (m *Member) awaitChange(stop <-chan struct{}) bool {
	changed := m.changed
	m.mu.Unlock()
	defer m.mu.Lock()
	select {
	case <-changed:
		return true
	case <-stop:
		return false
	}
}
