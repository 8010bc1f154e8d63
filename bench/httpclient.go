package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"

	"golang.org/x/sync/errgroup"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/httpfs"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/safetensors"
)

// downloadVariable makes this program do the downloadJob in it, print the result, and exit. The server's memory and
// goroutines are then not the client's.
const downloadVariable = "GPUMEM_BENCH_DOWNLOAD"

type downloadJob struct {
	URL, Path  string
	Size, Runs int
}

type downloadResult struct {
	Loads       []float64 // nanoseconds
	Plain       float64
	Growth      int
	GrowthError string
}

func init() {
	text := os.Getenv(downloadVariable)
	if text == "" {
		return
	}
	var job downloadJob
	var result downloadResult
	err := json.Unmarshal([]byte(text), &job)
	if err == nil {
		result, err = job.run()
	}
	if err == nil {
		err = json.NewEncoder(os.Stdout).Encode(result)
	}
	if err != nil {
		fmt.Println(err)
		os.Exit(1)
	}
	os.Exit(0)
}

func (job downloadJob) run() (result downloadResult, err error) {
	dev, err := gpumem.Open("")
	if err != nil {
		return result, err
	}
	defer dev.Close()
	s, err := dev.NewStream()
	if err != nil {
		return result, err
	}
	loader := modelLoader{ctx: context.Background(), stream: s, path: job.Path}
	before, beforeErr := statusBytes("VmRSS")
	result.Loads, err = repeat(job.Runs, func() (float64, error) {
		fsys, name, err := httpfs.New(loader.ctx, job.URL)
		if err != nil {
			return 0, err
		}
		defer fsys.Close()
		return loader.timeFrom(func() (*safetensors.Model, error) { return safetensors.OpenFS(fsys, name) })
	})
	if err != nil {
		return result, err
	}
	peak, err := statusBytes("VmHWM")
	if result.Growth, err = peak-before, errors.Join(beforeErr, err); err != nil {
		result.GrowthError = err.Error()
	}
	result.Plain, err = job.plain()
	return result, err
}

// plain times the same server with one long range on each of 64 connections, and throws the bytes away. It shows
// whether the machine's loopback is what limits the load.
func (job downloadJob) plain() (nanoseconds float64, err error) {
	const connections = 64
	var group errgroup.Group
	start := clock()
	for i := range connections {
		group.Go(func() error {
			request, err := http.NewRequest(http.MethodGet, job.URL, nil)
			if err != nil {
				return err
			}
			request.Header.Set("Range", fmt.Sprintf("bytes=%d-%d", i*job.Size/connections, (i+1)*job.Size/connections-1))
			reply, err := http.DefaultClient.Do(request)
			if err != nil {
				return err
			}
			defer reply.Body.Close()
			// The struct hides Discard's ReadFrom, whose buffer is small.
			_, err = io.CopyBuffer(struct{ io.Writer }{io.Discard}, reply.Body, make([]byte, 512*bytesize.KiB))
			return err
		})
	}
	err = group.Wait()
	return clock() - start, err
}
