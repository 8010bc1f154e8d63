package main

import (
	"encoding/binary"
	"encoding/json"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
)

const modelCases = "../../safetensors/testdata"

func TestLoadCases(t *testing.T) {
	type described struct {
		DType  string
		Shape  []int
		SHA256 string
	}
	var cases map[string]map[string]described
	if text, err := os.ReadFile(filepath.Join(modelCases, "expected.json")); err != nil || json.Unmarshal(text, &cases) != nil {
		t.Fatal("no cases:", err)
	}
	for name, want := range cases {
		path := filepath.Join(modelCases, name)
		if want == nil {
			if status, stdout, stderr := call(t, "load", path, "--json"); status != 1 || stdout != "" || !strings.Contains(stderr, name) {
				t.Errorf("%s: status %d, %q and %q", name, status, stdout, stderr)
			}
			continue
		}
		report, got := callJSON[tensorsReport](t, "load", "--checksum", path), map[string]described{}
		for _, row := range report.Tensors {
			got[string(row.Name)] = described{row.DType, row.Shape, row.SHA256}
		}
		if !reflect.DeepEqual(got, want) || report.Device == "" || name == "sharded" && report.Bytes != 288 {
			t.Errorf("%s: got %+v, want %v", name, report, want)
		}
	}
}

func TestLoadShowsNamesAsText(t *testing.T) {
	const name = "a\x1b[2J\u009b\u202e\t\n\"\\\U000e0001é"
	header, _ := json.Marshal(map[string]any{name: map[string]any{"dtype": "U8", "shape": []int{0, 1 << 62}, "data_offsets": []int{0, 0}}})
	path := filepath.Join(t.TempDir(), "w.safetensors")
	if err := os.WriteFile(path, append(binary.LittleEndian.AppendUint64(nil, uint64(len(header))), header...), 0o600); err != nil {
		t.Fatal(err)
	}
	for _, args := range [][]string{{"load", path}, {"load", path, "--json"}} {
		status, stdout, stderr := call(t, args...)
		if status != 0 || stderr != "" || strings.ContainsAny(stdout, "\x1b\u009b\u202e\t") || strings.Contains(stdout, "sha256") || !strings.Contains(stdout, "4611686018427387904") {
			t.Errorf("%q: status %d, %q and %q", args, status, stdout, stderr)
		}
	}
	if got := callJSON[tensorsReport](t, "load", path).Tensors[0].Name; got != name {
		t.Errorf("the JSON has the name %q", got)
	}
}
