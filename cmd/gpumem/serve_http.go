package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/observe"
	"github.com/gpumem/gpumem/share"
)

// webServer serves the memory page and the metrics. A nil one does nothing.
type webServer struct {
	listener net.Listener
	server   http.Server
}

// listenForHTTP returns nil for an empty address.
func listenForHTTP(ctx context.Context, address string) (*webServer, error) {
	if address == "" {
		return nil, nil
	}
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", address)
	if err != nil {
		return nil, fmt.Errorf("--http: %w; give a free address, such as 127.0.0.1:9400", err)
	}
	const patience = time.Minute
	return &webServer{listener, http.Server{ReadTimeout: patience, WriteTimeout: patience}}, nil
}

// Serve returns at once.
func (w *webServer) Serve(dev *gpumem.Device, server *share.Server, log *slog.Logger) error {
	if w == nil {
		return nil
	}
	history, err := observe.StartHistory(dev, observe.HistoryConfig{NoStacks: true})
	if err != nil {
		return err
	}
	metrics := prometheus.NewRegistry()
	metrics.MustRegister(observe.NewCollector(dev), observe.NewServerCollector(server))
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(metrics, promhttp.HandlerOpts{}))
	mux.Handle("GET /{$}", observe.NewHandler(dev, observe.HandlerConfig{History: history, Server: server}))
	w.server.Handler, w.server.ErrorLog = mux, slog.NewLogLogger(log.Handler(), slog.LevelWarn)
	go func() {
		if err := w.server.Serve(w.listener); !errors.Is(err, http.ErrServerClosed) {
			log.Warn("the page and the metrics are no longer served", "error", err)
		}
	}()
	return nil
}

// Announce gives the port, which the system may have chosen.
func (w *webServer) Announce(out io.Writer) {
	if w != nil {
		fmt.Fprintf(out, "the memory page is at http://%s/ and the metrics at /metrics\n", w.listener.Addr())
	}
}

// Close may be called again.
func (w *webServer) Close() {
	if w != nil {
		_, _ = w.server.Close(), w.listener.Close() // The first closes the listener too, if it has served.
	}
}
