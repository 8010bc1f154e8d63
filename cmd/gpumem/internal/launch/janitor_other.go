//go:build !unix

package launch

import "os"

// janitor has no process groups to look after here.
type janitor struct{}

func startJanitor(string) *janitor  { return nil }
func (*janitor) watch(*os.Process)  {}
func (*janitor) forget(*os.Process) {}
func (*janitor) dismiss()           {}
