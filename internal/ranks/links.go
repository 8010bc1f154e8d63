package ranks

import (
	"context"
	"crypto/subtle"
	"errors"
	"fmt"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// link joins this rank to another of its node. It reads from the connection that it dialled, so a peer that dies
// before dialling back is noticed too, and always after the last thing that the peer said.
type link struct {
	accepted chan struct{} // closed once out is set
	out      *net.UnixConn
	writing  chan struct{} // a lock that waits can give up on

	heard  atomic.Bool   // a heartbeat has come since watchLinks last looked
	ended  chan struct{} // closed when no more messages will come
	reason error         // why; set before that
}

// link connects to the ranks of this node. Whatever goes wrong fails the job.
func (j *job) link(ctx context.Context, listener *net.UnixListener) {
	j.links = make([]*link, j.Size)
	for rank, m := range j.members {
		switch {
		case rank == j.Rank:
		case listener != nil && m.Node == j.members[j.Rank].Node:
			j.links[rank] = &link{accepted: make(chan struct{}), writing: make(chan struct{}, 1), ended: make(chan struct{})}
		default:
			j.multiNode = true
		}
	}
	if listener != nil {
		j.workers.Go(func() { j.accept(listener) })
	}
	for rank, l := range j.links {
		if l != nil {
			conn, err := j.dial(ctx, rank)
			if err != nil {
				l.end(j.fail(rank, fmt.Errorf("it was gone before the group had formed: %w", err)))
				continue
			}
			j.workers.Go(func() { l.end(j.listenTo(rank, conn)) })
		}
	}
	for _, l := range j.links {
		if l != nil {
			_, _ = l.awaitPeer(ctx) // The barrier that follows reports what went wrong.
		}
	}
}

func (j *job) dial(ctx context.Context, rank int) (*net.UnixConn, error) {
	conn, err := dial(ctx, j.members[rank])
	if err != nil {
		return nil, err
	}
	if err := writeFrame(conn, frame{kind: frameGreeting, body: []byte(j.members[j.Rank].Secret)}); err != nil {
		conn.Close()
		return nil, err
	}
	return conn, nil
}

// accept ends, and closes the listener, once every rank of the node has connected.
func (j *job) accept(listener *net.UnixListener) {
	var mu sync.Mutex
	waiting := slices.Clone(j.links)
	closeIfComplete := func() {
		if !slices.ContainsFunc(waiting, func(l *link) bool { return l != nil }) {
			listener.Close()
		}
	}
	closeIfComplete()
	for {
		conn, err := listener.AcceptUnix()
		if err != nil {
			if !errors.Is(err, net.ErrClosed) {
				_ = j.fail(j.Rank, fmt.Errorf("accept a rank of this node: %w", err))
			}
			return
		}
		j.workers.Go(func() {
			rank := j.identify(conn)
			mu.Lock()
			defer mu.Unlock()
			if rank < 0 || waiting[rank] == nil {
				conn.Close()
				return
			}
			waiting[rank].out = conn
			close(waiting[rank].accepted)
			waiting[rank] = nil
			closeIfComplete()
		})
	}
}

// identify is the rank that has connected, or -1 for a stranger.
func (j *job) identify(conn *net.UnixConn) int {
	defer context.AfterFunc(j.running, func() { conn.Close() })()
	if checkUser(conn) != nil {
		return -1
	}
	greeting, err := readFrame(conn)
	CloseDescriptors(greeting.fds)
	if err != nil || greeting.kind != frameGreeting {
		return -1
	}
	return slices.IndexFunc(j.members, func(m member) bool { return subtle.ConstantTimeCompare([]byte(m.Secret), greeting.body) == 1 })
}

// listenTo delivers a rank's messages, and returns why there will be no more.
func (j *job) listenTo(rank int, conn *net.UnixConn) error {
	defer conn.Close()
	defer context.AfterFunc(j.running, func() { conn.Close() })()
	for {
		f, err := readFrame(conn)
		switch {
		case j.running.Err() != nil:
			CloseDescriptors(f.fds)
			return errClosed
		case err != nil:
			return j.fail(rank, errDied)
		case f.kind == frameGoodbye:
			return errLeft
		case f.kind == frameFailure:
			return j.handleFailure(rank, f.body)
		case f.kind == frameBeat:
			j.links[rank].heard.Store(true)
			continue
		}
		j.inbox.put(address{rank, f.topic}, f)
	}
}

// handleFailure fails the job with the failure that another rank has sent.
func (j *job) handleFailure(from int, notice []byte) error {
	failure := new(remoteError)
	if err := decode(notice, failure); err != nil {
		return j.fail(from, err)
	}
	return j.fail(failure.Rank, failure)
}

// sendToNode sends f to every rank of this node that is still connected.
func (j *job) sendToNode(ctx context.Context, f frame) {
	var all sync.WaitGroup
	for _, l := range j.links {
		if l != nil {
			all.Go(func() { _ = l.send(ctx, f) })
		}
	}
	all.Wait()
}

// send ignores a peer that has gone, because only reading from it shows whether it died or left.
func (l *link) send(ctx context.Context, f frame) error {
	if connected, err := l.awaitPeer(ctx); !connected {
		return err
	}
	select {
	case l.writing <- struct{}{}:
		defer func() { <-l.writing }()
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	return l.write(ctx, f)
}

// awaitPeer waits until the peer has dialled back, or never will.
func (l *link) awaitPeer(ctx context.Context) (connected bool, err error) {
	select {
	case <-l.accepted:
	case <-l.ended:
	case <-ctx.Done():
	}
	select {
	case <-l.accepted:
		return true, nil
	default:
		return false, context.Cause(ctx)
	}
}

func (l *link) write(ctx context.Context, f frame) error {
	interrupted := make(chan struct{})
	stop := context.AfterFunc(ctx, func() {
		defer close(interrupted)
		// Time enough for a frame that is not held up, so that the failure notice can follow it.
		_ = l.out.SetWriteDeadline(time.Now().Add(100 * time.Millisecond))
	})
	err := writeFrame(l.out, f)
	if !stop() {
		<-interrupted
		_ = l.out.SetWriteDeadline(time.Time{})
	}
	if err == nil || isHungUp(err) {
		return nil
	}
	l.out.Close() // Half a frame may have gone.
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return err
}

func (l *link) end(reason error) {
	l.reason = reason
	close(l.ended)
}

func (l *link) hasEnded() bool {
	select {
	case <-l.ended:
		return true
	default:
		return false
	}
}

func (l *link) close() {
	if l != nil && l.out != nil {
		l.out.Close()
	}
}
