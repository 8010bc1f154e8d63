package main

import (
	"strings"
	"testing"
)

func TestReplayOfACutLog(t *testing.T) {
	log := writeTrace(t, "Thread,Time,Action,Pointer,Size,Stream\n"+
		"7,10:00:01.000100,allocate,0x1000,4096,0x55d0\n"+
		"7,10:00:01.000200,allocate,0x2000,8192,0x55d0\n"+
		"7,10:00:01.000300,allocate,0x4000,8192,0x55")
	for _, flag := range []string{"--verify", "--fit"} {
		got := callJSON[replayReport](t, "replay", flag, log)
		if got.Events != 2 || got.PeakLiveBytes != 12288 || got.Streams != 1 || !strings.Contains(strings.Join(got.Notes, " "), "cut off in line 4") {
			t.Errorf("%s: got %+v", flag, got)
		}
	}
}
