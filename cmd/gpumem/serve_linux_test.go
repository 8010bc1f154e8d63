package main

import (
	"bufio"
	"context"
	"io"
	"net"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
)

func TestServeOffersWhatLoadLoads(t *testing.T) {
	model, err := filepath.Abs(filepath.Join(modelCases, "sharded"))
	if err != nil {
		t.Fatal(err)
	}
	want := callJSON[tensorsReport](t, "load", "--checksum", model)
	t.Chdir(t.TempDir())
	ctx, interrupt := context.WithCancel(t.Context())
	defer interrupt()
	output, stdout := io.Pipe()
	ended := make(chan int, 1)
	go func() {
		defer stdout.Close()
		ended <- run(ctx, []string{"serve", "--socket", "s", model}, stdout, os.Stderr)
	}()
	if line, err := bufio.NewReader(output).ReadString('\n'); !strings.Contains(line, "288 B") {
		t.Fatalf("serve printed %q (%v)", line, err)
	}

	if status, _, stderr := call(t, "serve", "--socket", "s", model); status != 1 || !strings.Contains(stderr, "another process is listening") {
		t.Errorf("a second server gave the status %d and %q", status, stderr)
	}
	got := callJSON[tensorsReport](t, "attach", "--checksum", "s")
	if got.Seconds = want.Seconds; !reflect.DeepEqual(got, want) {
		t.Errorf("attach gave %+v, and load %+v", got, want)
	}

	interrupt()
	if status := <-ended; status != 0 {
		t.Errorf("serve ended with the status %d", status)
	}
	if _, err := os.Lstat("s"); err == nil {
		t.Error("the socket is still there")
	}
	if status, _, stderr := call(t, "attach", "s"); status != 1 || !strings.Contains(stderr, "nothing is listening") {
		t.Errorf("with no server, attach gave the status %d and %q", status, stderr)
	}
}

func TestAttachGivesUpOnASilentOwner(t *testing.T) {
	t.Chdir(t.TempDir())
	stopped, err := new(net.ListenConfig).Listen(t.Context(), "unix", "s")
	if err != nil {
		t.Fatal(err)
	}
	defer stopped.Close()
	if status, _, stderr := call(t, "attach", "--timeout=50ms", "s"); status != 1 || !strings.Contains(stderr, "--timeout above 50ms") {
		t.Errorf("status %d, %q", status, stderr)
	}
	if status, _, stderr := call(t, "attach", "--timeout=0", "s"); status != 2 || !strings.Contains(stderr, "above 0") {
		t.Errorf("status %d, %q", status, stderr)
	}
}
