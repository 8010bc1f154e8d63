package main

import (
	"crypto/sha256"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"github.com/gpumem/gpumem/internal/testutil/must"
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
			got[row.Name] = described{row.DType, row.Shape, row.SHA256}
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

func TestVariantFlag(t *testing.T) {
	folder := t.TempDir()
	for name, sample := range map[string]string{"model.safetensors": "every-dtype", "model.fp16.safetensors": "metadata"} {
		must.Pass(t, os.WriteFile(filepath.Join(folder, name), must.Get(os.ReadFile(filepath.Join(modelCases, sample+".safetensors"))), 0o600))
	}
	for variant, name := range map[string]string{"": "model.safetensors", "fp16": "model.fp16.safetensors"} {
		got, want := callJSON[loadReport](t, "load", "--variant="+variant, folder), callJSON[tensorsReport](t, "load", filepath.Join(folder, name))
		if !reflect.DeepEqual(got.Tensors, want.Tensors) || got.Notes != nil {
			t.Errorf("the variant %q gave %+v, want %+v", variant, got, want)
		}
	}
	for _, command := range [][]string{{"load"}, {"serve", "--socket", filepath.Join(folder, "s")}} {
		if status, _, stderr := call(t, append(command, "--variant", "bf16", folder)...); status != 1 || !strings.Contains(stderr, `no variant "bf16"; it has "fp16"`) {
			t.Errorf("%s: status %d and %q", command[0], status, stderr)
		}
	}
}

func TestLoadSaysThatAShardIsAPart(t *testing.T) {
	status, stdout, stderr := call(t, "load", "--json", filepath.Join(modelCases, "sharded", "model-00001-of-00002.safetensors"))
	var report loadReport
	must.Pass(t, json.Unmarshal([]byte(stdout), &report))
	if status != 0 || len(report.Notes) != 1 || stderr != "gpumem: note: "+report.Notes[0]+"\n" || !strings.Contains(stderr, "only part of a model") {
		t.Errorf("status %d, %q and %q", status, stdout, stderr)
	}
}

func TestDTypeFlag(t *testing.T) {
	const header = `{"ids":{"dtype":"U8","shape":[1],"data_offsets":[0,1]},"w":{"dtype":"F32","shape":[2],"data_offsets":[1,9]}}`
	path := filepath.Join(t.TempDir(), "w.safetensors")
	file := append(binary.LittleEndian.AppendUint64(nil, uint64(len(header))), header+"\x07\x00\x00\x80\x3f\xff\xff\x7f\xc0"...)
	must.Pass(t, os.WriteFile(path, file, 0o600))
	hash := func(data string) string { return fmt.Sprintf("%x", sha256.Sum256([]byte(data))) }
	want := []tensorReport{{"ids", "U8", []int{1}, hash("\x07")}, {"w", "BF16", []int{2}, hash("\x80\x3f\x80\xc0")}}
	got := callJSON[loadReport](t, "load", "--dtype", "bfloat16", "--checksum", path)
	if !reflect.DeepEqual(got.Tensors, want) || got.Bytes != 5 || got.Reads[0].Bytes != 9 {
		t.Errorf("got %+v, want %+v", got, want)
	}
	for _, name := range []string{"int8", "bfloat"} {
		if status, _, stderr := call(t, "load", "--dtype", name, path); status != 1 || !strings.Contains(stderr, name+`"; use float32, float16 or bfloat16`) {
			t.Errorf("%s: status %d and %q", name, status, stderr)
		}
	}
}
