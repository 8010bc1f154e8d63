package group

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/gpumem/gpumem/internal/format/display"
	"github.com/gpumem/gpumem/internal/ranks"
)

// Axis is a kind of parallelism. More may be added.
type Axis uint8

// The axes, from the one whose ranks are neighbours to the one whose ranks are furthest apart.
const (
	TensorParallel Axis = iota
	ContextParallel
	PipelineParallel
)

// String is "tensor", "context" or "pipeline".
func (a Axis) String() string {
	return display.Enum("Axis", a, "tensor", "context", "pipeline")
}

// Layout spreads a model over ranks, as TensorRT-LLM does:
//
//	rank = (pipeline*Context + context)*Tensor + tensor
type Layout struct {
	// Tensor, Context and Pipeline are the ranks along each axis. A Context or Pipeline of 0 means 1. A Tensor of 0
	// means all the ranks that are left, which [Layout.Fit] and [Group.SplitAlong] work out.
	Tensor, Context, Pipeline int
	// GPUsPerNode is 8 if it is 0.
	GPUsPerNode int
	// Devices are the numbers of the GPUs that ranks take in turn. By default they are all of a node's, in order.
	Devices []int

	_ [0]func()
}

// Place is where a layout puts a rank.
type Place struct {
	// Tensor, Context and Pipeline are its positions along the axes.
	Tensor, Context, Pipeline int
	Node, LocalRank           int
	// Device is the name of its GPU, for gpumem.Open.
	Device string

	_ [0]func()
}

// Fit checks the layout for a group of size ranks, and returns it with the defaults filled in.
func (l Layout) Fit(size int) (Layout, error) {
	l, err := l.fit(size)
	return l, wrap("fit a layout", err)
}

// Place says where a rank is. Tensor must be set, as it is after Fit.
func (l Layout) Place(rank int) (Place, error) {
	l, err := l.containing(rank)
	if err != nil {
		return Place{}, wrap("place a rank", err)
	}
	device := rank % l.GPUsPerNode
	if len(l.Devices) > 0 {
		device = l.Devices[rank%len(l.Devices)]
	}
	return Place{
		Tensor: rank % l.Tensor, Context: rank / l.Tensor % l.Context, Pipeline: rank / (l.Tensor * l.Context),
		Node: rank / l.GPUsPerNode, LocalRank: rank % l.GPUsPerNode, Device: fmt.Sprintf("cuda:%d", device),
	}, nil
}

// Ranks lists, in order, rank and those that differ from it only along axis. Tensor must be set, as it is after Fit.
func (l Layout) Ranks(axis Axis, rank int) ([]int, error) {
	members, err := l.ranks(axis, rank)
	return members, wrap("list the ranks of an axis", err)
}

// String is one line.
func (l Layout) String() string {
	text := fmt.Sprintf("tensor %d x context %d x pipeline %d, %d GPUs per node", l.Tensor, l.Context, l.Pipeline, l.GPUsPerNode)
	if len(l.Devices) > 0 {
		text += fmt.Sprintf(", devices %v", l.Devices)
	}
	return text
}

func (l Layout) size() int { return l.Tensor * l.Context * l.Pipeline }

func (l Layout) withDefaults() (Layout, error) {
	const gpusPerNode = 8
	for _, count := range []int{l.Tensor, l.Context, l.Pipeline, l.GPUsPerNode} {
		if count < 0 || count > ranks.MaxSize {
			return l, fmt.Errorf("%v: each count must be from 1 to %d, or 0 for its default", l, ranks.MaxSize)
		}
	}
	l.Tensor, l.Context, l.Pipeline = max(l.Tensor, 1), max(l.Context, 1), max(l.Pipeline, 1)
	l.GPUsPerNode = cmp.Or(l.GPUsPerNode, gpusPerNode)
	return l, cmp.Or(ranks.CheckSize(l.size()), checkDistinct("device", l.Devices, l.GPUsPerNode))
}

func (l Layout) fit(size int) (Layout, error) {
	full, err := l.withDefaults()
	if err := cmp.Or(err, ranks.CheckSize(size)); err != nil {
		return l, err
	}
	if l.Tensor == 0 {
		full.Tensor = max(size/full.size(), 1)
	}
	if full.size() != size {
		return l, fmt.Errorf("%v takes %d ranks, but there are %d", full, full.size(), size)
	}
	return full, nil
}

func (l Layout) containing(rank int) (Layout, error) {
	if l.Tensor == 0 {
		return l, errors.New("the layout's Tensor is 0, so it depends on the number of ranks; set it, or call Fit first")
	}
	l, err := l.withDefaults()
	if err != nil {
		return l, err
	}
	return l, checkDistinct("rank", []int{rank}, l.size())
}

func (l Layout) ranks(axis Axis, rank int) ([]int, error) {
	l, err := l.containing(rank)
	if err != nil {
		return nil, err
	}
	if axis > PipelineParallel {
		return nil, fmt.Errorf("%v is not an axis", axis)
	}
	count := [...]int{l.Tensor, l.Context, l.Pipeline}[axis]
	stride := [...]int{1, l.Tensor, l.Tensor * l.Context}[axis]
	first := rank - rank/stride%count*stride
	members := make([]int, count)
	for i := range members {
		members[i] = first + i*stride
	}
	return members, nil
}

func checkDistinct(noun string, numbers []int, limit int) error {
	seen := map[int]bool{}
	for _, n := range numbers {
		switch {
		case n < 0 || n >= limit:
			return fmt.Errorf("there is no %s %d; they are numbered from 0 to %d", noun, n, limit-1)
		case seen[n]:
			return fmt.Errorf("%s %d is listed twice", noun, n)
		}
		seen[n] = true
	}
	return nil
}
