package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"runtime"
	"time"

	"github.com/gpumem/gpumem/internal/format/bytesize"
)

func init() { register("http", benchHTTP) }

// What an object store gives each request and connection.
const (
	storeDelay = 30 * time.Millisecond
	storeRate  = 100e6
)

func benchHTTP(b *bench) error {
	file, err := writeLlama(b.Scale)
	if err != nil {
		return err
	}
	defer file.remove()
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		time.Sleep(storeDelay)
		http.ServeFile(pacedWriter{w}, r, file.path)
	}))
	defer server.Close()
	got, err := b.downloadInFreshProcess(downloadJob{server.URL + "/model.safetensors", file.path, file.size, b.Runs})
	if err != nil {
		return err
	}
	const target = 3 // GB/s
	ours, plain := milliseconds(us, got.Loads), milliseconds("plain range requests", []float64{got.Plain})
	rate := float64(file.size) / 1e6 / ours.Value
	name := fmt.Sprintf("Load a %v from a loopback server with %v a request and %g MB/s a connection", file, storeDelay, storeRate/1e6)
	b.add(faster(name, 0, ours, plain).judge(fmt.Sprintf("at least %d GB/s", target), rate >= target).noting("%.2f GB/s", rate))

	const memory = "Host memory during those loads: peak resident growth of a fresh process"
	switch {
	case runtime.GOOS != "linux": // The figure comes from /proc.
	case got.GrowthError != "":
		b.add(atMost(memory, 512, failed(us, errors.New(got.GrowthError))))
	case b.onGPU():
		b.add(atMost(memory, 512, mebibytes(us, got.Growth)))
	default:
		b.add(newRow(memory+", less the tensors, which this device keeps there", mebibytes(us, got.Growth-file.size), nil))
	}
	return nil
}

// pacedWriter sends no byte sooner than storeRate allows.
type pacedWriter struct{ http.ResponseWriter }

// ReadFrom is given a limited file by ServeFile. It passes one on, so that the system sends it without a copy.
func (w pacedWriter) ReadFrom(r io.Reader) (sent int64, err error) {
	rest, start := r.(*io.LimitedReader), time.Now()
	for sent < rest.N && err == nil {
		size := min(rest.N-sent, 512*bytesize.KiB)
		time.Sleep(time.Until(start.Add(time.Duration(float64(sent+size) / storeRate * 1e9))))
		size, err = io.CopyN(w.ResponseWriter, rest.R, size)
		sent += size
	}
	return sent, err
}

func (b *bench) downloadInFreshProcess(job downloadJob) (result downloadResult, err error) {
	self, err := os.Executable()
	if err != nil {
		return result, err
	}
	ctx, cancel := context.WithTimeout(context.Background(), peerTimeout)
	defer cancel()
	text, _ := json.Marshal(job) // Strings and numbers always encode.
	cmd := exec.CommandContext(ctx, self)
	cmd.Env = append(os.Environ(), downloadVariable+"="+string(text), "GPUMEM_DEVICE="+b.dev.Info().Name)
	out, err := cmd.Output()
	if err != nil {
		return result, fmt.Errorf("%w\n%.1000s", err, out)
	}
	err = json.Unmarshal(out, &result)
	return result, err
}
