package selfcheck

import (
	"cmp"
	"fmt"
	"path/filepath"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/share"
)

func (w *worker) listen(opts ...share.ListenOption) (server *share.Server, socket string, err error) {
	folder, err := w.folder()
	if err != nil {
		return nil, "", err
	}
	socket = filepath.Join(folder, "socket")
	server, err = share.Listen(w.dev, socket, opts...)
	w.atEnd(server.Close)
	return server, socket, err
}

// modelsCheck has a client take three generations of a model. Each must stay whole after it has been replaced.
func modelsCheck(w *worker) (path, detail string, err error) {
	const generations = 3
	a, err := w.newPool(gpumem.AllocatorConfig{Shareable: true})
	if err != nil {
		return "", "", err
	}
	server, socket, err := w.listen()
	if err != nil {
		return "", "", err
	}
	path = "descriptors"
	var client *share.Client
	var taken [generations]share.Model
	var wants [generations][]byte
	for i := range generations {
		if wants[i], err = w.publishGeneration(server, a); err == nil && i == 0 {
			client, err = share.AttachWith(w.ctx, w.dev, socket, share.WithModel(sharedName))
			w.atEnd(client.Close)
		} else if err == nil {
			_, err = client.WaitForNewer(w.ctx, taken[i-1].Generation)
		}
		if err == nil {
			taken[i], err = client.TakeModel(w.ctx)
			w.atEnd(taken[i].Free)
		}
		if err != nil {
			return path, "", err
		}
	}
	for i, model := range taken {
		if err := w.verify(fmt.Sprint("generation ", model.Generation), model.Tensors[sharedName].Buffer(), wants[i]); err != nil {
			return path, "", err
		}
	}
	return path, fmt.Sprintf("%d generations of %s, taken by a client in the same process", generations, bytesize.Format(sharedSize)), nil
}

// publishGeneration leaves the memory to the server, and returns its contents.
func (w *worker) publishGeneration(server *share.Server, a *gpumem.Allocator) ([]byte, error) {
	x, err := a.NewTensor(w.s, dtype.Uint8, sharedSize)
	if err != nil {
		return nil, err
	}
	want, err := w.fillRandom(x.Buffer())
	if err == nil {
		_, err = server.PublishModel(w.ctx, sharedName, share.Model{Tensors: map[string]gpumem.Tensor{sharedName: x}})
	}
	return want, cmp.Or(err, x.Free())
}

// member has one buffer, which it fills in its first turn.
type member struct {
	*share.Member
	pool    *gpumem.Allocator
	weights filled
}

// budgetCheck has two members take turns in a budget that fits one. The first declares its pool unchanged.
func budgetCheck(w *worker) (path, detail string, err error) {
	const turns = 5
	if err := w.dev.Require(gpumem.FeatureVirtualMemory); err != nil {
		return "", "", err
	}
	size := (*core.Device)(w.dev).Info().PageSize
	_, socket, err := w.listen(share.WithBudget(size))
	if err != nil {
		return "", "", err
	}
	var members [2]member
	for i := range members {
		m := &members[i]
		if m.Member, err = share.Join(w.ctx, w.dev, socket, share.MemberConfig{}); err == nil {
			w.atEnd(m.Close)
			m.pool, err = w.newPool(gpumem.AllocatorConfig{Budget: m.Budget()})
		}
		if err != nil {
			return "", "", err
		}
	}
	path = pathOf(members[0].pool)
	for turn := range turns {
		if err := w.takeTurn(&members[turn%2], members[1-turn%2].pool, size, turn == 0); err != nil {
			return path, "", fmt.Errorf("turn %d: %w", turn+1, err)
		}
	}
	return path, fmt.Sprintf("%d turns of two members in one process, each with all %s of the budget", turns, bytesize.Format(size)), nil
}

func (w *worker) takeTurn(m *member, other *gpumem.Allocator, size int, unchanged bool) error {
	inside, end, err := m.BeginTurn(w.ctx)
	if err != nil {
		return err
	}
	defer end()
	if m.weights.want == nil {
		if m.weights.Buffer, err = m.pool.AllocWait(inside, w.s, size); err == nil {
			w.atEnd(m.weights.Free)
			m.weights.want, err = w.fillRandom(m.weights.Buffer)
		}
		if err = cmp.Or(err, m.pool.SetUnchanged(unchanged)); err != nil {
			return err
		}
	}
	if stats := other.Stats(); stats.Reserved > 0 {
		return fmt.Errorf("the budget is passed, since the other member still has memory: %v", stats)
	}
	return w.verify("the member's buffer", m.weights.Buffer, m.weights.want)
}
