package selfcheck

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/group"
	"github.com/gpumem/gpumem/internal/ranks"
)

// check returns no error only if it has compared bytes. It returns its path as soon as it knows it, even on failure.
type check struct {
	name  string
	ranks bool // it runs on all the ranks, rather than on one
	run   func(*worker) (path, detail string, err error)
}

// checks only grows at its end, since programs may read the report by position.
var checks = []check{
	{"pool", false, poolCheck},
	{"copy", false, copyCheck},
	{"share", false, shareCheck},
	{"hostmap", false, func(w *worker) (string, string, error) { return hostmapCheck(w.ctx, w.dev) }},
	{"multicast", true, multicastCheck},
	{"userbuf", true, userbufCheck},
	{"nccl", true, ncclCheck},
	{"replay", true, replayCheck},
	{"norm", true, normCheck},
	{"streams", false, streamsCheck},
	{"graph", false, graphCheck},
	{"rows", false, rowsCheck},
	{"engine", false, engineCheck},
	{"load", false, loadCheck},
	{"direct-io", false, directCheck},
	{"http", false, httpCheck},
	{"models", false, modelsCheck},
	{"budget", false, budgetCheck},
}

// task is a worker's argument.
type task struct {
	Worker []string
	Device string
	Checks []string
	// Socket makes the worker the second process of the share check.
	Socket string
}

func (t task) command() []string {
	text, _ := json.Marshal(t) // Strings always encode.
	return append(slices.Clone(t.Worker), string(text))
}

// messagePrefix marks the lines of a worker's output that are results, since libraries print there too.
const messagePrefix = "gpumem-check: "

type message struct {
	Result
	Rank   int
	Device string
}

// worker is what a check works with.
type worker struct {
	task
	ctx context.Context
	g   *group.Group
	dev *gpumem.Device
	s   *gpumem.Stream
	// undo gives back what the check under way has taken, last first.
	undo []func() error
}

// Work is the child process's part of Run. After an error the process must exit, which cleans up.
func Work(ctx context.Context, argument string, out io.Writer) error {
	return work(ctx, argument, out, checks)
}

func work(ctx context.Context, argument string, out io.Writer, checks []check) (err error) {
	w := &worker{ctx: ctx}
	if err := json.Unmarshal([]byte(argument), &w.task); err != nil {
		return fmt.Errorf("read the task: %w", err)
	}
	if w.Socket != "" {
		return w.answerOwner()
	}
	if w.g, err = group.Join(ctx); err != nil {
		return err
	}
	for _, c := range checks {
		if !slices.Contains(w.Checks, c.name) {
			continue
		}
		m := w.perform(c)
		text, _ := json.Marshal(m) // Strings and integers always encode.
		if _, err := fmt.Fprintf(out, "%s%s\n", messagePrefix, text); err != nil {
			return err
		}
		if m.Status == Failed {
			return errors.New(m.Detail)
		}
		// No rank may start the next check, and fail it, before all have reported this one.
		if err := w.g.Barrier(ctx); err != nil {
			return err
		}
	}
	return errors.Join(w.dev.Close(), w.g.Close())
}

func (w *worker) perform(c check) message {
	m := message{Result: Result{Name: c.name, Status: OK}, Rank: w.g.Rank()}
	err := w.open()
	if err == nil {
		m.Device = w.dev.Info().Name
		if m.Path, m.Detail, err = w.run(c); errors.Is(err, errors.ErrUnsupported) {
			m.Status, m.Detail = Unsupported, err.Error()
			return m
		}
	}
	if err != nil {
		m.Status, m.Detail = Failed, err.Error()
		if w.g.Size() > 1 {
			m.Detail = fmt.Sprintf("rank %d: %v", m.Rank, err)
		}
	}
	return m
}

func (w *worker) run(c check) (path, detail string, err error) {
	path, detail, err = c.run(w)
	for _, undo := range slices.Backward(w.undo) {
		if failure := undo(); err == nil {
			err = failure
		}
	}
	w.undo = nil
	return path, detail, err
}

func (w *worker) atEnd(undo func() error) { w.undo = append(w.undo, undo) }

// folder is removed with the job's, even if this process is killed.
func (w *worker) folder() (string, error) {
	path, err := os.MkdirTemp(os.Getenv(ranks.FolderVariable), "")
	if err == nil {
		w.atEnd(func() error { return os.RemoveAll(path) })
	}
	return path, err
}

// newPool, newStream and newFilled give what they make back at the end of the check.
func (w *worker) newPool(config gpumem.AllocatorConfig) (*gpumem.Allocator, error) {
	config.Name = "check"
	a, err := w.dev.NewAllocator(config)
	w.atEnd(a.Close)
	return a, err
}

func (w *worker) newStream() (*gpumem.Stream, error) {
	s, err := w.dev.NewStream()
	w.atEnd(s.Close)
	return s, err
}

func (w *worker) newFilled(a *gpumem.Allocator, size int) (filled, error) {
	f, err := w.allocFilled(a, size)
	w.atEnd(f.Free)
	return f, err
}

// on is w with another stream.
func (w *worker) on(s *gpumem.Stream) *worker { return &worker{ctx: w.ctx, dev: w.dev, s: s} }

func (w *worker) open() (err error) {
	switch {
	case w.dev != nil:
		return nil
	case w.Device != "":
		w.dev, err = gpumem.Open(w.Device)
	default:
		w.dev, err = w.g.OpenDevice()
	}
	if err == nil {
		w.s, err = w.dev.NewStream()
	}
	return err
}

func (w *worker) write(b gpumem.Buffer, data []byte) error {
	_, err := b.WriterAt(w.ctx, w.s).WriteAt(data, 0)
	return err
}

func (w *worker) read(b gpumem.Buffer) ([]byte, error) {
	data := make([]byte, b.Len())
	_, err := b.ReaderAt(w.ctx, w.s).ReadAt(data, 0)
	return data, err
}

// fillRandom fills b with random bytes, which memory cannot hold from an earlier run.
func (w *worker) fillRandom(b gpumem.Buffer) ([]byte, error) {
	data := make([]byte, b.Len())
	rand.Read(data)
	return data, w.write(b, data)
}

func (w *worker) verify(what string, b gpumem.Buffer, want []byte) error {
	got, err := w.read(b)
	if err != nil {
		return fmt.Errorf("%s: %w", what, err)
	}
	if len(want) == 0 || len(got) != len(want) {
		return fmt.Errorf("%s: %d bytes to compare with %d", what, len(got), len(want))
	}
	if bytes.Equal(got, want) {
		return nil
	}
	at := 0
	for got[at] == want[at] {
		at++
	}
	return fmt.Errorf("%s: wrong bytes: byte %d of %d is %#02x, and should be %#02x", what, at, len(want), got[at], want[at])
}
