package ranks

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"slices"
)

// Barrier returns once every member has called it with the same name.
func (g *Group) Barrier(ctx context.Context, call string) error { return g.Agree(ctx, call, nil) }

// Agree is a barrier that gives every member a StepError if any gives an error.
func (g *Group) Agree(ctx context.Context, call string, stepErr error) error {
	_, err := g.Exchange(ctx, call, nil, stepErr)
	return err
}

// Same is Agree, and also gives every member ErrMismatch unless all give the same text, such as "4096 bytes".
// The group goes on working.
func (g *Group) Same(ctx context.Context, call, text string, stepErr error) error {
	texts, err := g.Exchange(ctx, call, []byte(text), stepErr)
	for rank, other := range texts {
		if string(other) != string(texts[0]) {
			return fmt.Errorf("%w: rank 0 has %s, but rank %d has %s", ErrMismatch, texts[0], rank, other)
		}
	}
	return err
}

// Gather is Exchange for values that go as JSON.
func Gather[T any](ctx context.Context, g *Group, call string, value T, stepErr error) ([]T, error) {
	encoded, err := g.Exchange(ctx, call, encode(value), stepErr)
	if err != nil {
		return nil, err
	}
	return decodeAll[T](g, encoded)
}

func decodeAll[T any](g *Group, encoded [][]byte) ([]T, error) {
	values := make([]T, len(encoded))
	for rank, data := range encoded {
		if err := decode(data, &values[rank]); err != nil {
			return nil, g.Fail(err)
		}
	}
	return values, nil
}

// Broadcast gives every member root's value.
func (g *Group) Broadcast(ctx context.Context, call string, root int, value []byte, stepErr error) ([]byte, error) {
	if root < 0 || root >= g.Size() {
		stepErr = errNoSuchRank(root, g.Size())
	}
	if root != g.Rank() {
		value = nil
	}
	values, err := g.Exchange(ctx, fmt.Sprintf("%s from rank %d", call, root), value, stepErr)
	if err != nil {
		return nil, err
	}
	return values[root], nil
}

// Choice is a rank's part in a split.
type Choice struct {
	Color, Key int
	// Members, if any, is whom the rank expects in its new group, in order.
	Members []int `json:",omitempty"`
}

// Split makes a group for each colour, ordered by key and then by rank. A negative colour gives nil.
func (g *Group) Split(ctx context.Context, own Choice, stepErr error) (child *Group, err error) {
	err = g.withLock(ctx, func(ctx context.Context) error {
		encoded, err := g.round(ctx, "Split", encode(own), stepErr)
		if err != nil {
			return err
		}
		choices, err := decodeAll[Choice](g, encoded)
		if err != nil {
			return err
		}
		if err := checkLists(choices); err != nil || own.Color < 0 {
			return err
		}
		child, err = g.adopt(own.Color, withColor(choices, own.Color))
		return err
	})
	return child, err
}

func withColor(choices []Choice, color int) (ranks []int) {
	for rank, c := range choices {
		if c.Color == color {
			ranks = append(ranks, rank)
		}
	}
	slices.SortStableFunc(ranks, func(a, b int) int { return cmp.Compare(choices[a].Key, choices[b].Key) })
	return ranks
}

func checkLists(choices []Choice) error {
	for rank, c := range choices {
		if c.Color < 0 {
			continue
		}
		for _, other := range c.Members {
			if theirs := choices[other].Members; !slices.Equal(theirs, c.Members) {
				return fmt.Errorf("%w: rank %d lists %v, but rank %d lists %v", ErrMismatch, rank, c.Members, other, theirs)
			}
		}
	}
	return nil
}

func (g *Group) adopt(color int, ranks []int) (*Group, error) {
	for i, rank := range ranks {
		ranks[i] = g.members[rank]
	}
	// A hash keeps keys short however deep the splits go.
	name := sha256.Sum256(fmt.Appendf(nil, "%s %d", g.topic(g.calls), color))
	child := newGroup(g.job, g, fmt.Sprintf("%x", name[:12]), ranks)
	g.job.mu.Lock()
	defer g.job.mu.Unlock()
	if g.open.Err() != nil {
		return nil, errClosed
	}
	g.children = append(g.children, child)
	return child, nil
}
