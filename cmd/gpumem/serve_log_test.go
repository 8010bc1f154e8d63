package main

import (
	"fmt"
	"io"
	"strings"
	"testing"

	"github.com/gpumem/gpumem/internal/testutil/must"
)

func TestAStalledLogHoldsUpNobodyAndCountsWhatItLost(t *testing.T) {
	reader, writer := io.Pipe()
	log := newLogWriter(writer)
	const written = 3000
	for range written {
		fmt.Fprintln(log, "a line")
	}
	go func() {
		log.Close()
		<-log.written
		writer.Close()
	}()
	text := string(must.Get(io.ReadAll(reader)))
	if kept := strings.Count(text, "a line\n"); !strings.Contains(text, fmt.Sprintf("and %d of its lines are lost", written-kept)) {
		t.Errorf("the log has %d lines, and ends with %q", kept, text[len(text)-100:])
	}
}
