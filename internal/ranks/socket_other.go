//go:build !linux

package ranks

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
)

var errNoSockets = fmt.Errorf("passing descriptors needs Linux: %w", errors.ErrUnsupported)

func thisNode() string {
	name, _ := os.Hostname()
	return name
}

// listen gives no listener, so all ranks are reached through the store.
func listen(member) (*net.UnixListener, error) { return nil, nil }

func dial(context.Context, member) (*net.UnixConn, error) { return nil, errNoSockets }
func checkUser(*net.UnixConn) error                       { return errNoSockets }
func writeFrame(*net.UnixConn, frame) error               { return errNoSockets }
func readFrame(*net.UnixConn) (frame, error)              { return frame{}, errNoSockets }
func isHungUp(error) bool                                 { return false }
func duplicate(int) (int, error)                          { return 0, errNoSockets }

// CloseDescriptors has nothing to close, since none can be gathered.
func CloseDescriptors(...[]int) {}
