package main

import (
	_ "embed"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/alecthomas/kong"

	"github.com/gpumem/gpumem/cmd/gpumem/internal/selfcheck"
	"github.com/gpumem/gpumem/internal/control"
)

//go:embed testdata/released.txt
var released string

var reports = map[string]any{
	"info": infoReport{}, "check": selfcheck.Report{}, "bench": benchReport{}, "load": loadReport{},
	"attach": attachReport{}, "status": control.Status{}, "replay": replayReport{},
}

// Scripts depend on each line of testdata/released.txt. Add a line for what is new, and change none.
func TestFlagsAndFieldsAreAsReleased(t *testing.T) {
	var have []string
	for _, command := range kong.Must(&commands{}).Model.Children {
		have = append(have, describeCommand(command)...)
	}
	want := strings.Split(strings.TrimSpace(strings.ReplaceAll(released, "\r", "")), "\n")
	for _, line := range want {
		if !slices.Contains(have, line) {
			t.Errorf("released, and now gone: %s", line)
		}
	}
	for _, line := range have {
		if !slices.Contains(want, line) {
			t.Errorf("not recorded: %s", line)
		}
	}
}

func describeCommand(command *kong.Node) (lines []string) {
	add := func(format string, args ...any) { lines = append(lines, command.Name+" "+fmt.Sprintf(format, args...)) }
	add("arguments %d", len(command.Positional))
	for _, flag := range command.Flags {
		if flag.Hidden {
			continue
		}
		add("--%s", flag.Name)
		if flag.Short != 0 {
			add("--%s is -%c", flag.Name, flag.Short)
		}
		if flag.HasDefault {
			add("--%s defaults to %s", flag.Name, flag.Default)
		}
		if flag.Enum != "" {
			for _, choice := range flag.EnumSlice() {
				add("--%s takes %s", flag.Name, choice)
			}
		}
		if flag.Name == "json" {
			walkJSON(reflect.TypeOf(reports[command.Name]), "", func(path, kind string) { add("json %s %s", path, kind) })
		}
	}
	return lines
}

func walkJSON(t reflect.Type, path string, leaf func(path, kind string)) {
	switch t.Kind() {
	case reflect.Pointer:
		walkJSON(t.Elem(), path, leaf)
	case reflect.Slice:
		walkJSON(t.Elem(), path+"[]", leaf)
	case reflect.Struct:
		for field := range t.Fields() {
			if field.Anonymous && field.Tag == "" {
				walkJSON(field.Type, path, leaf)
				continue
			}
			name, options, _ := strings.Cut(field.Tag.Get("json"), ",")
			if options != "" {
				name += "?" // may be left out
			}
			walkJSON(field.Type, path+"."+name, leaf)
		}
	default:
		leaf(path, strings.TrimSuffix(t.Kind().String(), "64"))
	}
}
