package share

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/sys/callargs"
)

// Client is a connection to an owner.
type Client struct {
	dev      *core.Device
	metadata map[string]string
	leases   *leaseTable
	channels channelSet
	life     context.Context
	close    func() error

	sem    chan struct{} // full while a request is under way
	broken error         // under sem
}

// Attach connects to the owner at path, whose memory must be on the same physical device as dev; [FindDevice] names
// that. If nothing listens at path yet, it fails at once with [ErrPeerGone]. The client closes with its device.
//
// The client gets what the owner gave to [Server.Publish]. If the owner has only models, it gets the one named "default",
// or else the only one.
func Attach(ctx context.Context, dev *gpumem.Device, path string) (*Client, error) {
	return AttachWith(ctx, dev, path)
}

// AttachOption is a setting of [AttachWith].
type AttachOption func(*attachSettings)

type attachSettings struct{ model string }

// WithModel chooses the model that the client lists and takes from. If the owner lacks it, attaching fails with
// [ErrNotFound]. "" chooses none.
func WithModel(name string) AttachOption { return func(s *attachSettings) { s.model = name } }

// AttachWith is [Attach] with options.
func AttachWith(ctx context.Context, dev *gpumem.Device, path string, opts ...AttachOption) (*Client, error) {
	c, err := attach(ctx, dev, path, callargs.Apply(attachSettings{}, opts))
	return c, fail(err, "attach to %q", path)
}

func attach(ctx context.Context, dev *gpumem.Device, path string, settings attachSettings) (*Client, error) {
	if err := cmp.Or(dev.Require(gpumem.FeatureSharing), checkName(settings.model)); err != nil {
		return nil, err
	}
	l, greeting, err := connectWith(ctx, path, request{Model: settings.model})
	if err != nil {
		return nil, err
	}
	d := (*core.Device)(dev)
	if ours, theirs := d.Info(), greeting.Device; theirs != (deviceID{ours.Backend, ours.UUID}) {
		l.Close()
		return nil, fmt.Errorf("its memory is on the device %.80q, and %s is %q; open the one that FindDevice names", theirs.UUID, ours.Name(), ours.UUID)
	}
	life, end := context.WithCancel(context.Background())
	c := &Client{dev: d, metadata: greeting.Metadata, leases: newLeaseTable(d, l), life: life, sem: make(chan struct{}, 1)}
	c.channels.dev = d
	c.close = closeWithDevice(d, func() error {
		end()
		_ = l.SetReadDeadline(time.Now()) // It ends the request under way, unless the connection is closed already.
		c.sem <- struct{}{}
		c.channels.close()
		c.leases.close()
		return nil
	})
	return c, nil
}

// FindDevice asks the owner at path which device it uses, and returns the name by which this process opens that.
func FindDevice(ctx context.Context, path string) (string, error) {
	name, err := findDevice(ctx, path)
	return name, fail(err, "attach to %q", path)
}

func findDevice(ctx context.Context, path string) (string, error) {
	if err := checkPlatform(); err != nil {
		return "", err
	}
	l, greeting, err := connect(ctx, path)
	if err != nil {
		return "", err
	}
	l.Close()
	if greeting.Device.Backend == "host" { // The protocol's name for the host device.
		return "host", nil
	}
	devices, err := gpumem.Devices()
	for _, info := range devices {
		if info.UUID == greeting.Device.UUID {
			return info.Name, nil
		}
	}
	return "", errors.Join(fmt.Errorf("its memory is on the device %.80q, which this process does not see; check "+
		"CUDA_VISIBLE_DEVICES and which GPUs the container has", greeting.Device.UUID), err)
}

// WaitForOwner returns once an owner answers at path. Call it before [FindDevice] or [Attach] if the owner may not have
// started yet.
func WaitForOwner(ctx context.Context, path string) error {
	return fail(waitForOwner(ctx, path), "wait for an owner at %q", path)
}

func waitForOwner(ctx context.Context, path string) error {
	if err := checkPlatform(); err != nil {
		return err
	}
	for pause := time.Millisecond; ; pause = min(2*pause, slowestPoll) {
		l, _, err := connect(ctx, path)
		if err == nil {
			return l.Close()
		}
		if !errors.Is(err, ErrPeerGone) {
			return err
		}
		select {
		case <-time.After(pause):
		case <-ctx.Done():
			return fmt.Errorf("%w: %w", ctx.Err(), err)
		}
	}
}

func connect(ctx context.Context, path string) (link, reply, error) {
	return connectWith(ctx, path, request{})
}

// connectWith takes the optional fields of the hello.
func connectWith(ctx context.Context, path string, hello request) (link, reply, error) {
	if err := callargs.CheckContext(ctx); err != nil {
		return link{}, reply{}, err
	}
	l, err := dial(ctx, path)
	if err != nil {
		return link{}, reply{}, err
	}
	stop := context.AfterFunc(ctx, func() { l.Close() })
	greeting, err := sayHello(l, hello)
	if !stop() {
		err = fmt.Errorf("the owner has not answered: %w", ctx.Err())
	}
	if err != nil {
		l.Close()
	}
	return l, greeting, err
}

func sayHello(l link, hello request) (reply, error) {
	hello.Op, hello.Version = opHello, version
	if err := l.send(hello); err != nil {
		return reply{}, fmt.Errorf("%w: %w", ErrPeerGone, err)
	}
	f, err := l.receiveReply()
	if err != nil {
		return reply{}, fmt.Errorf("%w, or is not a gpumem server: %w", ErrPeerGone, err)
	}
	closeAll(f.files)
	switch {
	case f.Error != nil:
		return reply{}, f.Error
	case f.Version != version:
		return reply{}, fmt.Errorf("%w: the owner speaks protocol version %d, and this release %d", errors.ErrUnsupported, f.Version, version)
	case hello.Model != "" && f.Model != hello.Model:
		return reply{}, fmt.Errorf("%w: the owner is an older release, whose model has no name; name none, or upgrade it", errors.ErrUnsupported)
	}
	return f.reply, nil
}

// call runs do with c.sem held. If ctx ends first, do still finishes, so that no reply is left unread, and its result
// goes to discard.
func call[T any](ctx context.Context, c *Client, do func() (T, error), discard func(T)) (none T, _ error) {
	if c == nil || c.dev == nil {
		return none, errNoClient
	}
	if err := callargs.CheckContext(ctx); err != nil {
		return none, err
	}
	if err := ctx.Err(); err != nil {
		return none, err
	}
	select {
	case c.sem <- struct{}{}:
	case <-c.life.Done():
		return none, errClientClosed
	case <-ctx.Done():
		return none, ctx.Err()
	}
	var result T
	outcome := make(chan error)
	go func() {
		defer func() { <-c.sem }()
		var err error
		result, err = do()
		select {
		case outcome <- err:
		case <-ctx.Done():
			if err == nil {
				discard(result)
			}
		}
	}()
	select {
	case err := <-outcome:
		return result, err
	case <-ctx.Done():
		return none, ctx.Err()
	}
}

// exchange sends r, calls handle on each frame of the reply, and returns the first error. The caller holds c.sem.
func (c *Client) exchange(r request, handle func(*frame) error) (first error) {
	if c.broken != nil {
		return c.broken
	}
	if err := c.leases.send(r); err != nil {
		return c.markBroken(err)
	}
	for more := true; more; {
		f, err := c.leases.link.receiveReply()
		if err != nil {
			return c.markBroken(err)
		}
		if more = f.More; f.Error != nil {
			err = f.Error
		} else {
			err = handle(f)
		}
		closeAll(f.files)
		first = cmp.Or(first, err)
	}
	return first
}

func (c *Client) markBroken(cause error) error {
	if c.broken = fmt.Errorf("%w (%w); what was taken stays valid", ErrPeerGone, cause); c.life.Err() != nil {
		c.broken = errClientClosed
	}
	return c.broken
}

// Metadata is what the owner gave to [WithMetadata], with that of the client's model as it was when it attached.
func (c *Client) Metadata() map[string]string {
	if c == nil {
		return nil
	}
	return maps.Clone(c.metadata)
}

// List describes what is published now, in the order of publishing.
func (c *Client) List(ctx context.Context) ([]Entry, error) {
	entries, err := call(ctx, c, c.list, func([]Entry) {})
	return entries, fail(err, "list")
}

func (c *Client) list() (entries []Entry, _ error) {
	err := c.exchange(request{Op: opList}, func(f *frame) error {
		for _, t := range f.Tensors {
			elem, _ := dtype.Parse(t.DType)
			entries = append(entries, Entry{Name: t.Name, DType: elem, Shape: t.Shape, Size: t.Size, Writable: t.Writable})
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	return entries, nil
}

// OpenChannel makes a channel, whose other side the owner gets from [Server.Accept]. The name is only a label.
func (c *Client) OpenChannel(ctx context.Context, name string) (*Channel, error) {
	channel, err := call(ctx, c, func() (*Channel, error) { return c.openChannel(name) }, func(late *Channel) { late.Close() })
	return channel, fail(err, "open the channel %.200q", name)
}

func (c *Client) openChannel(name string) (channel *Channel, err error) {
	if err := checkName(name); err != nil {
		return nil, err
	}
	err = c.exchange(request{Op: opChannel, Name: name}, func(f *frame) (err error) {
		if channel != nil {
			return nil
		}
		if err = cmp.Or(f.expectFiles(2), f.Channel.check()); err == nil {
			channel, err = c.channels.open(name, f.Channel, f.files[0], f.files[1])
		}
		return err
	})
	if err != nil {
		channel.Close()
		return nil, err
	}
	return channel, nil
}

// Close ends the client's channels and frees the tensors that it has taken. Memory that queued work, a Retain or a
// Hold still keeps is released when they end, and the connection stays open until then.
func (c *Client) Close() error {
	if c == nil || c.dev == nil {
		return nil
	}
	return c.close()
}
