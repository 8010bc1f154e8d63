package share

import (
	"context"
	"errors"
	"time"

	"github.com/gpumem/gpumem"
)

// afterSlowWork runs work, and then answer or a refusal. Meanwhile it sends empty frames. They tell the client that the
// owner is alive, and their failure tells the owner that the client has gone, which ends the context of work.
func (c *session) afterSlowWork(work func(context.Context) error, answer func() error) error {
	ctx, cancel := context.WithCancel(c.server.life)
	defer cancel()
	outcome := make(chan error, 1)
	go func() { outcome <- work(ctx) }()
	beat := time.NewTicker(heartbeat)
	defer beat.Stop()
	for {
		select {
		case err := <-outcome:
			switch {
			case err == nil:
				return answer()
			case errors.Is(err, gpumem.ErrClosed), ctx.Err() != nil:
				return err // The owner is stopping, which clients learn from the end of the connection.
			}
			return c.refuse(codeFor(err), err)
		case <-beat.C:
			if err := c.link.send(reply{More: true}); err != nil {
				cancel()
				<-outcome
				return err
			}
		}
	}
}

func codeFor(err error) string {
	switch {
	case errors.Is(err, gpumem.ErrOutOfMemory):
		return codeNoRoom
	case errors.Is(err, ErrNotFound):
		return codeNotFound
	}
	return codeFailed
}
