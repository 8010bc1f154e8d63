// Service is an HTTP service that stays under its memory limit by making requests wait. It listens on loopback, sends
// itself a burst of requests that need many times the limit, and checks every answer.
package main

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/gpumem/gpumem"
)

const (
	limit    = 8 << 20
	requests = 32
)

func main() {
	if err := run(context.Background()); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context) (err error) {
	dev, err := gpumem.Open("")
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, dev.Close()) }()
	pool, err := dev.NewAllocator(gpumem.AllocatorConfig{Name: "requests", Limit: limit})
	if err != nil {
		return err
	}
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	server := &http.Server{Handler: service{pool}, ReadTimeout: patience}
	go server.Serve(listener) //nolint:errcheck // A failure shows in the requests.
	defer func() { err = errors.Join(err, server.Shutdown(ctx)) }()

	var clients errgroup.Group
	for i := range requests {
		clients.Go(func() error { return ask(ctx, "http://"+listener.Addr().String(), 1<<20+i*50_001) })
	}
	if err := clients.Wait(); err != nil {
		return err
	}
	stats := pool.Stats()
	fmt.Printf("%s answered %d requests correctly; %d waited, and the peak was %d of %d MiB\n",
		dev.Info().Name, requests, stats.Waits, stats.PeakReserved>>20, limit>>20)
	return nil
}

func ask(ctx context.Context, url string, size int) error {
	body := make([]byte, size)
	_, _ = rand.Read(body) // It cannot fail.
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, url, bytes.NewReader(body))
	if err != nil {
		return err
	}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	answer, err := io.ReadAll(response.Body)
	if err == nil && !bytes.Equal(answer, slices.Concat(body[size/2:], body[:size/2])) {
		err = fmt.Errorf("a request of %d bytes got %s and the wrong %d bytes", size, response.Status, len(answer))
	}
	return err
}
