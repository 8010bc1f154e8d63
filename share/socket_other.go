//go:build !linux

package share

import (
	"errors"
	"fmt"
	"net"
	"os"
)

func checkPlatform() error {
	return fmt.Errorf("%w: sharing memory between processes needs Linux", errors.ErrUnsupported)
}

// No device has FeatureSharing here, so Listen and Attach fail before they reach these.

func writeWithFiles(*net.UnixConn, []byte, []*os.File) (int, error) { return 0, errors.ErrUnsupported }

func readWithFiles(*net.UnixConn, []byte) (int, []*os.File, bool, error) {
	return 0, nil, false, errors.ErrUnsupported
}

func socketPair() ([]*os.File, error)                          { return nil, errors.ErrUnsupported }
func listenWithMode(string, os.FileMode) (net.Listener, error) { return nil, errors.ErrUnsupported }
func lockFolder(string) (func(), error)                        { return nil, errors.ErrUnsupported }
func openForNaming(string) (*os.File, error)                   { return nil, errors.ErrUnsupported }
func openOwnFile(string) (*os.File, error)                     { return nil, errors.ErrUnsupported }
