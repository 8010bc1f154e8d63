package models

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/control"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
	"github.com/gpumem/gpumem/internal/testutil/testkit"
	"github.com/gpumem/gpumem/internal/testutil/testmodel"
	"github.com/gpumem/gpumem/safetensors"
	"github.com/gpumem/gpumem/share"
)

const page = testmodel.Page

// rig is a catalog on a device of its own. Its clients use the embedded rig's.
type rig struct {
	testdev.Rig
	catalog        *Catalog
	budget         *gpumem.Budget
	folder, socket string
	// beforeLoad runs between the taking of a model's memory and the reading of its tensors.
	beforeLoad atomic.Pointer[func(context.Context) error]
}

// newRig takes the limit in pages. 0 is none.
func newRig(t *testing.T, limit int, maxWait time.Duration) *rig {
	return newSharedRig(t, 0, limit, maxWait)
}

// newSharedRig also keeps a budget of so many pages, unless that is 0.
func newSharedRig(t *testing.T, budget, limit int, maxWait time.Duration, opts ...gpumem.Option) *rig {
	r := &rig{Rig: testdev.NewRig(t), folder: t.TempDir()}
	r.socket = filepath.Join(r.folder, "s")
	cfg := Config{Limit: limit * page, SharedBudget: budget * page, MaxWait: maxWait, Open: r.open, Log: slog.New(slog.DiscardHandler)}
	r.catalog = must.Get(Listen(context.Background(), testdev.Open(t, opts...), r.socket, cfg))
	r.budget = r.catalog.budget
	t.Cleanup(func() {
		r.OK(r.catalog.Close())
		if r.budget.Reserved() != 0 || limit > 0 && r.budget.PeakReserved() > limit*page {
			t.Errorf("at the end the budget has %v", r.budget)
		}
	})
	return r
}

func (r *rig) open(_ context.Context, path string) (*Source, error) {
	model, err := safetensors.Open(path)
	if err != nil {
		return nil, err
	}
	load := func(ctx context.Context, s *gpumem.Stream, a *gpumem.Allocator) (safetensors.Tensors, error) {
		if hook := r.beforeLoad.Swap(nil); hook != nil {
			if err := (*hook)(ctx); err != nil {
				return nil, err
			}
		}
		return model.Load(ctx, s, a)
	}
	return &Source{Path: path, Label: path, Model: model, Config: must.Get(ReadConfig(os.DirFS(path))), Load: load, Closer: model}, nil
}

// stallNextLoad holds the next load up until it is sent its outcome.
func (r *rig) stallNextLoad() chan<- error {
	outcome := make(chan error, 1)
	hook := func(ctx context.Context) error {
		select {
		case err := <-outcome:
			return err
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	r.beforeLoad.Store(&hook)
	return outcome
}

func (r *rig) write(name string, pages int, value byte) string {
	return testmodel.Write(filepath.Join(r.folder, name), pages, value)
}

func (r *rig) change(op, name, path string) error {
	_, err := control.Ask(r.Ctx, r.socket, control.Request{Op: op, Model: name, Path: path}, time.Minute)
	return err
}

func (r *rig) add(name string, pages int, value byte) {
	r.Helper()
	r.OK(r.change(control.OpAdd, name, r.write(name, pages, value)))
}

func (r *rig) attach(name string) *share.Client {
	return must.Get(share.AttachWith(r.Ctx, r.Dev, r.socket, share.WithModel(name)))
}

// take checks that the client gets the model that holds value.
func (r *rig) take(client *share.Client, value byte) (share.Model, error) {
	m, err := client.TakeModel(r.Ctx)
	if err == nil {
		err = testmodel.Check(r.Ctx, r.S, m, value)
	}
	return m, err
}

// use returns a client that holds the model.
func (r *rig) use(name string, value byte) *share.Client {
	r.Helper()
	client := r.attach(name)
	_, err := r.take(client, value)
	r.OK(err)
	return client
}

func (r *rig) useLater(name string, value byte) (client *share.Client, outcome func() error) {
	client = r.attach(name)
	return client, later(func() error {
		_, err := r.take(client, value)
		return err
	})
}

func later(call func() error) (outcome func() error) {
	done := make(chan error, 1)
	go func() { done <- call() }()
	return func() error { return <-done }
}

// reaches waits until the models read as want: for each its name, state, clients and reserved pages.
func (r *rig) reaches(want string) {
	r.Helper()
	var got string
	defer func() {
		if r.Failed() {
			r.Logf("the models are %q, and the budget has %v", got, r.budget)
		}
	}()
	testkit.Eventually(r, "the models are "+want, func() bool {
		var rows []string
		status := r.catalog.Status()
		for _, m := range status.Models {
			rows = append(rows, fmt.Sprint(m.Name, " ", m.State, " ", m.Clients, " ", m.ReservedBytes/page))
		}
		got = strings.Join(rows, ", ")
		return got == want && status.ReservedBytes == r.budget.Reserved()
	})
}
