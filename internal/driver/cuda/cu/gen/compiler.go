package main

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
)

const includes = "#include <stddef.h>\n#include <cudaTypedefs.h>\n"

var placeholder = regexp.MustCompile(`«(.*?)»`)

// cValue stands for the value of a C integer expression until evaluate replaces it.
func cValue(format string, args ...any) string { return "«" + fmt.Sprintf(format, args...) + "»" }

// evaluate fills in every cValue of text, by compiling and running a program that prints them.
func evaluate(include, text string) (string, error) {
	dir, err := os.MkdirTemp("", "cugen")
	if err != nil {
		return "", err
	}
	defer func() { _ = os.RemoveAll(dir) }()
	var program strings.Builder
	program.WriteString(includes + "#include <stdio.h>\nint main(void) {\n")
	for _, match := range placeholder.FindAllStringSubmatch(text, -1) {
		fmt.Fprintf(&program, "printf(\"%%lld\\n\", (long long)(%s));\n", match[1])
	}
	binary := filepath.Join(dir, "values")
	if _, err := compile(include, program.String()+"}\n", "-o", binary); err != nil {
		return "", err
	}
	printed, err := command("", binary)
	if err != nil {
		return "", err
	}
	return placeholder.ReplaceAllStringFunc(text, func(string) (value string) {
		value, printed, _ = strings.Cut(printed, "\n")
		return value
	}), nil
}

func compile(include, source string, flags ...string) (string, error) {
	return command(source, cmp.Or(os.Getenv("CC"), "cc"), append(flags, "-I", include, "-x", "c", "-")...)
}

func command(input, name string, args ...string) (string, error) {
	var stderr bytes.Buffer
	cmd := exec.CommandContext(context.Background(), name, args...)
	cmd.Stdin, cmd.Stderr = strings.NewReader(input), &stderr
	out, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("%s: %w\n%s", name, err, &stderr)
	}
	return string(out), nil
}
