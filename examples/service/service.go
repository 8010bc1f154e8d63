package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net/http"
	"strconv"
	"time"

	"github.com/gpumem/gpumem"
)

// patience is how long a request may take, its wait for memory included.
const patience = 20 * time.Second

// service answers a POST with the two halves of its body exchanged, by way of the device.
type service struct{ pool *gpumem.Allocator }

func (sv service) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if r.ContentLength < 0 {
		http.Error(w, "the request needs a Content-Length", http.StatusLengthRequired)
		return
	}
	// The context also ends when the client is known to have gone, which gives up its place in the queue.
	ctx, cancel := context.WithTimeout(r.Context(), patience)
	defer cancel()
	answer, err := sv.answer(ctx, r.Body, int(min(r.ContentLength, 1<<40)))
	switch {
	case errors.Is(err, gpumem.ErrOutOfMemory): // A wait fails this way only if the request could never fit.
		http.Error(w, "the body is too large for this service", http.StatusRequestEntityTooLarge)
	case errors.Is(err, context.DeadlineExceeded), errors.Is(err, context.Canceled):
		http.Error(w, "the service is busy", http.StatusServiceUnavailable)
	case errors.Is(err, io.ErrUnexpectedEOF):
		http.Error(w, "the body is shorter than its Content-Length", http.StatusBadRequest)
	case err != nil:
		log.Print(err)
		http.Error(w, "the request failed", http.StatusInternalServerError)
	default:
		w.Header().Set("Content-Type", "application/octet-stream")
		w.Header().Set("Content-Length", strconv.Itoa(len(answer)))
		_, _ = w.Write(answer) // A client that has gone needs no answer.
	}
}

func (sv service) answer(ctx context.Context, body io.Reader, size int) ([]byte, error) {
	if size == 0 {
		return nil, nil
	}
	s, err := sv.pool.Device().NewStream()
	if err != nil {
		return nil, err
	}
	defer s.Close()

	// Both at once: handlers that each held an input while they waited for an output could block each other for ever.
	need := gpumem.Need{Allocator: sv.pool, Size: size}
	buffers, err := gpumem.AllocWaitAll(ctx, s, need, need)
	if err != nil {
		return nil, err
	}
	in, out := buffers[0], buffers[1]
	defer in.Free()
	defer out.Free()

	data := make([]byte, size)
	if _, err := io.ReadFull(body, data); err != nil {
		return nil, fmt.Errorf("read the body: %w", err)
	}
	if _, err := in.WriterAt(ctx, s).WriteAt(data, 0); err != nil {
		return nil, err
	}
	if err := exchangeHalves(s, out, in); err != nil {
		return nil, err
	}
	_, err = out.ReaderAt(ctx, s).ReadAt(data, 0)
	return data, err
}

// exchangeHalves stands for a model.
func exchangeHalves(s *gpumem.Stream, out, in gpumem.Buffer) error {
	half := in.Len() / 2
	rest := in.Len() - half
	return errors.Join(copyPart(s, out, 0, in, half, rest), copyPart(s, out, rest, in, 0, half))
}

func copyPart(s *gpumem.Stream, dst gpumem.Buffer, to int, src gpumem.Buffer, from, size int) error {
	dst, err := dst.Slice(to, size)
	if err != nil {
		return err
	}
	if src, err = src.Slice(from, size); err != nil {
		return err
	}
	return dst.CopyFrom(s, src)
}
