// Package must ends a test at a step that fails when it should pass, or the reverse.
package must

import (
	"errors"
	"slices"
	"strings"
	"testing"
)

// Pass fails the test at an error.
func Pass(tb testing.TB, err error) {
	if err != nil {
		tb.Helper()
		tb.Fatal(err)
	}
}

// Do panics at an error, so it also serves where there is no test to fail: other goroutines and child processes.
func Do(err error) {
	if err != nil {
		panic(err)
	}
}

// Get is Do for a call that also gives a value.
func Get[T any](value T, err error) T {
	Do(err)
	return value
}

// Fail fails the test unless err is an error that wraps kind, if that is not nil, and mentions all the words.
func Fail(tb testing.TB, err, kind error, words ...string) {
	tb.Helper()
	if err == nil || kind != nil && !errors.Is(err, kind) ||
		slices.ContainsFunc(words, func(word string) bool { return !strings.Contains(err.Error(), word) }) {
		tb.Fatalf("got %v; want an error that wraps %v and says %q", err, kind, words)
	}
}
