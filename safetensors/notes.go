package safetensors

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"
)

// Notes says, in lines for people to read, why the model may not be all that its path stands for: it is one shard or an
// adapter, its index is stale or absent, or its folder has weights that were left out. Usually there are none.
func (m *Model) Notes() []string {
	if m == nil {
		return nil
	}
	return slices.Clone(m.notes)
}

func (m *Model) note(format string, args ...any) {
	m.notes = append(m.notes, fmt.Sprintf(format, args...))
}

// noteName covers the files whose names show that they are no whole model, though not where the rest is.
func (m *Model) noteName(file fileName) {
	if file.role == wholeRole && countPattern.MatchString(file.name) {
		m.note("the name %s counts several files, so this may be only part of a model", quote(file.name))
	}
	if file.stem == adapterStem {
		m.note("%s is an adapter, without the weights of its base model", quote(file.name))
	}
}

func (m *Model) noteShard(f *folder, file fileName) {
	var index string
	if i := slices.IndexFunc(f.sources, func(s source) bool { return s.isIndex() && s.sameModel(file) }); i >= 0 {
		index = "; the model's index is " + quote(f.sources[i].name)
	}
	m.note("%s is one shard, so only part of a model%s", quote(file.name), index)
}

// noteFewShards is no error, because published models do skip numbers.
func (m *Model) noteFewShards(files []string) {
	for _, name := range files {
		if file, _ := parseFileName(filepath.Base(name)); file.total > len(files) {
			m.note("the index names only %d of the %d shards that the name %s counts", len(files), file.total, quote(name))
			return
		}
	}
}

// noteLeftOut lists the folder's weights that the model does not have, but for its own other variants.
func (m *Model) noteLeftOut(f *folder, chosen source) {
	used := map[string]bool{}
	for _, s := range m.shards {
		used[s.path] = true
	}
	var left []string
	for _, s := range f.sources {
		numbered := s.variant != "" && strings.Trim(s.variant, "0123456789") == "" // model.2.safetensors is more likely a part.
		if s.isIndex() || s.stem == chosen.stem && s.variant != chosen.variant && isStandardStem(s.stem) && !numbered {
			continue
		}
		names := slices.DeleteFunc(s.names(), func(name string) bool { return used[inFolder(f.path, name)] })
		if len(names) > 0 && s.role == wholeRole && chosen.isIndex() && s.sameModel(chosen.fileName) {
			m.note("the index %s is followed, and %s is left out; if the index is stale, give the path of that file", quote(chosen.name), quote(s.name))
		} else {
			left = append(left, names...)
		}
	}
	// Beside a model of a standard name, other formats are copies of it. Beside another file, they may be the model.
	if !isStandardStem(chosen.stem) || chosen.stem == adapterStem {
		left = append(left, f.others...)
	}
	if len(left) > 0 {
		m.note("the folder has weights that are left out: %s", listSome(left))
	}
	below, _ := f.below(1)
	below = slices.DeleteFunc(below, func(name string) bool {
		return slices.ContainsFunc(m.shards, func(s *shard) bool { return filepath.Dir(s.path) == filepath.Join(f.path, name) })
	})
	if len(below) > 0 {
		m.note("the models in folders below are left out: %s", listMany(below))
	}
}
