package ranks

import (
	"bytes"
	"context"
	"fmt"
	"time"
)

// resultGrace is how long after a failure a rank still waits for a result that may be on its way. A rank that exits
// straight after its last call must not undo that call for the others.
const resultGrace = 500 * time.Millisecond

func (j *job) messageKey(from, to int, topic string) string {
	return j.key("mail", fmt.Sprintf("%s.%d.%d", topic, from, to))
}

func (j *job) send(ctx context.Context, to int, topic string, body []byte) error {
	ctx, cancel := j.untilFailure(ctx, cleanupTimeout) // A stopped peer or store never takes the message.
	defer cancel()
	if l := j.links[to]; l != nil {
		return l.send(ctx, frame{kind: frameMessage, topic: topic, body: body})
	}
	return j.Store.Set(ctx, j.messageKey(j.Rank, to, topic), body)
}

// untilFailure is a context that also ends when the job has been failed for as long as grace.
func (j *job) untilFailure(ctx context.Context, grace time.Duration) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(ctx)
	stop := context.AfterFunc(j.healthy, func() {
		select {
		case <-ctx.Done():
		case <-time.After(grace):
			cancel(j.err())
		}
	})
	return ctx, func() {
		stop()
		cancel(nil)
	}
}

// receive waits for a message, and for as long as grace after the job has failed.
func (j *job) receive(ctx context.Context, from int, topic string, grace time.Duration) (f frame, err error) {
	ctx, cancel := j.untilFailure(ctx, grace)
	defer cancel()
	if l := j.links[from]; l != nil {
		return j.receiveOver(ctx, l, address{from, topic})
	}
	err = poll(ctx, func() (found bool, err error) {
		f.body, found, err = j.take(ctx, j.messageKey(from, j.Rank, topic))
		return found, err
	})
	return f, err
}

func (j *job) receiveOver(ctx context.Context, l *link, a address) (f frame, err error) {
	slot := j.inbox.slot(a)
	select {
	case f = <-slot:
	case <-l.ended:
		err = l.reason
	case <-ctx.Done():
		err = context.Cause(ctx)
	}
	if err != nil {
		select {
		case f = <-slot:
		default:
			j.inbox.refuse(a)
			return frame{}, err
		}
	}
	j.inbox.taken(a)
	return f, nil
}

// sendGoodbye sends a last message to a peer that sends the same when it leaves. Neither will be received, so it sees
// that they do not stay in the inbox or the store.
func (j *job) sendGoodbye(ctx context.Context, peer int, topic string, message []byte) {
	if j.send(ctx, peer, topic, message) != nil {
		return
	}
	if j.links[peer] != nil {
		j.inbox.refuse(address{peer, topic})
		return
	}
	// Each writes before it looks, so at least one finds the other's.
	if theirs, _, _ := j.take(ctx, j.messageKey(peer, j.Rank, topic)); bytes.Equal(theirs, message) {
		_ = j.Store.Delete(ctx, j.messageKey(j.Rank, peer, topic))
	}
}
