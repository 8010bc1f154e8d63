package safetensors

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"slices"
)

// missingShardError says that a model lacks files.
type missingShardError struct {
	first  string
	cause  error
	absent int    // how many are missing
	total  int    // of how many
	index  index  // nil for shards that have none
	advice string // set by whoever knows the rest of the folder
}

func (e *missingShardError) Error() string {
	return fmt.Sprintf("shard %s is missing: %v; %s", printable(e.first), e.cause, cmp.Or(e.advice, e.download()))
}

func (e *missingShardError) Unwrap() error { return e.cause }

func (e *missingShardError) download() string {
	if e.absent > 1 {
		return fmt.Sprintf("download the missing shards (%d of %d)", e.absent, e.total)
	}
	return "download it"
}

// openShards makes one model of files. If some are missing it reads none, and leaves m as it was.
func (m *Model) openShards(folder string, files []string, idx index) error {
	absences := make([]error, len(files))
	err := m.store.forEach(len(files), func(i int) error {
		_, err := m.store.stat(inFolder(folder, files[i]))
		if errors.Is(err, fs.ErrNotExist) {
			absences[i], err = err, nil
		}
		return inShard(files[i], err)
	})
	missing := &missingShardError{total: len(files), index: idx}
	for i, cause := range slices.Backward(absences) {
		if cause != nil {
			missing.first, missing.cause = files[i], cause
			missing.absent++
		}
	}
	switch {
	case err != nil:
		return err
	case missing.absent > 0:
		return missing
	}
	m.shards = make([]*shard, len(files))
	entries := make([][]entry, len(files))
	err = m.store.forEach(len(files), func(i int) (err error) {
		m.shards[i], entries[i], err = m.openShard(inFolder(folder, files[i]), i)
		entries[i] = slices.DeleteFunc(entries[i], func(e entry) bool {
			listedFile, listed := idx[e.name()]
			return listed && listedFile != files[i]
		})
		return inShard(files[i], err)
	})
	if err != nil {
		return err
	}
	m.entries = slices.Concat(entries...)
	slices.SortFunc(m.entries, func(a, b entry) int { return cmp.Or(compareNames(a, b), cmp.Compare(a.origin, b.origin)) })
	return malformed(idx.check(m.entries, files))
}

func inShard(file string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("shard %s: %w", printable(file), err)
}

// openSeries opens shards that have no index, if their numbers show that all are there.
func (m *Model) openSeries(folder string, s source) error {
	// Of the models that count from 0, some end at the total and some before it.
	fromZero := s.number == 0 && (s.total > 1 || len(s.files) > 1)
	if fromZero || s.files[len(s.files)-1].number > s.total {
		return fmt.Errorf("the folder has shards (%s) but no index, and their numbers do not show whether all are there; get the model's index too", listSome(s.names()))
	}
	next := 1
	for _, file := range s.files {
		if file.number == next {
			next++
		}
	}
	if s.number > 0 && next <= s.total {
		return &missingShardError{first: s.sibling(next), cause: fs.ErrNotExist, absent: s.total - len(s.files), total: s.total}
	}
	if s.isPart() {
		m.note("the folder has no index for its shards (%s), so only their numbers show that all are there", listSome(s.names()))
	}
	return m.openShards(folder, s.names(), nil)
}
