package group

import (
	"cmp"
	"context"
	"errors"
	"os"
	"sync"
	"time"

	"github.com/gpumem/gpumem/internal/ranks"
	"github.com/gpumem/gpumem/internal/ranks/rankstore"
	"github.com/gpumem/gpumem/internal/sys/callargs"
)

// Store is where ranks meet, and where those on different nodes leave each other messages and heartbeats. Its
// methods are called from several goroutines and must not wait for a key. Once Set has returned, every rank's Get
// must see the value. Keys are short and made of letters, digits and dots.
//
// One job at a time may use a store, so give each its own prefix. What an earlier job left there does no harm.
//
// Store will never gain a method: what more a store can do will be an optional interface beside it.
type Store interface {
	// Set replaces the key's whole value in one step.
	Set(ctx context.Context, key string, value []byte) error
	// Get reports a missing key with found, not with an error.
	Get(ctx context.Context, key string) (value []byte, found bool, err error)
	// Delete does nothing if the key is missing.
	Delete(ctx context.Context, key string) error
}

// Option is a setting of [Join] or [Run].
type Option func(*settings)

type settings struct {
	ranks.Config
	folder   string
	ownStore bool
}

// WithStore makes Join ignore the environment, and meet in store as that rank of size.
func WithStore(store Store, rank, size int) Option {
	return func(s *settings) { s.Store, s.Rank, s.Size, s.ownStore = store, rank, size, true }
}

// WithFolder names a folder that all ranks share, in place of $GPUMEM_RENDEZVOUS.
func WithFolder(dir string) Option { return func(s *settings) { s.folder = dir } }

// WithTimeout bounds the join and each collective call, whatever their contexts allow. The default is 10 minutes.
func WithTimeout(timeout time.Duration) Option { return func(s *settings) { s.Timeout = timeout } }

// WithHeartbeatTimeout sets how long a rank's process may be stopped or out of reach before it counts as dead. The
// default is 30 seconds. Give all ranks the same. Within a Linux node, a process that ends is noticed at once.
func WithHeartbeatTimeout(timeout time.Duration) Option {
	return func(s *settings) { s.HeartbeatTimeout = timeout }
}

// Join waits for all the ranks that the launcher started, and returns their group. ctx bounds only that wait.
// Close the group before the process ends, or the others take this rank for dead.
func Join(ctx context.Context, opts ...Option) (*Group, error) {
	s := callargs.Apply(settings{}, opts)
	if !s.ownStore {
		if err := s.FromEnvironment(os.Getenv, s.folder); err != nil {
			return nil, wrap("join the ranks", err)
		}
	}
	g, err := ranks.Join(ctx, s.Config)
	return (*Group)(g), wrap("join the ranks", err)
}

// Run calls fn on size goroutines, each a rank of one group, and closes their groups. A rank that returns an error
// fails the group and ends the others' contexts. Run returns the first error that is not a result of that, and
// [FailedRank] says whose it is.
func Run(ctx context.Context, size int, fn func(ctx context.Context, g *Group) error, opts ...Option) error {
	s := callargs.Apply(settings{}, opts)
	switch err := cmp.Or(ranks.CheckSize(size), callargs.CheckContext(ctx)); {
	case err != nil:
		return wrap("run ranks", err)
	case fn == nil:
		return wrap("run ranks", errors.New("the function is nil"))
	case s.ownStore || s.folder != "":
		return wrap("run ranks", errors.New("goroutines meet in memory; WithStore and WithFolder are for Join"))
	}
	s.Store, s.Size = new(rankstore.Memory), size
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	var mu sync.Mutex
	var errs []error // oldest first
	var all sync.WaitGroup
	for s.Rank = range size {
		cfg := s.Config
		all.Go(func() {
			var g *ranks.Group
			err := errors.New("its goroutine ended without returning") // As in a test's Fatal.
			defer func() {
				if err == nil {
					return
				}
				mu.Lock()
				errs = append(errs, withRank(cfg.Rank, err))
				mu.Unlock()
				_ = g.Fail(err)
				cancel()
				g.Close()
			}()
			g, joinErr := ranks.Join(ctx, cfg)
			if joinErr != nil {
				err = wrap("join the ranks", joinErr)
			} else if err = fn(ctx, (*Group)(g)); err == nil {
				err = (*Group)(g).Close()
			}
		})
	}
	all.Wait()
	return rootCause(errs)
}
