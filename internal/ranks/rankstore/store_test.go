package rankstore

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"time"
)

func TestStores(t *testing.T) {
	for _, s := range []Store{new(Memory), Folder(t.TempDir())} {
		for _, value := range []string{"first", ""} {
			err := s.Set(t.Context(), "a/../key", []byte(value))
			if got, found, getErr := s.Get(t.Context(), "a/../key"); err != nil || getErr != nil || !found || string(got) != value {
				t.Errorf("%T: got %q, %v, %v, %v", s, got, found, err, getErr)
			}
		}
		err := errors.Join(s.Delete(t.Context(), "a/../key"), s.Delete(t.Context(), "a/../key"))
		if _, found, getErr := s.Get(t.Context(), "a/../key"); err != nil || getErr != nil || found {
			t.Errorf("%T: got %v, %v, %v", s, found, err, getErr)
		}
	}
}

func TestAPrivateFolderMustBePrivate(t *testing.T) {
	if runtime.GOOS == "windows" {
		t.Skip("folders have no modes")
	}
	t.Setenv("TMPDIR", t.TempDir())
	if _, err := OpenPrivateFolder(); err != nil {
		t.Fatal(err)
	}
	_ = os.Chmod(filepath.Join(os.TempDir(), fmt.Sprint("gpumem-ranks-", os.Getuid())), 0o777)
	if _, err := OpenPrivateFolder(); err == nil {
		t.Error("a folder that all can write was accepted")
	}
}

func TestAServerThatIsNotTorchruns(t *testing.T) {
	for reply, want := range map[string]string{"": "deadline exceeded", "HTTP/1.1 400 Bad Request\r\n": "not such a store"} {
		listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
		if err != nil {
			t.Fatal(err)
		}
		go func() {
			if conn, err := listener.Accept(); err == nil {
				_, _ = io.WriteString(conn, reply)
				_, _ = io.Copy(io.Discard, conn)
				conn.Close()
			}
		}()
		ctx, cancel := context.WithTimeout(t.Context(), 500*time.Millisecond)
		_, _, err = NewTorch(listener.Addr().String()).Get(ctx, "key")
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
		cancel()
		listener.Close()
	}
}
