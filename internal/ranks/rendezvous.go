package ranks

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"time"
)

// The rendezvous goes like this. Rank 0 stores a random epoch. Each other rank stores its member under whichever
// epoch it finds, and waits for a joinReply under its own random ID. So nobody replies in an epoch that an earlier
// job left behind, and no old key can pass for a new one. In the store's keys, the epoch is the "invitation", a member
// a "card" and a reply a "verdict".

// protocol changes whenever ranks of two releases would disagree, as on the layout of a barrier's flags.
const protocol = 2

// member is what a rank tells the others about itself.
type member struct {
	Protocol int
	Size     int
	ID       string // names its socket, which any process can see
	Secret   string // proves on a socket that it has read the roster
	Node     string
	Process  string
}

type joinReply struct{ Refusal *remoteError }

var thisProcess = rand.Text()

func newMember(cfg Config) member {
	return member{
		Protocol: protocol, Size: cfg.Size, ID: rand.Text(), Secret: rand.Text(),
		Node: cmp.Or(cfg.Node, thisNode()), Process: thisProcess,
	}
}

func (j *job) epochKey() string { return "gpumem." + j.Name + ".invitation" }

func (j *job) key(kind, name string) string { return "gpumem." + j.epoch + "." + kind + "." + name }

func (j *job) rankKey(kind string, rank int) string { return j.key(kind, strconv.Itoa(rank)) }

func (j *job) rendezvous(ctx context.Context, self member) error {
	switch {
	case j.Size == 1:
		j.members = []member{self}
		return nil
	case j.Rank == 0:
		return j.leadRendezvous(ctx, self)
	}
	return j.joinRendezvous(ctx, self)
}

func (j *job) leadRendezvous(ctx context.Context, self member) error {
	j.epoch = rand.Text()
	j.members = make([]member, j.Size)
	j.members[0] = self
	if err := j.Store.Set(ctx, j.epochKey(), []byte(j.epoch)); err != nil {
		return err
	}
	err := j.collectMembers(ctx)
	if err != nil {
		var cancel context.CancelFunc
		ctx, cancel = cleanupContext()
		defer cancel()
	}
	// Delete the epoch before any reply, or a rank that joins again would use it twice.
	if err = cmp.Or(err, j.Store.Delete(ctx, j.epochKey())); err == nil {
		err = j.Store.Set(ctx, j.key("roster", "all"), encode(j.members))
	}
	answer := encode(joinReply{newRemoteError(0, err)})
	for _, m := range j.members[1:] {
		if m.ID != "" {
			err = cmp.Or(err, j.Store.Set(ctx, j.key("verdict", m.ID), answer))
		}
	}
	return err
}

func (j *job) collectMembers(ctx context.Context) error {
	var refusal error
	missing := make([]int, j.Size-1)
	for i := range missing {
		missing[i] = i + 1
	}
	err := poll(ctx, func() (bool, error) {
		for _, rank := range slices.Clone(missing) {
			m := &j.members[rank]
			if found, err := j.takeValue(ctx, j.rankKey("card", rank), m); err != nil {
				return false, err
			} else if found {
				refusal = cmp.Or(refusal, j.checkMember(rank, *m))
				// Ranks that the others do not count may never come.
				missing = slices.DeleteFunc(missing, func(r int) bool { return r == rank || r >= m.Size })
			}
		}
		return len(missing) == 0, nil
	})
	if err != nil {
		err = fmt.Errorf("%s of %d did not come: %w", nameRanks(missing), j.Size, err)
	}
	return cmp.Or(refusal, err)
}

func (j *job) checkMember(rank int, m member) error {
	switch {
	case m.Protocol != protocol:
		return fmt.Errorf("%w: ranks 0 and %d were built with versions of gpumem that cannot work together", ErrMismatch, rank)
	case m.Size != j.Size:
		return fmt.Errorf("%w: rank 0 expects %d ranks, but rank %d expects %d", ErrMismatch, j.Size, rank, m.Size)
	}
	return nil
}

func (j *job) joinRendezvous(ctx context.Context, self member) error {
	var answer joinReply
	err := poll(ctx, func() (bool, error) {
		if j.epoch != "" {
			if found, err := j.takeValue(ctx, j.key("verdict", self.ID), &answer); found || err != nil {
				return found, err
			}
		}
		return false, j.followEpoch(ctx, self)
	})
	if err != nil {
		j.withdrawMember()
		return fmt.Errorf("rank %d was not let in; see that all %d ranks run, each with its own number, and share a store: %w", j.Rank, j.Size, err)
	}
	if answer.Refusal != nil {
		return answer.Refusal
	}
	return j.readRoster(ctx, self)
}

func (j *job) readRoster(ctx context.Context, self member) error {
	roster, found, err := j.Store.Get(ctx, j.key("roster", "all"))
	if !found || err != nil {
		return cmp.Or(err, errors.New("rank 0 has given up, because another rank failed while joining"))
	}
	if err := decode(roster, &j.members); err != nil {
		return err
	}
	if len(j.members) != j.Size || j.members[j.Rank] != self {
		return errors.New("the store gave a roster that lacks this rank")
	}
	return nil
}

func (j *job) followEpoch(ctx context.Context, self member) error {
	epoch, found, err := j.Store.Get(ctx, j.epochKey())
	if !found || string(epoch) == j.epoch || !isEpoch(epoch) {
		return err
	}
	j.withdrawMember()
	j.epoch = string(epoch)
	return j.Store.Set(ctx, j.rankKey("card", j.Rank), encode(self))
}

// isEpoch rejects a damaged epoch, which could not be part of a key.
func isEpoch(text []byte) bool {
	return len(text) == len(thisProcess) && !slices.ContainsFunc(text, func(c byte) bool { return (c < 'A' || c > 'Z') && (c < '2' || c > '7') })
}

func (j *job) withdrawMember() {
	if j.epoch != "" {
		j.deleteKey(j.rankKey("card", j.Rank))
	}
}

func (j *job) forgetRoster() {
	if j.Rank == 0 && j.Size > 1 {
		j.deleteKey(j.key("roster", "all"))
	}
}

// deleteKey deletes a key that is no longer needed. It ignores errors, since a key left behind only takes up room.
func (j *job) deleteKey(key string) {
	ctx, cancel := cleanupContext()
	defer cancel()
	_ = j.Store.Delete(ctx, key)
}

// take reads and deletes a key that has one reader.
func (j *job) take(ctx context.Context, key string) ([]byte, bool, error) {
	value, found, err := j.Store.Get(ctx, key)
	if !found || err != nil {
		return nil, false, err
	}
	return value, true, j.Store.Delete(ctx, key)
}

func (j *job) takeValue(ctx context.Context, key string, message any) (bool, error) {
	value, found, err := j.take(ctx, key)
	if !found || err != nil {
		return false, err
	}
	return true, decode(value, message)
}

// poll tries until there is an outcome, pausing for a tenth of the time waited so far.
func poll(ctx context.Context, try func() (done bool, err error)) error {
	for start := time.Now(); ; {
		if done, err := try(); done || err != nil {
			return err
		}
		select {
		case <-time.After(pauseAfter(start)):
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

func pauseAfter(start time.Time) time.Duration {
	return min(max(time.Since(start)/10, 200*time.Microsecond), 100*time.Millisecond)
}
