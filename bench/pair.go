package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/group"
	"github.com/gpumem/gpumem/internal/ranks/rankstore"
	"github.com/gpumem/gpumem/multicast"
)

const (
	// secondRankVariable makes this program the other rank, and holds its orders.
	secondRankVariable = "GPUMEM_BENCH_RANK"
	pairTimeout        = time.Minute
)

type orders struct {
	options
	Folder, Section string
}

// readOrders gives a child process its bench, with the device open.
func readOrders(text string) (b *bench, folder string, err error) {
	var o orders
	if err := json.Unmarshal([]byte(text), &o); err != nil {
		return nil, "", err
	}
	dev, err := gpumem.Open(o.Device)
	if err != nil {
		return nil, "", err
	}
	return &bench{options: o.options, dev: dev, section: o.Section}, o.Folder, nil
}

// pair is one of two processes that make the same calls on one device. Rank 0 keeps the rows.
type pair struct {
	*bench
	ctx  context.Context
	g    *group.Group
	s    *gpumem.Stream
	m    *multicast.Memory // in the multicast section
	rows []row
}

// pairWork is what both ranks do, by section.
var pairWork = map[string]func(*pair) error{}

// runPair runs the present section's work here and in a second process.
func (b *bench) runPair() error {
	folder, err := os.MkdirTemp("", "gpumem-bench")
	if err != nil {
		return err
	}
	defer os.RemoveAll(folder)
	ctx, cancel := context.WithTimeout(context.Background(), pairTimeout)
	defer cancel()
	wait, err := b.startSecondRank(ctx, cancel, folder)
	if err != nil {
		return err
	}
	rows, err := b.runRank(ctx, folder, 0)
	for _, r := range rows {
		b.add(r)
	}
	return errors.Join(err, wait())
}

// startSecondRank calls failed if the process ends in an error.
func (b *bench) startSecondRank(ctx context.Context, failed func(), folder string) (wait func() error, err error) {
	o := orders{b.options, folder, b.section}
	o.Device = b.dev.Info().Name
	text, jsonErr := json.Marshal(o)
	program, err := os.Executable()
	if err := errors.Join(err, jsonErr); err != nil {
		return nil, err
	}
	cmd := exec.CommandContext(ctx, program)
	cmd.Env = append(os.Environ(), secondRankVariable+"="+string(text))
	ended := make(chan error, 1)
	go func() {
		output, err := cmd.CombinedOutput()
		if err != nil {
			failed()
			err = fmt.Errorf("the second process: %w: %s", err, bytes.TrimSpace(output))
		}
		ended <- err
	}()
	return func() error { return <-ended }, nil
}

// beSecondRank ends the process if it was started as one.
func beSecondRank() {
	if text := os.Getenv(secondRankVariable); text != "" {
		exitWith(obey(text))
	}
}

func obey(text string) error {
	b, folder, err := readOrders(text)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(context.Background(), pairTimeout)
	defer cancel()
	_, err = b.runRank(ctx, folder, 1)
	return errors.Join(err, b.dev.Close())
}

func (b *bench) runRank(ctx context.Context, folder string, rank int) (rows []row, err error) {
	p := &pair{bench: b, ctx: ctx}
	if p.g, err = group.Join(ctx, group.WithStore(rankstore.Folder(folder), rank, 2)); err != nil {
		return nil, err
	}
	defer p.g.Close()
	if p.s, err = b.dev.NewStream(); err != nil {
		return nil, err
	}
	defer p.s.Close()
	if err = pairWork[b.section](p); err != nil {
		p.g.Fail(err)
	}
	return p.rows, err
}

// time is the median microseconds of one call of queue, when both ranks queue a run of them and wait for the last.
func (p *pair) time(who string, calls int, queue func() error) figure {
	times, err := repeat(1+p.Runs, func() (float64, error) {
		err := p.g.Barrier(p.ctx)
		start := clock()
		for i := 0; i < calls && err == nil; i++ {
			err = queue()
		}
		if err == nil {
			err = p.s.Sync(p.ctx)
		}
		return (clock() - start) / float64(calls), err
	})
	if err != nil {
		return failed(who, err)
	}
	return figure{Who: who, Value: median(times[1:]) / 1e3, Unit: "us"} // The first run warms up.
}
