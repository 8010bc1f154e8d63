package main

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
)

func TestOnAGPU(t *testing.T) {
	if testdev.Open(t).Info().Backend == "host" {
		t.Skip("it needs a GPU")
	}
	checkGateway(t)
}

// This is no GPU run. testdata/sitecustomize.py says what stands in for PyTorch's CUDA side.
func TestOnTheHostDeviceWithAStandInForCUDA(t *testing.T) {
	if testdev.Open(t).Info().Backend != "host" {
		t.Skip("TestOnAGPU has the real thing")
	}
	checkGateway(t, must.Get(filepath.Abs("testdata")))
}

func checkGateway(t *testing.T, pythonPath ...string) {
	testdev.Python(t, "torch")
	program, library := testdev.Program(t, "examples/gateway"), must.Get(filepath.Abs(testdev.Library(t)))
	ctx, cancel := context.WithTimeout(t.Context(), 3*time.Minute)
	defer cancel()
	gateway := exec.CommandContext(ctx, program, "-listen", "127.0.0.1:0")
	gateway.Env = append([]string{"GPUMEM_CACHE=" + t.TempDir()}, os.Environ()...)
	gateway.Env = append(gateway.Env, "GPUMEM_LIBRARY="+library, "OMP_NUM_THREADS=1", "PYTHONDONTWRITEBYTECODE=1",
		"PYTHONPATH="+strings.Join(append(pythonPath, must.Get(filepath.Abs("../../python/src"))), ":"))
	var stderr strings.Builder
	gateway.Stderr, gateway.WaitDelay = &stderr, 10*time.Second
	stdout := bufio.NewReader(must.Get(gateway.StdoutPipe()))
	must.Do(gateway.Start())
	defer func() {
		_ = gateway.Process.Signal(syscall.SIGTERM) // Wait tells if it had ended.
		if err := gateway.Wait(); err != nil || t.Failed() {
			t.Errorf("the gateway ended with %v, and printed:\n%s", err, &stderr)
		}
	}()
	line, err := stdout.ReadString('\n')
	_, url, ready := strings.Cut(strings.TrimSpace(line), ", at ")
	if !ready {
		t.Fatalf("got the line %q (%v)", line, err)
	}

	want := func(method, path, body, words string) {
		response, err := http.DefaultClient.Do(must.Get(http.NewRequestWithContext(ctx, method, url+path, strings.NewReader(body))))
		if err != nil {
			t.Error(err)
			return
		}
		defer response.Body.Close()
		if got := string(must.Get(io.ReadAll(response.Body))); !strings.Contains(got, words) {
			t.Errorf("%s %s: got %s and %s, want %s", path, body, response.Status, got, words)
		}
	}
	var clients sync.WaitGroup
	for name, factor := range factors {
		want(http.MethodPost, "/models/"+name, "[1]", fmt.Sprintf("[%d]", factor))
		for n := 2; n <= 3; n++ {
			clients.Go(func() {
				want(http.MethodPost, "/models/"+name, fmt.Sprintf("[%d, 7]", n), fmt.Sprintf("[%d,%d]", n*factor, 7*factor))
			})
		}
	}
	clients.Wait()
	want(http.MethodPost, "/models/double", `{"a": 1}`, "send a JSON list")
	want(http.MethodGet, "/debug/gpumem", "", "<td>asleep</td>")
}
