package share

import (
	"errors"
	"maps"
	"net"
	"os"
	"slices"
	"sync"

	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/mem/timeline"
	"github.com/gpumem/gpumem/internal/ops"
)

// maxSpent is how many pages of ended channels wait for a quiet moment.
const maxSpent = 256

// switchboard keeps a server's or a client's channels.
//
// Unregistering a page can wait, inside the driver, for every stream, and so for the peers of other channels. It is
// therefore put off until none is open.
type switchboard struct {
	dev      *core.Device
	watchers sync.WaitGroup
	pages    sync.Mutex // held while one is mapped or unmapped
	spent    []func()   // under pages

	mu   sync.Mutex
	live map[*Channel]struct{}
}

// open keeps neither file. It is not called during or after close.
func (b *switchboard) open(name string, layout pageLayout, page, lifeline *os.File) (*Channel, error) {
	if err := b.dev.Enter(); err != nil {
		return nil, err
	}
	defer b.dev.Exit()
	conn, err := net.FileConn(lifeline)
	if err != nil {
		return nil, err
	}
	unix, ok := conn.(*net.UnixConn)
	if !ok {
		return nil, errors.Join(errors.New("the lifeline is not a Unix socket"), conn.Close())
	}
	b.pages.Lock()
	defer b.pages.Unlock()
	words, unmap, err := ops.MapWords(b.dev, page, layout.Size)
	if err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	c := &Channel{
		dev: b.dev, name: name, words: words, layout: layout, lifeline: unix,
		done: make(chan struct{}), users: map[*timeline.Timeline]*use{},
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.live == nil {
		b.live = map[*Channel]struct{}{}
	}
	b.live[c] = struct{}{}
	b.watchers.Go(func() {
		c.watch()
		b.forget(c, unmap)
	})
	return c, nil
}

func (b *switchboard) forget(c *Channel, unmap func()) {
	b.pages.Lock()
	defer b.pages.Unlock()
	b.mu.Lock()
	delete(b.live, c)
	b.mu.Unlock()
	if b.spent = append(b.spent, unmap); b.count() == 0 || len(b.spent) > maxSpent {
		for _, unmap := range b.spent {
			unmap()
		}
		b.spent = nil
	}
}

func (b *switchboard) count() int {
	b.mu.Lock()
	defer b.mu.Unlock()
	return len(b.live)
}

// close ends every channel, and waits until their streams have passed them.
func (b *switchboard) close() {
	b.mu.Lock()
	live := slices.Collect(maps.Keys(b.live))
	b.mu.Unlock()
	for _, c := range live {
		c.end(errChannelClosed)
	}
	b.watchers.Wait()
}
