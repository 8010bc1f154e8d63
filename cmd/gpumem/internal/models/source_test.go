package models

import (
	"io/fs"
	"os"
	"strings"
	"testing"
	"testing/fstest"
	"unicode/utf8"

	"github.com/gpumem/gpumem/internal/control"
	"github.com/gpumem/gpumem/internal/format/display"
	"github.com/gpumem/gpumem/internal/testutil/must"
)

func TestReadConfig(t *testing.T) {
	const odd = "\xff\xfe{\x00}\x00\r\n"
	if got := must.Get(ReadConfig(fstest.MapFS{"config.json": {Data: []byte(odd)}})); string(got) != odd {
		t.Errorf("got %q", got)
	}
	if got := must.Get(ReadConfig(fstest.MapFS{})); got != nil {
		t.Errorf("a folder with no config gave %q", got)
	}
	_, err := ReadConfig(fstest.MapFS{"config.json": {Data: make([]byte, control.MaxConfig+1)}})
	must.Fail(t, err, nil, "larger than 4.0 MiB")
	_, err = ReadConfig(fstest.MapFS{"config.json": {Mode: fs.ModeNamedPipe}})
	must.Fail(t, err, nil, "not a regular file")
}

func TestSplitArgument(t *testing.T) {
	t.Chdir(t.TempDir())
	must.Do(os.Mkdir("lr=0.1", 0o700))
	for argument, want := range map[string][2]string{
		"model":                    {"", "model"},
		"a=model":                  {"a", "model"},
		"modèle-3.1_b=lr=0.1":      {"modèle-3.1_b", "lr=0.1"},
		"lr=0.1":                   {"", "lr=0.1"},
		"lr=./0.1":                 {"lr", "./0.1"},
		"runs/lr=0.2":              {"", "runs/lr=0.2"},
		"=model":                   {"", "=model"},
		"http://localhost/m?sig=1": {"", "http://localhost/m?sig=1"},
	} {
		if name, path := SplitArgument(argument); [2]string{name, path} != want {
			t.Errorf("%s is the name %q and the path %q", argument, name, path)
		}
	}
}

func FuzzSplitArgument(f *testing.F) {
	for _, argument := range []string{"a=model", "a=", "é-1.x=lr=0.1", "https://user:key@localhost/m?sig=1", "a\n=b", "\xff=b", "-a=b"} {
		f.Add(argument)
	}
	f.Fuzz(func(t *testing.T, argument string) {
		name, path := SplitArgument(argument)
		if name == "" && path != argument || name != "" && name+"="+path != argument {
			t.Errorf("%q is the name %q and the path %q", argument, name, path)
		}
		if strings.ContainsAny(name, `/\:= "`) || display.Printable(name) != name || utf8.RuneCountInString(name) > 128 {
			t.Errorf("%q has passed for a name", name)
		}
	})
}
