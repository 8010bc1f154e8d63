package main

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/gpumem/gpumem/cmd/gpumem/internal/selfcheck"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
)

func TestCheck(t *testing.T) {
	program, info := testdev.Program(t, "cmd/gpumem"), testdev.Open(t).Info()
	sizes, nccl := []string{"1", "2", "5"}, selfcheck.Unsupported
	if info.Backend != "host" {
		sizes, nccl = []string{"2"}, selfcheck.OK
		for _, variable := range testdev.NCCLEnv() {
			name, value, _ := strings.Cut(variable, "=")
			t.Setenv(name, value)
		}
	}
	deep := filepath.Join(t.TempDir(), strings.Repeat("x", 200)) // too long for a socket's address
	must.Pass(t, os.Mkdir(deep, 0o700))
	t.Setenv("TMPDIR", deep)
	for _, size := range sizes {
		got := testdev.Run(t, program, "check", "--json", "--ranks", size, "--timeout=25s")
		var report selfcheck.Report
		if err := json.Unmarshal([]byte(got.Stdout), &report); err != nil || got.ExitCode != 0 || report.Device != info.Name {
			t.Fatalf("%v: %+v", err, got)
		}
		t.Log(got.Stdout)
		var rows string
		for _, r := range report.Checks {
			if rows += fmt.Sprintf("%s %s, ", r.Name, r.Status); r.Detail == "" || r.Status == selfcheck.OK && r.Path == "" {
				t.Errorf("got %q", r)
			}
		}
		want := fmt.Sprintf("pool ok, copy ok, share ok, hostmap ok, multicast ok, userbuf ok, nccl %s, replay ok, norm ok, "+
			"streams ok, graph ok, rows ok, engine ok, load ok, direct-io ok, http ok, models ok, budget ok, ", nccl)
		if strings.Replace(rows, "direct-io unsupported", "direct-io ok", 1) != want { // That depends on the file system.
			t.Errorf("with %s ranks: %s", size, rows)
		}
	}

	for _, c := range []struct {
		args   []string
		status int
		want   string
	}{
		{[]string{"--device=host"}, 0, "no GPU:\npool       ok"},
		{[]string{"--device=bad\x1b"}, 1, `bad\x1b`},
		{[]string{"--device=host", "--timeout=1ns"}, 1, "18 of 18 checks failed"},
		{[]string{"--ranks=0"}, 2, "0 ranks"},
		{[]string{"--timeout=0"}, 2, "above 0"},
	} {
		got := testdev.Run(t, program, append([]string{"check"}, c.args...)...)
		if got.ExitCode != c.status || !strings.Contains(got.Stdout+got.Stderr, c.want) {
			t.Errorf("%q: %+v", c.args, got)
		}
	}
}
