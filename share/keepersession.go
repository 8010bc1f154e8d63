package share

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"slices"
	"time"

	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/format/display"
	"github.com/gpumem/gpumem/internal/sys/unixsock"
	"github.com/gpumem/gpumem/share/internal/ledger"
)

const (
	maxToken = 64
	// outboxSize is more than a whole device in grants of one step, which is the most that comes unasked.
	outboxSize = 4096
)

var errMemberLeft = errors.New("the member has left")

// joinBudget hands the connection to the keeper for good.
func (c *session) joinBudget(r request) error {
	if c.server.keeper == nil {
		return c.refuse(codeFailed, errors.New("the server keeps no budget; start it with one"))
	}
	c.server.keeper.serve(c.link, r, false)
	return io.EOF // The keeper has logged what there was to say.
}

// serve answers a request to join, and returns when the connection has ended.
func (k *keeper) serve(l link, join request, local bool) {
	defer l.Close()
	defer context.AfterFunc(k.life, func() { l.Close() })()
	a, outbox, err := k.enrol(l, join, local)
	if err != nil {
		_ = l.send(reply{Error: &refusal{codeFailed, err.Error()}}) // It may have gone.
		return
	}
	go func() {
		for m := range outbox {
			if l.send(m) != nil {
				l.Close()
			}
		}
	}()
	for err = l.SetReadDeadline(time.Time{}); err == nil; {
		var m budgetMessage
		if m, err = receiveBudgetMessage(l); err == nil {
			err = k.hear(a, m)
		}
	}
	k.change(func(now time.Time) { k.part(a, err, now) })
	k.mu.Lock()
	defer k.mu.Unlock()
	if a.disconnect(); k.life.Err() != nil {
		a.process.Close()
	}
}

func (k *keeper) enrol(l link, r request, local bool) (a *account, outbox <-chan *budgetMessage, err error) {
	if r.Token == "" || len(r.Token) > maxToken {
		return nil, nil, fmt.Errorf("a member needs a token of 1 to %d bytes", maxToken)
	}
	if err := cmp.Or(checkMemberName(r.Name), checkSizes(r.Op, r.Guarantee, r.Total)); err != nil {
		return nil, nil, err
	}
	a = &account{
		Member: ledger.Member{Guarantee: r.Guarantee, Held: r.Total, Evicts: r.Evicts, GivesUp: local && k.ownGivesUp},
		token:  r.Token, name: r.Name, local: local, link: l, outbox: make(chan *budgetMessage, outboxSize),
		pid: unixsock.PeerPID(l.UnixConn), process: unixsock.PeerProcess(l.UnixConn),
	}
	a.birth, outbox, err = unixsock.BirthOf(a.pid), a.outbox, errServerClosed
	k.change(func(now time.Time) {
		// A restarted worker may need its predecessor's guarantee.
		k.removeTheGone(now, func(old *account) bool { return a.Guarantee > 0 && old.Guarantee > 0 })
		if at := slices.IndexFunc(k.accounts, func(old *account) bool { return old.token == a.token }); at >= 0 {
			k.remove(k.accounts[at])
		}
		if err = k.add(a, now); err == nil {
			k.note(slog.LevelInfo, "a member has joined", a, "guarantee", bytesize.Format(a.Guarantee))
			a.send(budgetMessage{Op: opJoin, Step: k.grantStep(), Limit: k.ledger.Ceiling(&a.Member)})
		}
	})
	if err != nil {
		a.process.Close()
	}
	return a, outbox, err
}

// hear deals with one message. An error ends the connection.
func (k *keeper) hear(a *account, m budgetMessage) (err error) {
	k.settleIf(func(now time.Time) bool {
		switch {
		case a.Lost:
			err = errMemberLeft
		case m.Op == opSurvey:
			return k.noteSurvey(a, m)
		default:
			err = k.obey(a, m, now)
		}
		return true
	})
	return err
}

// noteSurvey reports whether anything can follow from the answer.
func (k *keeper) noteSurvey(a *account, answer budgetMessage) bool {
	if a.Silent {
		k.note(slog.LevelInfo, "a member answers again", a)
	}
	return k.ledger.Surveyed(&a.Member, answer.Spare, answer.Sleepless)
}

func (k *keeper) obey(a *account, m budgetMessage, now time.Time) error {
	member := &a.Member
	switch m.Op {
	case opBorrow:
		k.ledger.Take(member, m.Total, k.grantStep())
	case opWant:
		return k.ledger.Want(member, m.Want, m.Total, m.Gradual, now)
	case opReturn:
		return k.ledger.Return(member, m.Bytes)
	case opState:
		if state := slices.Index(stateNames[:], m.State); state >= 0 {
			k.ledger.SetState(member, ledger.State(state), now)
		}
	case opTrim, opEvict:
		k.ledger.ErrandDone(member)
	case opSleep:
		if k.ledger.SleepDone(member, now); m.Text != "" {
			k.note(slog.LevelWarn, "a member could not sleep", a, "error", display.Short(m.Text, 1000))
		} else if a.State == ledger.Asleep {
			k.note(slog.LevelInfo, "a member is asleep", a)
		}
	case opHolders:
		a.send(budgetMessage{Op: opHolders, Text: k.status().describeHolders() + k.describeQueue(a)})
	case opLeave:
		k.note(slog.LevelInfo, "a member has left", a)
		k.remove(a)
		return errMemberLeft
	}
	return nil
}

// part follows the end of a connection.
func (k *keeper) part(a *account, cause error, now time.Time) {
	if a.Lost {
		return
	}
	if errors.Is(cause, io.EOF) {
		k.note(slog.LevelInfo, "a member has hung up", a)
	} else {
		k.note(slog.LevelWarn, "lost a member", a, "error", cause)
	}
	if a.process == nil || a.Held == 0 {
		k.remove(a)
		return
	}
	a.absentAt = now
	a.disconnect()
	k.ledger.Lose(&a.Member)
	k.removeTheGone(now, func(other *account) bool { return other == a })
}

// send never waits. It hangs up on a member that does not read, which can join again. It needs the keeper's lock.
func (a *account) send(m budgetMessage) {
	if a.outbox == nil {
		return
	}
	select {
	case a.outbox <- &m:
	default:
		a.disconnect()
	}
}

// disconnect needs the keeper's lock.
func (a *account) disconnect() {
	if a.outbox != nil {
		close(a.outbox)
		a.outbox = nil
		a.link.Close()
	}
}
