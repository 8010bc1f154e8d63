package safetensors

import (
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"strings"

	"github.com/gpumem/gpumem/internal/format/display"
	"github.com/gpumem/gpumem/internal/sys/callargs"
)

// OpenOption is a setting of [OpenWith] and [OpenFS].
type OpenOption func(*openSettings)

type openSettings struct{ variant string }

// WithVariant chooses the files of a folder that have a variant in their names, as model.fp16.safetensors has "fp16".
// It is an error if there are none, or if the path is that of a file without it. "" asks for no variant.
func WithVariant(variant string) OpenOption { return func(s *openSettings) { s.variant = variant } }

// Open reads the headers of a .safetensors file, of the shards that a .json index names, or of the model in a folder.
// In a folder it takes the files with no variant in their names, or else the only variant. It reads no tensor data.
// [Model.Notes] says if the result may not be the whole model. Close the model when its loads are done.
//
// The error for a missing file wraps [os.ErrNotExist]. That for a bad one wraps [ErrMalformed], and also
// [io.ErrUnexpectedEOF] if it is cut short.
func Open(path string) (*Model, error) { return OpenWith(path) }

// OpenWith is [Open] with options.
func OpenWith(path string, opts ...OpenOption) (*Model, error) {
	return openModel(&Model{name: printable(display.WithoutSecrets(path))}, path, opts)
}

// OpenFS is [OpenWith] for a file, an index or a folder in fsys, whose top is ".". In a folder that cannot be listed, it
// tries the names that Hugging Face's libraries write. If fsys has a String method, errors show that before the name.
//
// Several goroutines use fsys at once. A file is read with ReadAt if it has that, else with Seek, and else in one pass
// from its start. Those of package httpfs are read in long ranges.
func OpenFS(fsys fs.FS, name string, opts ...OpenOption) (*Model, error) {
	switch {
	case fsys == nil:
		return nil, errors.New("gpumem: open safetensors: the file system is nil")
	case !fs.ValidPath(name):
		return nil, fmt.Errorf(`gpumem: open %s: %w: a name in an fs.FS has no slash at either end and no "..", and the top is "."`, quote(name), fs.ErrInvalid)
	}
	m := &Model{name: printable(name), store: store{fsys}}
	if name == "." {
		name = ""
	}
	if named, ok := fsys.(fmt.Stringer); ok {
		folder := named.String()
		if !strings.HasSuffix(folder, "/") && !strings.HasSuffix(strings.ToUpper(folder), "%2F") { // A URL may escape its slash.
			folder += "/"
		}
		m.name = printable(folder + name)
	}
	return openModel(m, name, opts)
}

func openModel(m *Model, path string, opts []OpenOption) (*Model, error) {
	if err := m.open(path, callargs.Apply(openSettings{}, opts).variant); err != nil {
		m.files.close()
		return nil, fmt.Errorf("gpumem: open %s: %w", m.name, err)
	}
	return m, nil
}

func (m *Model) open(path, variant string) error {
	info, err := m.store.stat(path)
	if err != nil {
		return err
	}
	if !info.IsDir() {
		return m.openNamed(path, variant)
	}
	f, err := m.store.readFolder(path)
	if err != nil && m.store.fsys != nil {
		f, err = m.store.probeFolder(path, variant)
	}
	if err != nil {
		return err
	}
	chosen, err := f.choose(variant)
	if err != nil {
		return err
	}
	err = m.openSource(f, chosen)
	if missing, ok := errors.AsType[*missingShardError](err); ok {
		if whole, ok := f.replacement(chosen, missing); ok {
			m.note("the index %s is stale: its shards are gone, and %s has all of its tensors and is read instead", quote(chosen.name), quote(whole.name))
			chosen, err = whole, m.openSource(f, whole)
		} else {
			missing.advice = f.adviseOn(chosen.fileName, missing)
		}
	}
	if err != nil {
		if chosen.role == shardRole {
			return err // It names its shard.
		}
		return fmt.Errorf("%s: %w", printable(chosen.name), err)
	}
	m.noteName(chosen.fileName)
	m.noteLeftOut(f, chosen)
	return nil
}

// openNamed opens the very file that the user named, whatever lies beside it.
func (m *Model) openNamed(path, variant string) error {
	dir, name := filepath.Split(path)
	file, _ := parseFileName(name)
	if variant != "" && file.variant != variant {
		return fmt.Errorf("its name does not have the variant %s; ask for no variant, or give a folder to choose in", quote(variant))
	}
	// The listing only improves messages, so a folder that cannot be listed is no error.
	err := m.openFile(path)
	if missing, ok := errors.AsType[*missingShardError](err); ok {
		f, _ := m.store.readFolder(dir)
		missing.advice = f.adviseOn(file, missing)
	}
	if file.isPart() {
		f, _ := m.store.readFolder(dir)
		m.noteShard(f, file)
	}
	m.noteName(file)
	return err
}

func (m *Model) openSource(f *folder, s source) error {
	if s.role == shardRole {
		return m.openSeries(f.path, s)
	}
	return m.openFile(inFolder(f.path, s.name))
}

func (m *Model) openFile(path string) (err error) {
	if hasSuffix(path, ".json") {
		return m.openIndex(path)
	}
	s, entries, err := m.openShard(path, 0)
	m.shards, m.entries = []*shard{s}, entries
	return err
}
