// Abi keeps the record of the C library's ABI: a line for each thing in its header that a compiled program depends on.
package main

import (
	"errors"
	"fmt"
	"log"
	"os"
	"strings"
)

const usage = `usage: abi describe HEADER  print its record
       abi compare OLD NEW  fail unless a program built for the record OLD works with NEW, and can tell them apart`

func main() {
	log.SetFlags(0)
	if err := run(os.Args[1:]); err != nil {
		log.Fatal(err)
	}
}

func run(args []string) error {
	switch {
	case len(args) == 2 && args[0] == "describe":
		lines, err := describe(read(args[1]))
		if err != nil {
			return fmt.Errorf("%s: %w", args[1], err)
		}
		_, err = fmt.Println(strings.Join(lines, "\n"))
		return err
	case len(args) == 3 && args[0] == "compare":
		return compare(linesOf(read(args[1])), linesOf(read(args[2])))
	}
	return errors.New(usage)
}

func read(path string) string {
	text, err := os.ReadFile(path)
	if err != nil {
		log.Fatal(err)
	}
	return string(text)
}

func linesOf(text string) []string {
	return strings.FieldsFunc(text, func(r rune) bool { return r == '\n' || r == '\r' })
}
