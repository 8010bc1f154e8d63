package safetensors

import (
	"io/fs"
	"os"
	"regexp"
	"slices"
	"strings"
)

var (
	otherWeights = regexp.MustCompile(`(?i)\.(gguf|bin|pt|pth|ckpt|onnx|h5|npz|npy|msgpack)$`)
	trainerState = regexp.MustCompile(`^(training_args|optimizer|scheduler|scaler|sampler|rng_state|dl_state_dict)(_\d+)?\.`)
)

// folder is the listing of a folder, sorted into what matters to a model.
type folder struct {
	store   store
	path    string
	sources []source // the preferred forms first
	others  []string // weights in other formats
	folders []string
}

// source is something that can be opened as a model: an index, a whole file, or a series of shards.
type source struct {
	fileName            // of the first file
	files    []fileName // several only for shards, in order
}

func (st store) readFolder(path string) (*folder, error) {
	listing, err := st.list(path)
	return st.folderOf(path, listing), err
}

func (st store) folderOf(path string, listing []fs.DirEntry) *folder {
	f := &folder{store: st, path: path}
	var files []fileName
	for _, item := range listing {
		name := item.Name()
		switch file, ours := parseFileName(name); {
		case strings.HasPrefix(name, "."): // such as the "._" twins that macOS leaves
		case f.isFolder(item):
			f.folders = append(f.folders, name)
		case ours:
			files = append(files, file)
		case otherWeights.MatchString(name) && !trainerState.MatchString(name):
			f.others = append(f.others, name)
		}
	}
	slices.SortFunc(files, compareFileNames)
	for i, file := range files {
		if i == 0 || !file.sameSeries(files[i-1]) {
			f.sources = append(f.sources, source{fileName: file})
		}
		last := &f.sources[len(f.sources)-1]
		last.files = append(last.files, file)
	}
	return f
}

func (f *folder) isFolder(item fs.DirEntry) bool {
	if item.Type()&fs.ModeSymlink == 0 {
		return item.IsDir()
	}
	info, err := f.store.stat(inFolder(f.path, item.Name()))
	return err == nil && info.IsDir()
}

// below finds the folders, at most depth levels down, that hold safetensors, and those that hold only other formats.
func (f *folder) below(depth int) (ours, others []string) {
	left := 1000 // The path may be that of a whole disk.
	for level := f.folders; depth > 0; depth-- {
		level = level[:min(len(level), left)]
		left -= len(level)
		var next []string
		for _, path := range level {
			sub, _ := f.store.readFolder(inFolder(f.path, path)) // One that cannot be read is no place to send the user.
			switch {
			case len(sub.sources) > 0:
				ours = append(ours, path)
			case len(sub.others) > 0:
				others = append(others, path)
			}
			for _, name := range sub.folders {
				next = append(next, inFolder(path, name))
			}
		}
		level = next
	}
	return ours, others
}

func (s source) names() []string {
	names := make([]string, len(s.files))
	for i, file := range s.files {
		names[i] = file.name
	}
	return names
}

// inFolder is filepath.Join without the cleaning, which would change what "link/.." means.
func inFolder(folder, name string) string {
	if folder == "" || os.IsPathSeparator(folder[len(folder)-1]) {
		return folder + name
	}
	return folder + string(os.PathSeparator) + name
}
