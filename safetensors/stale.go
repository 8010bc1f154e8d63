package safetensors

import (
	"fmt"
	"slices"
)

// replacement finds the file that has taken the place of all of an index's shards. Saving a model in one file over its
// sharded form deletes the shards but leaves the index.
func (f *folder) replacement(stale source, missing *missingShardError) (source, bool) {
	if missing.index == nil || missing.absent < missing.total {
		return source{}, false
	}
	rest := only(f.sources, func(s source) bool { return !s.isIndex() && s.sameModel(stale.fileName) })
	if len(rest) != 1 || rest[0].role != wholeRole {
		return source{}, false
	}
	m, ok := f.peek(rest[0])
	for name := range missing.index {
		ok = ok && findEntry(m.entries, name) != nil
	}
	return rest[0], ok
}

// peek reads a source's listing, and keeps no file open.
func (f *folder) peek(s source) (*Model, bool) {
	m := &Model{store: f.store}
	defer m.files.close()
	return m, m.openSource(f, s) == nil
}

// adviseOn says what to do about a model's missing shards, given what else the folder holds.
func (f *folder) adviseOn(model fileName, missing *missingShardError) string {
	advice := missing.download()
	if missing.index != nil {
		if instead := f.explainStale(model, missing.index); instead != "" {
			return fmt.Sprintf("the index may be stale, since the folder has %s. If it is not stale, %s", instead, advice)
		}
	}
	var variants, names []string
	for _, s := range f.sources {
		// An index's own shards are a source too, so a series counts only as another variant.
		variant := s.stem == model.stem && s.variant != model.variant
		if s.name == model.name || !variant && (s.role == shardRole || s.stem == adapterStem || missing.index.names(s.name)) {
			continue
		}
		switch _, whole := f.peek(s); {
		case !whole:
		case variant && s.variant != "":
			variants = append(variants, s.variant)
		case s.role != shardRole:
			names = append(names, s.name)
		}
	}
	if slices.Sort(variants); len(variants) > 0 {
		advice += fmt.Sprintf(". The folder has whole variants (%s); %s", listMany(slices.Compact(variants)), askForVariant)
	}
	if len(names) > 0 {
		advice += fmt.Sprintf(". The folder also has %s, which can be opened by path", listSome(names))
	}
	return advice
}

// explainStale describes files of the index's own model that it does not name, and how to load them.
func (f *folder) explainStale(model fileName, idx index) string {
	rest := only(f.sources, func(s source) bool { return s.sameModel(model) && s.name != model.name })
	if slices.ContainsFunc(rest, source.isIndex) {
		return "" // The files may be those of the index in the other naming.
	}
	for _, s := range rest {
		if slices.ContainsFunc(s.names(), idx.names) {
			continue
		}
		if s.role == wholeRole {
			return quote(s.name) + "; give the path of that file"
		}
		text := fmt.Sprintf("shards that it does not name (%s)", listSome(s.names()))
		if _, whole := f.peek(s); whole && f.choosesWithout(model, s) {
			text += "; remove the index to load those"
		}
		return text
	}
	return ""
}

// choosesWithout reports whether s would be the folder's model if a file were removed.
func (f *folder) choosesWithout(removed fileName, s source) bool {
	after := *f
	after.sources = only(f.sources, func(s source) bool { return s.name != removed.name })
	chosen, err := after.choose(s.variant)
	return err == nil && chosen.name == s.name
}
