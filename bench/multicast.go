package main

import (
	"errors"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/multicast"
)

func init() {
	register("multicast", benchMulticast)
	pairWork["multicast"] = (*pair).timeMulticast
}

func benchMulticast(b *bench) error {
	if err := b.dev.Require(gpumem.FeatureSharing); err != nil {
		b.add(row{Name: "Two ranks", Verdict: notMeasured, Note: err.Error()})
		return nil
	}
	return b.runPair()
}

func (p *pair) timeMulticast() (err error) {
	sizes := p.sumSizes()
	if p.m, err = multicast.Alloc(p.ctx, p.g, p.dev, sizes[len(sizes)-1]); err != nil {
		return err
	}
	if err = p.compareBarriers(); err == nil {
		err = p.timeSums(sizes)
	}
	if err != nil {
		p.g.Fail(err)
	}
	return errors.Join(err, p.m.Close(p.ctx))
}
