// Gateway is an HTTP server in front of three PyTorch workers whose models do not fit together. It keeps their budget, and
// they take turns. It needs a GPU, and a python3 with torch and gpumem.
//
//	go run ./examples/gateway &
//	curl -d '[1, 2, 3]' http://127.0.0.1:8080/models/double
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"net"
	"net/http"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/observe"
	"github.com/gpumem/gpumem/share"
)

// Each worker has 256 MiB of weights, and needs more while it runs.
const budget = 512 << 20

// factors is what each model multiplies its input by.
var factors = map[string]int{"double": 2, "triple": 3, "negate": -1}

func main() {
	address := flag.String("listen", "127.0.0.1:8080", "the address to serve on")
	flag.Parse()
	if err := run(*address); err != nil {
		log.Fatal(err)
	}
}

func run(address string) (err error) {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	folder, err := os.MkdirTemp("", "gateway")
	if err != nil {
		return err
	}
	defer os.RemoveAll(folder)
	dev, err := gpumem.Open("")
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, dev.Close()) }()
	socket := filepath.Join(folder, "budget.sock")
	keeper, err := share.Listen(dev, socket, share.WithBudget(budget))
	if err != nil {
		return err
	}

	mux := http.NewServeMux()
	mux.Handle("GET /debug/gpumem", observe.NewHandler(dev, observe.HandlerConfig{Server: keeper}))
	var workers []*worker
	for name, factor := range factors {
		w, err := startWorker(ctx, socket, name, factor)
		if err != nil {
			return err
		}
		defer w.stop()
		mux.Handle("POST /models/"+name, w)
		workers = append(workers, w)
	}
	for _, w := range workers {
		if err := w.awaitReady(); err != nil {
			return err
		}
	}

	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", address)
	if err != nil {
		return err
	}
	fmt.Printf("three models take turns on %s, at http://%s\n", dev.Info().Name, listener.Addr())
	server := &http.Server{Handler: mux, ReadTimeout: time.Minute}
	defer context.AfterFunc(ctx, func() { server.Close() })()
	if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}
