package selfcheck

import (
	"errors"
	"fmt"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/multicast"
	"github.com/gpumem/gpumem/nccl"
	"github.com/gpumem/gpumem/userbuf"
)

// These checks clean up only after success. Closing is collective, and a rank that has failed exits instead.

// elements is odd, so that every kernel has a tail.
const elements = 65_537

var summed = []dtype.Type{dtype.Float32, dtype.Float16, dtype.BFloat16}

// pattern is element i of a rank's input in a round. At most four ranks add to each element, so that a sum over any number of them
// is exact in bfloat16, whatever the order.
func pattern(rank, size, round, i int) float32 {
	if (rank+i)%size >= 4 {
		return 0
	}
	return float32((i*7+rank*3+round)%31 + 1)
}

func encode(x gpumem.Tensor, value func(i int) float32) ([]byte, error) {
	values, data := make([]float32, x.Len()), make([]byte, x.Buffer().Len())
	for i := range values {
		values[i] = value(i)
	}
	return data, dtype.Encode(data, x.DType(), values)
}

func (w *worker) set(x gpumem.Tensor, value func(i int) float32) error {
	data, err := encode(x, value)
	if err != nil {
		return err
	}
	return w.write(x.Buffer(), data)
}

func (w *worker) holds(what string, x gpumem.Tensor, value func(i int) float32) error {
	want, err := encode(x, value)
	if err != nil {
		return err
	}
	return w.verify(what, x.Buffer(), want)
}

// collective sets x to this rank's input, calls queue, and checks x. want computes element i of the result from that
// element of every rank's input.
func (w *worker) collective(what string, x gpumem.Tensor, round int, queue func() error, want func(i int, parts []float32) float32) error {
	parts := make([]float32, w.g.Size())
	if err := w.set(x, func(i int) float32 { return pattern(w.g.Rank(), len(parts), round, i) }); err != nil {
		return err
	}
	if err := queue(); err != nil {
		return err
	}
	return w.holds(fmt.Sprintf("%s of %v", what, x.DType()), x, func(i int) float32 {
		for rank := range parts {
			parts[rank] = pattern(rank, len(parts), round, i)
		}
		return want(i, parts)
	})
}

func total(_ int, parts []float32) (sum float32) {
	for _, part := range parts {
		sum += part
	}
	return sum
}

func fromLast(_ int, parts []float32) float32 { return parts[len(parts)-1] }

func (w *worker) across(what string) string {
	if w.g.Size() == 1 {
		return what + ", on one rank alone"
	}
	return fmt.Sprintf("%s, across %d processes", what, w.g.Size())
}

func multicastCheck(w *worker) (path, detail string, err error) {
	size := w.g.Size()
	part := elements/size + 1
	m, whole, err := multicast.AllocTensor(w.ctx, w.g, w.dev, dtype.Float32, []int{size * part})
	if err != nil {
		return "", "", err
	}
	info := m.Info()
	path = info.Path.String()
	for round, t := range summed {
		x, err := gpumem.AsTensor(whole.Buffer(), t, elements)
		if err == nil {
			err = w.collective("an all-reduce", x, round, func() error { return m.AllReduce(w.s, x) }, total)
		}
		if err != nil {
			return path, "", err
		}
	}
	if err := w.collective("a broadcast", whole, 3, func() error { return m.Broadcast(w.s, whole, size-1) }, fromLast); err != nil {
		return path, "", err
	}
	gathered := func(i int, parts []float32) float32 { return parts[i/part] }
	if err := w.collective("an all-gather", whole, 4, func() error { return m.AllGather(w.s, whole) }, gathered); err != nil {
		return path, "", err
	}
	return path, w.across("all-reduce, broadcast and all-gather") + "; " + info.String(), m.Close(w.ctx)
}

func userbufCheck(w *worker) (path, detail string, err error) {
	stats, err := w.sumUserBuffers(nil)
	return stats.Path, w.across("all-reduce in new and reused slots of a growing pool"), err
}

func (w *worker) sumUserBuffers(comm *nccl.Comm) (stats userbuf.Stats, err error) {
	p, err := userbuf.New(w.ctx, w.g, w.dev, userbuf.Config{BufferSize: 4 * elements, MinSlots: 1, Checked: true, Comm: comm})
	if err != nil {
		return stats, err
	}
	stats = p.Stats()
	first, err := p.Acquire(w.ctx, w.s, 1) // The others then need the pool to grow.
	if err != nil {
		return stats, err
	}
	for round, t := range summed {
		x, err := p.AcquireTensor(w.ctx, w.s, t, elements)
		if err == nil {
			err = w.collective("a user buffer's all-reduce", x, round, func() error { return p.AllReduce(w.ctx, w.s, x) }, total)
		}
		if err = errors.Join(err, x.Free()); err != nil {
			return stats, err
		}
	}
	return stats, errors.Join(first.Free(), p.Close(w.ctx))
}

func ncclCheck(w *worker) (path, detail string, err error) {
	comm, err := nccl.New(w.ctx, w.g, w.dev)
	if err != nil {
		return "", "", err
	}
	path = "NCCL " + comm.Info().Version
	if comm.Info().SharedGPU {
		path += " over sockets, since ranks share a GPU"
	}
	x, err := w.s.NewTensor(dtype.Float32, elements)
	if err != nil {
		return path, "", err
	}
	queue := func(op nccl.Op) func() error { return func() error { return comm.Queue(w.ctx, w.s, op) } }
	if err := w.collective("an all-reduce", x, 0, queue(nccl.AllReduce(x, x, nccl.Sum)), total); err != nil {
		return path, "", err
	}
	if err := w.collective("a broadcast", x, 1, queue(nccl.Broadcast(x, w.g.Size()-1)), fromLast); err != nil {
		return path, "", err
	}
	stats, err := w.sumUserBuffers(comm)
	if err != nil {
		return path, "", err
	}
	return path, w.across("all-reduce, broadcast and user buffers") + "; " + stats.String(), errors.Join(x.Free(), comm.Close(w.ctx))
}
