package main

import (
	"fmt"
	"io"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/alecthomas/kong"

	"github.com/gpumem/gpumem/internal/testutil/manual"
)

// A line of an sh block must parse. A synopsis, or a command in prose, must name only commands and flags that exist.
func TestTheManualsCommandLines(t *testing.T) {
	for _, page := range manual.Pages(t) {
		for _, fault := range checkCommandLines(page) {
			t.Error(fault)
		}
	}
}

func TestTheManualHasEveryFlag(t *testing.T) {
	page := manual.Read(t, "docs/cli.md")
	var words []string
	for _, piece := range slices.Concat(page.Blocks, page.Spans) {
		for _, line := range commandLines(piece) {
			for _, word := range synopsisWords(line) {
				words = append(words, synopsisWords(line)[0]+" "+word)
			}
		}
	}
	for _, command := range kong.Must(&commands{}).Model.Children {
		for _, flag := range command.Flags {
			if name := command.Name + " --" + flag.Name; !flag.Hidden && !slices.Contains(words, name) {
				t.Errorf("no synopsis in %s has gpumem %s", page.Path, name)
			}
		}
	}
}

func TestBadCommandLinesAreFound(t *testing.T) {
	for markdown, want := range map[string]string{
		"```sh\nls\ngpumem play x\n```":                             "page.md:3: gpumem play x",
		"```sh\nA=1 bin/gpumem replay \\\n --fast x # why\n```":     "unknown flag --fast",
		"```sh\ncd x && gpumem serve model &\n```":                  "missing flags: --socket",
		"```sh\ngo run ./cmd/gpumem replay --strategy=heap x\n```":  "--strategy must be one of",
		"```text\ngpumem check [--device D]\n  [-n|--procs N]\n```": "no flag --procs",
		"Run `gpumem info --fit`.":                                  "no flag --fit",
		"Run `gpumem list`.":                                        "no command list",
	} {
		manual.Expect(t, checkCommandLines(manual.Parse("page.md", markdown)), want)
	}
}

var (
	continued   = regexp.MustCompile(`\\\n|\n +\[`)
	commandLine = regexp.MustCompile(`(?m)(?:^|[&|;(] *)(?:\w+=\S+ +)*(?:go run \./cmd/|[^\s=]*/)?gpumem +(\S.*)`)
	shellSyntax = regexp.MustCompile(` +(#|&|\||;|\d?>|<).*|\)$`)
)

// commandLines gives what follows each "gpumem" that starts a command, and its line.
func commandLines(piece manual.Piece) (lines []manual.Piece) {
	text := continued.ReplaceAllStringFunc(piece.Text, func(s string) string { return strings.Repeat(" ", len(s)) })
	for _, match := range commandLine.FindAllStringSubmatchIndex(text, -1) {
		line := piece
		line.Line += strings.Count(piece.Text[:match[2]], "\n")
		line.Text = text[match[2]:match[3]]
		lines = append(lines, line)
	}
	return lines
}

func synopsisWords(line manual.Piece) []string {
	return strings.FieldsFunc(line.Text, func(r rune) bool { return strings.ContainsRune(" []|=", r) })
}

func checkCommandLines(page manual.Page) (faults []string) {
	for _, piece := range slices.Concat(page.Blocks, page.Spans) {
		if piece.Language == "go" || piece.Language == "python" {
			continue
		}
		for _, line := range commandLines(piece) {
			answered := false // by --help or --version
			parser := kong.Must(&commands{}, kong.Vars{"version": ""}, kong.Writers(io.Discard, io.Discard),
				kong.Exit(func(int) { answered = true }))
			err := checkWords(parser.Model.Node, synopsisWords(line))
			if piece.Language == "sh" {
				_, err = parser.Parse(strings.Fields(shellSyntax.ReplaceAllString(line.Text, "")))
			}
			if err != nil && !answered {
				faults = append(faults, fmt.Sprintf("%s: gpumem %s: %v", line.Place(), line.Text, err))
			}
		}
	}
	return faults
}

func checkWords(command *kong.Node, words []string) error {
	for _, word := range words {
		isFlag := func(f *kong.Flag) bool { return word == "--"+f.Name || word == "-"+string(f.Short) }
		switch {
		case word == "--":
			return nil
		case len(word) > 1 && word[0] == '-':
			if !slices.ContainsFunc(slices.Concat(command.AllFlags(true)...), isFlag) {
				return fmt.Errorf("there is no flag %s", word)
			}
		case command.Parent == nil:
			i := slices.IndexFunc(command.Children, func(c *kong.Node) bool { return c.Name == word })
			if i < 0 {
				return fmt.Errorf("there is no command %s", word)
			}
			command = command.Children[i]
		}
	}
	return nil
}
