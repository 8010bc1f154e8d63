package main

import (
	"bufio"
	"encoding/binary"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/rival"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
)

// build compiles a C program as a user would, and returns its path.
func build(t *testing.T, library, source string) string {
	program, folder := filepath.Join(t.TempDir(), "program"), filepath.Dir(library)
	cc := exec.CommandContext(t.Context(), "cc", "-std=c11", "-Wall", "-Wextra", "-Werror", "-pthread", "-I.", "-o", program, source,
		"-L"+folder, "-Wl,-rpath,"+folder, "-lgpumem")
	if output, err := cc.CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, output)
	}
	return program
}

func inFolderWithModel(t *testing.T) {
	t.Chdir(t.TempDir())
	header := `{"__metadata__":{"format":"pt"},"a":{"dtype":"F32","shape":[0],"data_offsets":[0,0]},` +
		`"b\u0000c":{"dtype":"BF16","shape":[2,3],"data_offsets":[0,12]}}`
	must.Do(os.WriteFile("model.safetensors", append(binary.LittleEndian.AppendUint64(nil, uint64(len(header))), header+"twelve bytes"...), 0o600))
}

func TestFromC(t *testing.T) {
	library := must.Get(filepath.Abs(testdev.Library(t)))
	t.Run("header", testStructsCanGrow)
	t.Run("manual", func(t *testing.T) { testTheManualsProgram(t, library) })
	t.Run("ranks", func(t *testing.T) { testRanks(t, build(t, library, "testdata/ranks.c")) })
	client := build(t, library, "testdata/client.c")
	run := func(t *testing.T, name string) testdev.Outcome {
		got := testdev.Run(t, client, name)
		if got.ExitCode != 0 {
			t.Fatalf("exit status %d\n%s", got.ExitCode, got.Stderr)
		}
		return got
	}
	inFolderWithModel(t)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Authorization") != "Bearer hush" || r.Header.Get("X-Team") != "blue" {
			w.WriteHeader(http.StatusUnauthorized)
			return
		}
		http.ServeFile(w, r, "model.safetensors")
	}))
	defer server.Close()
	t.Setenv("MODEL_URL", server.URL+"/model.safetensors?signature=1")

	for _, name := range []string{
		"limits", "sleep_and_graphs", "struct_sizes", "threads", "closing_makes_room", "interrupt", "lost_signal_stack", "load",
		"load_into_freed_memory", "capture_meets_sleep", "close_during_load", "peak_of_a_wake",
	} {
		t.Run(name, func(t *testing.T) {
			if got := run(t, name); got.Stdout+got.Stderr != "" {
				t.Errorf("it printed %+v", got)
			}
		})
	}
	t.Run("turns", func(t *testing.T) {
		t.Setenv("BUDGET_SOCKET", rival.Start(t, testdev.Open(t), 32<<20))
		run(t, "turns")
	})
	t.Run("bad_input", func(t *testing.T) {
		if got := run(t, "bad_input").Stderr; strings.Count(got, "\n") != 10 || strings.Count(got, "gpumem: free 0x1230") != 10 {
			t.Errorf("a thousand bad frees printed\n%s", got)
		}
	})
	t.Run("fork_and_exit", func(t *testing.T) {
		t.Setenv("LATE_TRACE", "run.csv")
		if got := run(t, "fork_and_exit"); got.Stdout != "survived the exit\n" {
			t.Errorf("it printed %+v", got)
		}
		if log := must.Get(os.ReadFile("run.csv")); !regexp.MustCompile(`,free,0x\w+,8192,`).Match(log) {
			t.Errorf("the recording lacks the last free:\n%s", log)
		}
	})
	t.Run("page", func(t *testing.T) {
		cmd := exec.CommandContext(t.Context(), client, "page")
		input, output := must.Get(cmd.StdinPipe()), must.Get(cmd.StdoutPipe())
		must.Pass(t, cmd.Start())
		url := strings.TrimSpace(must.Get(bufio.NewReader(output).ReadString('\n')))
		response := must.Get((&http.Client{Transport: &http.Transport{}}).Get(url))
		defer response.Body.Close()
		if page := string(must.Get(io.ReadAll(response.Body))); !strings.Contains(page, "&lt;kv&gt;") || !strings.Contains(page, "6.0 MiB") {
			t.Errorf("%s gave\n%s", url, page)
		}
		input.Close()
		must.Pass(t, cmd.Wait())
	})
}

func TestTheClientsCallEveryFunction(t *testing.T) {
	client := string(must.Get(os.ReadFile("testdata/client.c"))) + string(must.Get(os.ReadFile("testdata/ranks.c")))
	declared := regexp.MustCompile(`(?m)^\w.*[ *](gpumem_\w+\()`).FindAllSubmatch(must.Get(os.ReadFile("gpumem.h")), -1)
	for _, match := range declared {
		if !strings.Contains(client, string(match[1])) {
			t.Errorf("none calls %s)", match[1])
		}
	}
	if len(declared) < 30 {
		t.Errorf("only %d functions were found", len(declared))
	}
}
