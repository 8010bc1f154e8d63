// Package must ends a test at an error from a step that the test is not about.
package must

import "testing"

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
