// Package rival keeps a shared budget for tests of members in other languages, and competes for all of it.
package rival

import (
	"context"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/share"
)

// Start returns the socket of a budget. Its member "rival" takes one turn after another that needs the whole budget, so any other
// member sleeps as soon as its turn ends. The rival stays in its turn while a file has the socket's name with ".hold" added.
func Start(tb testing.TB, dev *gpumem.Device, budget int) (socket string) {
	socket = filepath.Join(tb.TempDir(), "budget")
	server := must.Get(share.Listen(dev, socket, share.WithBudget(budget)))
	ctx, cancel := context.WithCancel(context.Background())
	member := must.Get(server.Join(ctx, share.MemberConfig{Name: "rival", TurnSize: budget}))
	var running sync.WaitGroup
	running.Go(func() {
		for ctx.Err() == nil {
			_, end, _ := member.BeginTurn(ctx) // It fails while another member has a guarantee.
			for held := true; held && ctx.Err() == nil; {
				time.Sleep(5 * time.Millisecond)
				_, err := os.Stat(socket + ".hold")
				held = err == nil
			}
			end()
		}
	})
	tb.Cleanup(func() {
		cancel()
		running.Wait()
		must.Pass(tb, server.Close())
	})
	return socket
}
