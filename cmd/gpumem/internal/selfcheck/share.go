package selfcheck

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/dtype"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/format/display"
	"github.com/gpumem/gpumem/internal/ranks"
	"github.com/gpumem/gpumem/share"
)

const (
	sharedName = "check"
	sharedSize = 1<<20 + 5
)

// shareCheck has a second process reverse the bytes of a shared buffer. The two synchronise by a share.Channel.
func shareCheck(w *worker) (path, detail string, err error) {
	if err := w.dev.Require(gpumem.FeatureSharing); err != nil {
		return "", "", err
	}
	a, err := w.dev.NewAllocator(gpumem.AllocatorConfig{Name: "check", Shareable: true})
	if err != nil {
		return "", "", err
	}
	defer func() { err = errors.Join(err, a.Close()) }()
	shared, err := a.NewTensor(w.s, dtype.Uint8, sharedSize)
	if err != nil {
		return "", "", err
	}
	defer shared.Free()
	// The job's folder is removed even if this process is killed.
	socket := filepath.Join(os.Getenv(ranks.FolderVariable), "share")
	server, err := share.Listen(w.dev, socket)
	if err != nil {
		return "", "", err
	}
	defer server.Close()
	if err := server.Publish(w.ctx, sharedName, shared, share.WithWrite()); err != nil {
		return "", "", err
	}

	ctx, clientExited := context.WithCancelCause(w.ctx)
	go func() { clientExited(w.runClient(socket)) }()
	channel, err := server.Accept(ctx)
	if err != nil {
		return "", "", errors.Join(context.Cause(ctx), err)
	}
	path = display.WithReason("descriptors; signals: "+channel.Path(), channel.Reason())
	err = errors.Join(w.askClient(channel, shared.Buffer()), channel.Close())
	<-ctx.Done()
	if exit := context.Cause(ctx); !errors.Is(exit, context.Canceled) {
		err = errors.Join(err, exit)
	}
	return path, bytesize.Format(sharedSize) + " read and rewritten by a second process", err
}

func (w *worker) runClient(socket string) error {
	command := task{Worker: w.Worker, Device: w.dev.Info().Name, Socket: socket}.command()
	if output, err := exec.CommandContext(w.ctx, command[0], command[1:]...).CombinedOutput(); err != nil {
		return fmt.Errorf("the second process: %w: %s", err, strings.TrimSpace(string(output)))
	}
	return nil
}

func (w *worker) askClient(channel *share.Channel, b gpumem.Buffer) error {
	want, err := w.fillRandom(b)
	if err == nil {
		err = errors.Join(channel.Signal(w.s), channel.Wait(w.s))
	}
	if err != nil {
		return err
	}
	slices.Reverse(want)
	return w.verify("the second process's answer", b, want)
}

// answerOwner is the second process.
func (w *worker) answerOwner() error {
	if err := w.open(); err != nil {
		return err
	}
	client, err := share.Attach(w.ctx, w.dev, w.Socket)
	if err != nil {
		return err
	}
	x, err := client.Take(w.ctx, sharedName)
	if err != nil {
		return err
	}
	channel, err := client.OpenChannel(w.ctx, sharedName)
	if err == nil {
		err = channel.Wait(w.s)
	}
	if err != nil {
		return err
	}
	data, err := w.read(x.Buffer())
	if err != nil {
		return err
	}
	slices.Reverse(data)
	if err := errors.Join(w.write(x.Buffer(), data), channel.Signal(w.s)); err != nil {
		return err
	}
	<-channel.Done()
	return errors.Join(client.Close(), w.dev.Close())
}
