package safetensors

import (
	"errors"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"
)

const (
	defaultFile = "model.safetensors"
	indexSuffix = ".index.json"
)

var (
	shardName    = regexp.MustCompile(`-\d+-of-0*([2-9]|[1-9]\d+)\.safetensors$`)
	otherWeights = regexp.MustCompile(`(?i)\.(gguf|bin|pt|pth|ckpt|onnx|h5|npz|npy|msgpack)$`)
)

// chooseInFolder gives the name of the index or the file that is a folder's model. It never guesses among several.
func chooseInFolder(folder string) (string, error) {
	listing, err := os.ReadDir(folder)
	if err != nil {
		return "", withoutPath(err)
	}
	var indexes, files, others, folders []string
	for _, item := range listing {
		switch name := item.Name(); {
		case strings.HasPrefix(name, "."): // such as the "._" twins that macOS leaves
		case item.IsDir():
			folders = append(folders, name)
		case hasSuffix(name, ".safetensors"+indexSuffix):
			indexes = append(indexes, name)
		case hasSuffix(name, ".safetensors"):
			files = append(files, name)
		case otherWeights.MatchString(name):
			others = append(others, name)
		}
	}
	switch {
	case slices.Contains(indexes, defaultFile+indexSuffix):
		return defaultFile + indexSuffix, nil
	case len(indexes) == 1:
		return indexes[0], nil
	case len(indexes) > 1:
		return "", fmt.Errorf("the folder has several indexes (%s); give the path of one", listSome(indexes))
	case slices.Contains(files, defaultFile):
		return defaultFile, nil
	case slices.ContainsFunc(files, shardName.MatchString):
		return "", fmt.Errorf("the folder has shards (%s) but no %s; download it too", listSome(files), defaultFile+indexSuffix)
	case len(files) == 1:
		return files[0], nil
	case len(files) > 1:
		return "", fmt.Errorf("the folder has several files (%s) and no index; give the path of one", listSome(files))
	case len(others) > 0:
		return "", fmt.Errorf("the folder has no .safetensors file, only other formats (%s); %s", listSome(others), convert)
	case len(folders) > 0:
		return "", fmt.Errorf("the folder has no .safetensors file; if the model is in a folder below (%s), give that one", listSome(folders))
	}
	return "", errors.New("the folder has no .safetensors file")
}

func hasSuffix(name, suffix string) bool { return strings.HasSuffix(strings.ToLower(name), suffix) }

// inFolder is filepath.Join without the cleaning, which would change what "link/.." means.
func inFolder(folder, name string) string {
	if folder == "" || os.IsPathSeparator(folder[len(folder)-1]) {
		return folder + name
	}
	return folder + string(os.PathSeparator) + name
}
