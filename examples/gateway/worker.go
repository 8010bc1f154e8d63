package main

import (
	"context"
	_ "embed"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"strconv"
	"sync"
)

//go:embed model.py
var script string

// width is the most numbers in a request, as in model.py.
const width = 4096

// worker is a Python process, which answers each line of JSON with another. Who has the GPU is settled between the workers
// and the keeper, so the gateway schedules nothing.
type worker struct {
	name    string
	process *exec.Cmd

	mu       sync.Mutex // held for one request and its answer
	requests io.Writer
	answers  *json.Decoder
}

type answer struct {
	Output []float32 `json:"output"`
	Error  string    `json:"error"`
}

func startWorker(ctx context.Context, socket, name string, factor int) (*worker, error) {
	process := exec.CommandContext(ctx, "python3", "-c", script, socket, name, strconv.Itoa(factor))
	process.Stderr = os.Stderr
	requests, err := process.StdinPipe()
	if err != nil {
		return nil, err
	}
	answers, err := process.StdoutPipe()
	if err != nil {
		return nil, err
	}
	return &worker{name: name, process: process, requests: requests, answers: json.NewDecoder(answers)}, process.Start()
}

func (w *worker) awaitReady() error {
	if err := w.answers.Decode(new(answer)); err != nil {
		return fmt.Errorf("the worker %q did not start; it needs a GPU, and a python3 with torch and gpumem: %w", w.name, err)
	}
	return nil
}

func (w *worker) stop() { _, _ = w.process.Process.Kill(), w.process.Wait() } // It has nothing to save.

func (w *worker) ask(input []float32) (a answer, err error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if err = json.NewEncoder(w.requests).Encode(input); err == nil {
		err = w.answers.Decode(&a)
	}
	return a, err
}

func (w *worker) ServeHTTP(response http.ResponseWriter, request *http.Request) {
	var input []float32
	err := json.NewDecoder(http.MaxBytesReader(response, request.Body, 1<<20)).Decode(&input)
	if err != nil || len(input) == 0 || len(input) > width {
		http.Error(response, fmt.Sprintf("send a JSON list of 1 to %d numbers", width), http.StatusBadRequest)
		return
	}
	switch a, err := w.ask(input); {
	case err != nil:
		http.Error(response, fmt.Sprintf("the worker %q has failed: %v", w.name, err), http.StatusBadGateway)
	case a.Error != "":
		http.Error(response, a.Error, http.StatusServiceUnavailable)
	default:
		response.Header().Set("Content-Type", "application/json")
		_ = json.NewEncoder(response).Encode(a.Output) // A failure means that the client has gone.
	}
}
