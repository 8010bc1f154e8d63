package ranks

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/gpumem/gpumem/internal/ranks/rankstore"
)

// each joins with every config at once, and gives each rank's error.
func each(ctx context.Context, cfgs []Config, fn func(*Group) error) []error {
	errs := make([]error, len(cfgs))
	var all sync.WaitGroup
	for i, cfg := range cfgs {
		all.Go(func() {
			g, err := Join(ctx, cfg)
			if err == nil && fn != nil {
				err = fn(g)
			}
			errs[i] = errors.Join(err, g.Close())
		})
	}
	all.Wait()
	return errs
}

func configs(store rankstore.Store, size, nodes int) (cfgs []Config) {
	for rank := range size {
		cfgs = append(cfgs, Config{Rank: rank, Size: size, Store: store, Node: fmt.Sprint(rank % nodes), Timeout: 20 * time.Second})
	}
	return cfgs
}

func allSucceed(t *testing.T, errs []error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

func allFail(t *testing.T, errs []error, want string) {
	t.Helper()
	for i, err := range errs {
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("rank %d got %v, want %q", i, err, want)
		}
	}
}

// mortal is a store as seen by a rank that dies after some writes. It deletes nothing, to leave the most behind.
type mortal struct {
	rankstore.Store
	writes atomic.Int64
}

func (m *mortal) Set(ctx context.Context, key string, value []byte) error {
	if m.writes.Add(-1) < 0 {
		return errors.New("dead")
	}
	return m.Store.Set(ctx, key, value)
}

func (*mortal) Delete(context.Context, string) error { return nil }

func TestADeathWhileJoiningEndsTheJobAndSparesTheNext(t *testing.T) {
	for victim, writes := range []int64{6, 2, 2} {
		for lasts := range writes {
			t.Run(fmt.Sprint(victim, lasts), func(t *testing.T) {
				t.Parallel()
				folder := rankstore.Folder(t.TempDir())
				cfgs := configs(folder, 3, 3)
				dying := &mortal{Store: folder}
				dying.writes.Store(lasts)
				cfgs[victim].Store = dying
				ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
				defer cancel()
				allFail(t, each(ctx, cfgs, func(g *Group) error { return g.Barrier(ctx, "first") }), "")

				// The others come first, and find what the last job left.
				cfgs = configs(folder, 3, 3)
				early := make(chan []error)
				go func() { early <- each(t.Context(), cfgs[1:], nil) }()
				time.Sleep(20 * time.Millisecond)
				allSucceed(t, append(each(t.Context(), cfgs[:1], nil), <-early...))
			})
		}
	}
}

func TestADamagedInvitationIsPassedOver(t *testing.T) {
	folder := rankstore.Folder(t.TempDir())
	_ = folder.Set(t.Context(), "gpumem..invitation", []byte(strings.Repeat("../", 200)))
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	allFail(t, each(ctx, configs(folder, 2, 1)[1:], nil), "deadline exceeded")
	allSucceed(t, each(t.Context(), configs(folder, 2, 1), nil))
}

func TestMissingRanksAreNamed(t *testing.T) {
	cfgs := configs(new(rankstore.Memory), 4, 1)[:2]
	cfgs[0].Timeout = 500 * time.Millisecond
	allFail(t, each(t.Context(), cfgs, nil), "ranks 2, 3 of 4 did not come")
}

func TestSizesThatDiffer(t *testing.T) {
	cfgs := configs(new(rankstore.Memory), 3, 1)[:2]
	cfgs[1].Size = 2
	allFail(t, each(t.Context(), cfgs, nil), "rank 0 expects 3 ranks, but rank 1 expects 2")
}

func TestALongJobKeepsLittleAndLeavesNothing(t *testing.T) {
	for _, nodes := range []int{1, 2, 4} {
		store := new(rankstore.Memory)
		allSucceed(t, each(t.Context(), configs(store, 4, nodes), func(g *Group) error {
			for round := range 40 {
				half, err := g.Split(t.Context(), Choice{Color: (g.Rank() + round) % 4 / 2}, nil)
				if err := errors.Join(err, half.Barrier(t.Context(), "step"), half.Close()); err != nil {
					return err
				}
			}
			err := g.Barrier(t.Context(), "end")
			g.job.inbox.mu.Lock()
			defer g.job.inbox.mu.Unlock()
			if kept := len(store.Keys()) + len(g.job.inbox.slots) + len(g.job.inbox.unwanted) + len(g.children); kept > 16 {
				t.Errorf("%d nodes: %d things are kept", nodes, kept)
			}
			return err
		}))
		if keys := store.Keys(); len(keys) > 0 {
			t.Errorf("%d nodes: the job left %v", nodes, keys)
		}
	}
}
