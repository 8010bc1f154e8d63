package python_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/share"
)

// command is a line from tests/conftest.py.
type command struct {
	Do    string
	Name  string
	DType string
	Shape []int
	Data  []byte
	Write bool
	Count int
}

// owner is a real server that does what the Python tests ask. A failure ends the process, with a trace.
type owner struct {
	stream  *gpumem.Stream
	pool    *gpumem.Allocator
	server  *share.Server
	tensors map[string]gpumem.Tensor

	channel  *share.Channel
	onStream *gpumem.Stream // waits on the channel
}

func beTheOwner() int {
	dev := must.Get(gpumem.Open(""))
	o := owner{stream: must.Get(dev.NewStream()), tensors: map[string]gpumem.Tensor{}}
	o.pool = must.Get(dev.NewAllocator(gpumem.AllocatorConfig{Shareable: true}))
	for in, out := json.NewDecoder(os.Stdin), json.NewEncoder(os.Stdout); ; {
		var c command
		if in.Decode(&c) != nil {
			return 0
		}
		ctx, cancel := context.WithTimeout(context.Background(), 20*time.Second)
		must.Do(out.Encode(o.do(ctx, c)))
		cancel()
	}
}

func (o *owner) do(ctx context.Context, c command) any {
	switch c.Do {
	case "listen":
		o.server = must.Get(share.Listen(o.stream.Device(), c.Name, share.WithMetadata(map[string]string{"format": "pt"})))
		return o.stream.Device().Info().Name
	case "close":
		must.Do(o.server.Close())
		for name, t := range o.tensors {
			must.Do(t.Free())
			delete(o.tensors, name)
		}
	case "publish":
		o.publish(ctx, c)
	case "publish_rows":
		o.publishRows(ctx, c.Count)
	case "publish_model":
		return o.publishModel(ctx, c)
	case "withdraw_model":
		must.Do(o.server.WithdrawModel(c.Name))
	case "withdraw":
		must.Do(errors.Join(o.server.Withdraw(c.Name), o.tensors[c.Name].Free()))
		delete(o.tensors, c.Name)
	case "write":
		must.Do(errors.Join(gpumem.Upload(ctx, o.stream, o.tensors[c.Name], c.Data), o.stream.Sync(ctx)))
	case "read":
		data := make([]byte, o.tensors[c.Name].Buffer().Len())
		must.Do(gpumem.Download(ctx, o.stream, data, o.tensors[c.Name]))
		return data
	case "stats":
		stats := o.server.Stats()
		return map[string]int{"leases": stats.Leases, "clients": stats.Clients, "bytes": o.pool.Stats().InUse}
	case "types":
		bits := map[string]int{}
		for t := dtype.Bool; t.Valid(); t++ {
			bits[t.String()] = t.Bits()
		}
		return bits
	default:
		return o.useChannel(ctx, c)
	}
	return nil
}

func (o *owner) publish(ctx context.Context, c command) {
	t := must.Get(o.pool.NewTensor(o.stream, must.Get(dtype.Parse(c.DType)), c.Shape...))
	must.Do(gpumem.Upload(ctx, o.stream, t, c.Data))
	if o.tensors[c.Name] = t; c.Write {
		must.Do(o.server.Publish(ctx, c.Name, t, share.WithWrite()))
	} else {
		must.Do(o.server.Publish(ctx, c.Name, t))
	}
}

// publishModel publishes the tensors x and y, which both hold c.Count.
func (o *owner) publishModel(ctx context.Context, c command) (generation uint64) {
	m := share.Model{Tensors: map[string]gpumem.Tensor{}, Config: c.Data, Metadata: map[string]string{"value": fmt.Sprint(c.Count)}}
	defer m.Free()
	for _, name := range []string{"x", "y"} {
		m.Tensors[name] = must.Get(o.pool.NewTensor(o.stream, dtype.Int32, 1))
		must.Do(gpumem.Fill(o.stream, m.Tensors[name], int32(c.Count)))
	}
	return must.Get(o.server.PublishModel(ctx, c.Name, m))
}

// publishRows publishes count separate tensors, of which the nth holds n.
func (o *owner) publishRows(ctx context.Context, count int) {
	rows := make([]gpumem.Tensor, count)
	for i := range rows {
		rows[i] = must.Get(o.pool.NewTensor(o.stream, dtype.Int32, 1024))
		must.Do(gpumem.Fill(o.stream, rows[i], int32(i)))
	}
	must.Do(o.stream.Sync(ctx))
	for i, t := range rows {
		must.Do(errors.Join(o.server.Publish(ctx, fmt.Sprint(i), t), t.Free()))
	}
}

func (o *owner) useChannel(ctx context.Context, c command) any {
	switch c.Do {
	case "accept":
		o.channel, o.onStream = must.Get(o.server.Accept(ctx)), must.Get(o.stream.Device().NewStream())
		return o.channel.Name()
	case "signal":
		must.Do(errors.Join(o.channel.Signal(o.stream), o.stream.Sync(ctx)))
	case "wait":
		must.Do(o.channel.Wait(o.onStream))
	case "sync":
		brief, cancel := context.WithTimeout(ctx, time.Duration(c.Count)*time.Millisecond)
		defer cancel()
		switch err := o.onStream.Sync(brief); {
		case errors.Is(err, context.DeadlineExceeded):
			return "waiting"
		case errors.Is(err, share.ErrPeerGone):
			return "gone"
		default:
			must.Do(err)
			return "passed"
		}
	case "end":
		must.Do(o.channel.Close())
	default:
		panic("no command " + c.Do)
	}
	return nil
}
