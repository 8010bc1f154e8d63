package wholefile

import (
	"errors"
	"io"
	"os"
	"path/filepath"
	"testing"
)

func TestOnlyAFinishedWriteReplacesTheFile(t *testing.T) {
	for want, failure := range map[string]error{"old": io.ErrShortWrite, "new": nil} {
		folder := t.TempDir()
		path := filepath.Join(folder, "file")
		if err := os.WriteFile(path, []byte("old"), 0o600); err != nil {
			t.Fatal(err)
		}
		err := Writer{Program: "test"}.Write(t.Context(), path, func(w io.Writer) error {
			_, _ = io.WriteString(w, "new")
			return failure
		})
		content, _ := os.ReadFile(path)
		files, _ := os.ReadDir(folder)
		if !errors.Is(err, failure) || string(content) != want || len(files) != 1 {
			t.Errorf("got %v, %q and %v; want %v and %q", err, content, files, failure, want)
		}
	}
}
