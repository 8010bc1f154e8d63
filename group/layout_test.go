package group_test

import (
	"reflect"
	"slices"
	"testing"

	"github.com/gpumem/gpumem/group"
	"github.com/gpumem/gpumem/internal/testutil/must"
)

func TestAxes(t *testing.T) {
	cube := group.Layout{Tensor: 2, Context: 2, Pipeline: 2}
	uneven := group.Layout{Tensor: 2, Context: 3, Pipeline: 4}
	for _, c := range []struct {
		layout group.Layout
		axis   group.Axis
		rank   int
		want   []int
	}{
		{cube, group.TensorParallel, 1, []int{0, 1}},
		{cube, group.ContextParallel, 1, []int{1, 3}},
		{cube, group.PipelineParallel, 1, []int{1, 5}},
		{uneven, group.TensorParallel, 15, []int{14, 15}},
		{uneven, group.ContextParallel, 15, []int{13, 15, 17}},
		{uneven, group.PipelineParallel, 15, []int{3, 9, 15, 21}},
	} {
		if got, err := c.layout.Ranks(c.axis, c.rank); err != nil || !slices.Equal(got, c.want) {
			t.Errorf("%v axis of rank %d in %v: got %v, %v", c.axis, c.rank, c.layout, got, err)
		}
	}
	place, err := uneven.Place(15)
	if want := (group.Place{Tensor: 1, Context: 1, Pipeline: 2, Node: 1, LocalRank: 7, Device: "cuda:7"}); err != nil || !reflect.DeepEqual(place, want) {
		t.Errorf("got %+v, %v", place, err)
	}
	_, err = cube.Ranks(9, 0)
	must.Fail(t, err, nil, "Axis(9) is not an axis")
	_, err = cube.Place(8)
	must.Fail(t, err, nil, "no rank 8")
	_, err = group.Layout{Pipeline: 2}.Place(1) // The first stage in a job of four, but the second in a job of two.
	must.Fail(t, err, nil, "call Fit first")
}

func TestLayoutDevices(t *testing.T) {
	layout := group.Layout{Tensor: 2, Pipeline: 3, Context: 2, GPUsPerNode: 16}
	for want, lists := range map[string][][]int{"cuda:1": {nil, {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10}}, "cuda:9": {{0, 9, 15}, {9}}} {
		for _, layout.Devices = range lists {
			if place, err := layout.Place(1); err != nil || place.Device != want {
				t.Errorf("%v: got %+v, %v", layout, place, err)
			}
		}
	}
	for want, devices := range map[string][]int{"device 3 is listed twice": {3, 3}, "no device -1": {-1}, "no device 16": {0, 16}} {
		layout.Devices = devices
		_, err := layout.Place(1)
		must.Fail(t, err, nil, want)
	}
}

func TestFit(t *testing.T) {
	if l, err := (group.Layout{Pipeline: 3}).Fit(12); err != nil || l.String() != "tensor 4 x context 1 x pipeline 3, 8 GPUs per node" {
		t.Errorf("got %v, %v", l, err)
	}
	for want, layout := range map[string]group.Layout{
		"takes 10 ranks, but there are 12": {Pipeline: 5},
		"each count must be":               {Context: -1},
		"cannot have 4294967296 ranks":     {Tensor: 1 << 16, Pipeline: 1 << 16},
	} {
		_, err := layout.Fit(12)
		must.Fail(t, err, nil, want)
	}
}
