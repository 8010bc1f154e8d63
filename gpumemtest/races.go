package gpumemtest

import (
	"fmt"
	"strings"
	"sync"

	"github.com/gpumem/gpumem/internal/diag/callsite"
	"github.com/gpumem/gpumem/internal/diag/streamrace"
)

// races keeps one race for each pair of call stacks until the test ends, since work may be queued on any goroutine.
type races struct {
	mu    sync.Mutex
	seen  map[[4]string]struct{}
	first []streamrace.Race
}

func newRaces() *races { return &races{seen: map[[4]string]struct{}{}} }

func (r *races) add(race streamrace.Race) {
	a, b := race.Earlier, race.Later
	key := [4]string{callsite.Key(a.Stack), callsite.Key(a.Launched), callsite.Key(b.Stack), callsite.Key(b.Launched)}
	mirrored := [4]string{key[2], key[3], key[0], key[1]}
	r.mu.Lock()
	defer r.mu.Unlock()
	_, seen := r.seen[key]
	if _, seenMirrored := r.seen[mirrored]; seen || seenMirrored {
		return
	}
	r.seen[key] = struct{}{}
	if len(r.first) < mostReports {
		r.first = append(r.first, race)
	}
}

func (r *races) reports() (reports []string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, race := range r.first {
		reports = append(reports, formatRace(race))
	}
	return append(reports, leftOut(len(r.seen), "races")...)
}

func formatRace(race streamrace.Race) string {
	memory := "wrapped memory"
	if race.Allocated != nil {
		memory = "the buffer allocated at " + callsite.Describe(callsite.Frames(race.Allocated))
	}
	return strings.Join([]string{
		fmt.Sprintf("gpumemtest: stream race on bytes [%d:%d] of %s", race.Shared.Start, race.Shared.End, memory),
		formatSide(race.Earlier, "the stream"),
		formatSide(race.Later, "another stream,"),
		"Record an event after the first and Wait for it before the second, or Sync between them." + adviceOnRun(race),
	}, "\n")
}

func formatSide(side streamrace.Side, stream string) string {
	verb := "Read"
	if side.Write {
		verb = "Written"
	}
	text := fmt.Sprintf("%s by %s on %s made at %s:%s", verb, side.Operation, stream,
		callsite.Describe(callsite.Frames(side.StreamMade)), formatStack(side.Stack))
	if side.Launched != nil {
		text += "\n  in a graph launched at:" + formatStack(side.Launched)
	}
	return text
}

func adviceOnRun(race streamrace.Race) string {
	for _, side := range [...]streamrace.Side{race.Earlier, race.Later} {
		if side.Operation == "Run" && side.Write {
			return " If Run only reads the buffer, give it AsReadOnly()."
		}
	}
	return ""
}
