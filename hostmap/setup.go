package hostmap

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"math"
	"strings"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/hostmap/internal/gdr"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/kernels"
	"github.com/gpumem/gpumem/internal/ops"
	"github.com/gpumem/gpumem/internal/sys/callargs"
)

// Config describes an allocator. The zero value chooses a path and has no limit.
type Config struct {
	// Name appears in errors and statistics. The default is "hostmap".
	Name string
	// Path forces one, which never falls back.
	Path Path
	// Limit is the most bytes of the device's memory to reserve; 0 is no limit. A [Mirror] pins as much again.
	Limit int
	// GDRCopyLibrary is the path of libgdrapi. By default the system's loader finds it.
	GDRCopyLibrary string

	_ [0]func()
}

// New makes an allocator, which closes with its device at the latest. A path is accepted only once a kernel has
// read bytes that the CPU wrote, and the CPU bytes that the kernel wrote. If a forced path needs something that
// the machine lacks, the error wraps [errors.ErrUnsupported].
//
// CUDA may wait for all the work on the device meanwhile, so call New before queueing work that waits for the caller.
func New(ctx context.Context, dev *gpumem.Device, cfg Config) (*Allocator, error) {
	cfg.Name = cmp.Or(cfg.Name, "hostmap")
	a, err := choose(ctx, (*core.Device)(dev), cfg)
	return a, fail(fmt.Sprintf("new allocator %q", cfg.Name), err)
}

func choose(ctx context.Context, dev *core.Device, cfg Config) (*Allocator, error) {
	if err := callargs.CheckContext(ctx); err != nil {
		return nil, err
	}
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	if int(cfg.Path) >= len(paths) {
		return nil, fmt.Errorf("%v is not a path", cfg.Path)
	}
	if cfg.Limit < 0 {
		return nil, fmt.Errorf("the Limit %d is negative", cfg.Limit)
	}
	if err := dev.Enter(); err != nil {
		return nil, err
	}
	defer dev.Exit()
	// Loading may wait for the whole device, so do it here rather than in a Flush.
	if err := ops.LoadBuiltin(dev, kernels.CopyBatch); err != nil {
		return nil, err
	}
	candidates := []Path{cfg.Path}
	if cfg.Path == 0 {
		candidates = []Path{NUMA, GDRCopy, Mirror}
	}
	var reasons []string
	for i := 0; ; i++ {
		cfg.Path = candidates[i]
		a, err := openVerified(ctx, dev, cfg)
		if err == nil {
			a.reason = strings.Join(reasons, "; ")
			a.closeWithDevice()
			return a, nil
		}
		if i == len(candidates)-1 || ctx.Err() != nil || errors.Is(err, gpumem.ErrDeviceLost) {
			return nil, fmt.Errorf("path %v on %s: %w", cfg.Path, dev.Info().Name(), err)
		}
		dev.Logger().Info("hostmap path passed over", "path", cfg.Path.String(), "reason", err)
		reasons = append(reasons, fmt.Sprintf("not %v: %v", cfg.Path, err))
	}
}

// openVerified tries the path in an allocator of its own, which leaves the user's limit and statistics untouched.
func openVerified(ctx context.Context, dev *core.Device, cfg Config) (*Allocator, error) {
	trial, err := open(dev, cfg, core.Config{ChunkSize: gdr.PageSize})
	if err != nil {
		return nil, err
	}
	if err := errors.Join(trial.selfTest(ctx), trial.close()); err != nil {
		return nil, err
	}
	return open(dev, cfg, core.Config{Limit: cfg.Limit})
}

func open(dev *core.Device, cfg Config, pool core.Config) (a *Allocator, err error) {
	a = &Allocator{dev: dev, path: cfg.Path}
	if a.source, err = paths[cfg.Path].open(dev, cfg); err != nil {
		return nil, err
	}
	// The highest priority, since the caller waits for these copies while kernels fill the GPU.
	if a.stream, err = dev.NewStream(math.MinInt16); err != nil {
		return nil, errors.Join(err, a.source.close())
	}
	pool.Name, pool.Kind, pool.Resource = cfg.Name, a.source.kind(), a.newChunk
	if a.pool, err = dev.NewAllocator(pool); err != nil {
		return nil, errors.Join(err, a.stream.Close(), a.source.close())
	}
	return a, nil
}

// The self-test has enough pieces to be copied by a kernel rather than by the driver.
const (
	selfTestPieces = 8
	selfTestPiece  = 256
	selfTestSize   = selfTestPieces * selfTestPiece
)

// selfTest has a kernel copy the first half of a block to the second. The bytes are random, so that none left by an
// earlier test can pass.
func (a *Allocator) selfTest(ctx context.Context) error {
	b, err := a.alloc(2 * selfTestSize)
	if err != nil {
		return err
	}
	defer b.Free()
	sent, received := make([]byte, 2*selfTestSize), make([]byte, selfTestSize)
	rand.Read(sent)
	if err := b.chunk.write(b.host, sent); err != nil {
		return err
	}
	if err := a.flush(ctx, []Range{b.All()}); err != nil {
		return err
	}
	if err := a.copyHalf(b); err != nil {
		return err
	}
	if err := a.fetch(ctx, a.stream, []Range{b.Range(selfTestSize, selfTestSize)}); err != nil {
		return err
	}
	if err := b.chunk.read(received, b.host+selfTestSize); err != nil {
		return err
	}
	if !bytes.Equal(received, sent[:selfTestSize]) {
		return errors.New("the mapping was made, but bytes sent through a kernel came back changed; check the driver and the IOMMU")
	}
	return nil
}

func (a *Allocator) copyHalf(b *Block) error {
	ref, err := b.owner.Acquire(a.stream, core.Write)
	if err != nil {
		return err
	}
	defer ref.Release()
	var pieces []kernels.Range
	for at := ref.Addr; at < ref.Addr+selfTestSize; at += selfTestPiece {
		pieces = append(pieces, kernels.Range{Dst: at + selfTestSize, Src: at, Size: selfTestPiece})
	}
	return ops.CopyRanges(a.stream, pieces)
}
