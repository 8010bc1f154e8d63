package nccl

import (
	"fmt"
	"strings"
	"testing"

	"github.com/gpumem/gpumem/internal/testutil/standin"
)

func TestWhoPosesAsAMachine(t *testing.T) {
	for want, cards := range map[string][]rankInfo{
		"map[] false":               {{GPU: "a", Started: true}, {GPU: "b"}},
		"map[0:true 2:true] true":   {{GPU: "a", Process: "0"}, {GPU: "b", Process: "1"}, {GPU: "a", Process: "2"}},
		"map[] true":                {{Process: "0", HostID: "x", Started: true}, {Process: "1", HostID: "y", Started: true}},
		"map[1:true 2:true] true":   {{GPU: "a", Bus: "1 far"}, {GPU: "b", Bus: "1 near", Process: "1"}, {GPU: "c", Bus: "1 near", Process: "2"}},
		"NCCL started before":       {{Process: "0", Started: true}, {Process: "1"}},
		"are goroutines on one GPU": {{}, {}},
	} {
		if got := fmt.Sprintln(needHostIDs(cards)); !strings.Contains(got, want) {
			t.Errorf("%+v: got %q, want %q", cards, got, want)
		}
	}
}

func TestPosingReachesC(t *testing.T) {
	lib := standin.NewNCCL(t, standin.New(t, standin.Config{}), standin.NCCLConfig{})
	t.Setenv(hostVariable, "")
	t.Setenv("NCCL_IB_DISABLE", "")
	t.Setenv("NCCL_SOCKET_IFNAME", "the user's")
	if err := setSharedGPUEnv(true, true); err != nil {
		t.Fatal(err)
	}
	for name, want := range map[string]string{hostVariable: ownHostID(), "NCCL_IB_DISABLE": "1", "NCCL_SOCKET_IFNAME": "the user's"} {
		if got := lib.Getenv(name); got != want {
			t.Errorf("C sees %s=%q", name, got)
		}
	}
}
