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

// maxPendingUnmaps is how many pages of ended channels may stay mapped while other channels are open.
const maxPendingUnmaps = 256

// channelSet keeps a server's or a client's channels.
//
// Unregistering a page can wait, inside the driver, for every stream, and so for the peers of other channels. It is
// therefore put off until none is open.
type channelSet struct {
	dev           *core.Device
	watchers      sync.WaitGroup
	pages         sync.Mutex // held while one is mapped or unmapped
	pendingUnmaps []func()   // under pages

	mu   sync.Mutex
	live map[*Channel]struct{}
}

// open makes a channel and starts watching it. The caller still owns both files. It is not called during or after
// close.
func (cs *channelSet) open(name string, layout pageLayout, page, lifeline *os.File) (*Channel, error) {
	if err := cs.dev.Enter(); err != nil {
		return nil, err
	}
	defer cs.dev.Exit()
	conn, err := net.FileConn(lifeline)
	if err != nil {
		return nil, err
	}
	unix, ok := conn.(*net.UnixConn)
	if !ok {
		return nil, errors.Join(errors.New("the lifeline is not a Unix socket"), conn.Close())
	}
	cs.pages.Lock()
	defer cs.pages.Unlock()
	words, unmap, err := ops.MapWords(cs.dev, page, layout.Size)
	if err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	c := &Channel{
		dev: cs.dev, name: name, words: words, layout: layout, lifeline: unix,
		done: make(chan struct{}), users: map[*timeline.Timeline]*streamUse{},
	}
	cs.mu.Lock()
	defer cs.mu.Unlock()
	if cs.live == nil {
		cs.live = map[*Channel]struct{}{}
	}
	cs.live[c] = struct{}{}
	cs.watchers.Go(func() {
		c.watch()
		cs.remove(c, unmap)
	})
	return c, nil
}

func (cs *channelSet) remove(c *Channel, unmap func()) {
	cs.pages.Lock()
	defer cs.pages.Unlock()
	cs.mu.Lock()
	delete(cs.live, c)
	cs.mu.Unlock()
	if cs.pendingUnmaps = append(cs.pendingUnmaps, unmap); cs.count() == 0 || len(cs.pendingUnmaps) > maxPendingUnmaps {
		for _, unmap := range cs.pendingUnmaps {
			unmap()
		}
		cs.pendingUnmaps = nil
	}
}

func (cs *channelSet) count() int {
	cs.mu.Lock()
	defer cs.mu.Unlock()
	return len(cs.live)
}

// close ends every channel, and waits until their streams have passed them.
func (cs *channelSet) close() {
	cs.mu.Lock()
	live := slices.Collect(maps.Keys(cs.live))
	cs.mu.Unlock()
	for _, c := range live {
		c.end(errChannelClosed)
	}
	cs.watchers.Wait()
}
