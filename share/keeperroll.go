package share

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"time"

	"github.com/gpumem/gpumem/internal/core"
	"github.com/gpumem/gpumem/internal/sys/unixsock"
	"github.com/gpumem/gpumem/share/internal/ledger"
)

const (
	// maxRollEntries leaves as many for what clients map as for members.
	maxRollEntries = 2 * maxMembers
	// maxRoll fits them even if every byte of their names and tokens is escaped, and 100,000 clients.
	maxRoll = maxRollEntries*2560 + 100_000*48
)

// roll is the file that tells the next keeper how much to keep back for members that have not reported yet, as a stopped one
// cannot. It need not reach the disk, since no member outlives the machine.
type roll struct {
	path    string
	stale   bool // it lists too much
	failing bool
}

type rollEntry struct {
	Token string `json:"token"`
	Name  string `json:"name"`
	PID   int    `json:"pid"`
	Birth string `json:"birth"`
	Bytes int    `json:"bytes"`
	// Clients is set in place of a token and a process, for shared memory.
	Clients []clientProcess `json:"clients,omitempty"`
}

// readRoll enters the last keeper's members as lost.
func (k *keeper) readRoll(now time.Time) {
	entries, err := k.roll.read()
	if err != nil {
		k.log.Warn("could not read the list of the last keeper's members", "file", k.roll.path, "error", err)
	}
	k.roll.stale = err != nil || len(entries) > 0
	for _, e := range entries {
		a := &account{
			Member: ledger.Member{Held: e.Bytes, Lost: true}, token: e.Token, name: e.Name, pid: e.PID, birth: e.Birth,
			process: unixsock.FindProcess(e.PID, e.Birth), absentAt: now, clients: e.Clients,
		}
		ended := e.Birth != "" && a.process == nil
		if len(a.clients) > 0 {
			ended = !a.keepsClient()
			k.ledger.SetLingering(&a.Member, true)
		}
		if !ended && e.Bytes > 0 && e.Bytes <= core.MaxSize && checkMemberName(e.Name) == nil && k.add(a, now) == nil {
			k.note(slog.LevelInfo, "keeping a share for a member of the last keeper", a)
		}
	}
}

// updateRoll lists a want before it is met, so that a wake writes the file once and not for each piece.
func (k *keeper) updateRoll() {
	for _, a := range k.accounts {
		if !a.local && a.Held > a.rollBytes {
			a.rollBytes, k.roll.stale = k.mayComeToHold(a), true
		}
	}
	if !k.roll.stale {
		return
	}
	var entries []rollEntry
	for _, a := range k.accounts {
		if a.rollBytes > 0 {
			entries = append(entries, rollEntry{a.token, a.name, a.pid, a.birth, a.rollBytes, a.clients})
		}
	}
	err := k.roll.write(append(entries, k.mappedEntries()...))
	if err != nil && !k.roll.failing {
		k.log.Warn("could not list the members; the next keeper will not wait for a stopped one", "file", k.roll.path, "error", err)
	}
	k.roll.stale, k.roll.failing = false, err != nil
}

func (k *keeper) mayComeToHold(a *account) int {
	_, wanted := a.Waiting()
	return max(a.Held, min(wanted, k.bytes))
}

// tightenRoll drops what members have returned. Leaving that to the timer keeps the file off the path of a sleep.
func (k *keeper) tightenRoll() {
	k.tightenMapped()
	for _, a := range k.accounts {
		if bytes := k.mayComeToHold(a); bytes < a.rollBytes {
			a.rollBytes, k.roll.stale = bytes, true
		}
	}
}

// closeRoll lists exactly what is held, since nothing more is granted once the keeper's life has ended. Only now does it add the
// server's own members, which would not have outlived a kill. Call it while the socket still keeps the next server out. A nil keeper
// has no roll.
func (k *keeper) closeRoll() {
	if k == nil {
		return
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	for _, a := range k.accounts {
		if a.rollBytes != a.Held {
			a.rollBytes, k.roll.stale = a.Held, true
		}
	}
	k.tightenMapped()
	k.updateRoll()
}

func (r *roll) read() (entries []rollEntry, err error) {
	file, err := openOwnFile(r.path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	defer file.Close()
	if err := json.NewDecoder(io.LimitReader(file, maxRoll)).Decode(&entries); err != nil {
		return nil, err
	}
	if len(entries) > maxRollEntries {
		return nil, fmt.Errorf("it has %d entries, and may have %d", len(entries), maxRollEntries)
	}
	return entries, nil
}

// write replaces the file as a whole, or removes it if there are no entries.
func (r *roll) write(entries []rollEntry) error {
	if len(entries) == 0 {
		if err := os.Remove(r.path); !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		return nil
	}
	file, err := os.CreateTemp(filepath.Dir(r.path), ".members-")
	if err != nil {
		return err
	}
	if err = cmp.Or(json.NewEncoder(file).Encode(entries), file.Close()); err == nil {
		err = os.Rename(file.Name(), r.path)
	}
	if err != nil {
		os.Remove(file.Name())
	}
	return err
}
