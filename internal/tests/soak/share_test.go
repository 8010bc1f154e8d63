package soak

import (
	"errors"
	"path/filepath"
	"sync"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/share"
)

var shareOps = []operation{
	{name: "share/publish", weight: 3, run: withOne(anything, publishAndTake), require: feature(gpumem.FeatureSharing)},
	{name: "share/channel", weight: 2, run: withOne(anything, overAChannel), require: feature(gpumem.FeatureSharing)},
}

type sharing struct {
	shareable *source
	socket    string
	server    *share.Server
	client    *share.Client
	follower  *share.Client // of the served model
	// acceptMu pairs each OpenChannel with its Accept.
	acceptMu sync.Mutex
}

func (w *worker) openSharing() {
	if w.dev.Require(gpumem.FeatureSharing) != nil {
		return
	}
	w.shareable = w.enlist(1, w.newSource(gpumem.AllocatorConfig{Name: "shareable", Shareable: true, Limit: w.limit}))
	w.socket = filepath.Join(w.folder, "socket")
	w.server = must.Get(share.Listen(w.dev, w.socket))
	w.client = must.Get(share.Attach(w.ctx, w.dev, w.socket))
	w.s = w.newStream()
	w.expect(w.publishGeneration() > 0, "the first model did not fit")
	w.leave()
	w.follower = must.Get(share.AttachWith(w.ctx, w.dev, w.socket, share.WithModel(servedName)))
}

// closeSharing waits for every lease, since a server that closes retires what its clients still have.
func (w *worker) closeSharing() {
	if w.server == nil {
		return
	}
	w.ok(errors.Join(w.client.Close(), w.follower.Close(), w.server.WithdrawModel(servedName)))
	w.note("wait for the server to be empty: %+v", w.server.Stats())
	for w.server.Stats() != (share.Stats{}) {
		time.Sleep(time.Millisecond)
	}
	w.ok(w.server.Close())
}

// publish offers a copy of some of src under the worker's name. It is nil if memory is short.
func (w *worker) publish(src *item, opts ...share.PublishOption) *item {
	p := w.part(src.slice(0, min(len(src.want), w.large)))
	it := w.alloc(w.shareable, len(p.want))
	if it != nil {
		w.copy(it.piece, p)
		w.ok(w.server.Publish(w.ctx, w.name, it.tensor(), opts...))
	}
	return it
}

// publishAndTake leaves the memory to the client's lease.
func publishAndTake(w *worker, src *item) bool {
	it := w.publish(src, share.WithWrite())
	if it == nil {
		return false
	}
	taken, err := w.client.Take(w.ctx, w.name)
	w.ok(w.server.Withdraw(w.name))
	if !w.ok(err, gpumem.ErrOutOfMemory) {
		return false
	}
	w.replace(it, taken.Buffer(), it.want)
	w.refuses(func() error { _, err := w.client.Take(w.ctx, w.name); return err }, share.ErrNotFound)
	return true
}

// overAChannel has a client of its own read what the owner writes later, ordered by signals alone.
func overAChannel(w *worker, src *item) bool {
	it := w.publish(src)
	if it == nil {
		return false
	}
	client := must.Get(share.Attach(w.ctx, w.dev, w.socket))
	taken := must.Get(client.Take(w.ctx, w.name))
	w.ok(w.server.Withdraw(w.name))
	theirs, ours := w.connect(client)
	own, theirStream := w.s, w.newStream()
	for range 1 + w.rng.IntN(3) {
		w.stall(own)
		w.fill(w.part(it.piece))
		w.ok(ours.Signal(own))
		w.ok(theirs.Wait(theirStream))
		w.on(theirStream, func() { w.verify(piece{taken.Buffer(), it.want}) })
		w.ok(theirs.Signal(theirStream))
		w.ok(ours.Wait(own))
	}
	w.ok(own.Sync(w.ctx))
	w.ok(theirStream.Sync(w.ctx))
	w.ok(theirStream.Close())
	w.ok(client.Close())
	return w.ok(ours.Close())
}

func (w *worker) connect(client *share.Client) (theirs, ours *share.Channel) {
	w.acceptMu.Lock()
	defer w.acceptMu.Unlock()
	return must.Get(client.OpenChannel(w.ctx, w.name)), must.Get(w.server.Accept(w.ctx))
}
