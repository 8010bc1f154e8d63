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
	usualFile   = "model.safetensors"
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
	case slices.Contains(indexes, usualFile+indexSuffix):
		return usualFile + indexSuffix, nil
	case len(indexes) == 1:
		return indexes[0], nil
	case len(indexes) > 1:
		return "", fmt.Errorf("the folder has several indexes (%s); give the path of one", some(indexes))
	case slices.Contains(files, usualFile):
		return usualFile, nil
	case slices.ContainsFunc(files, shardName.MatchString):
		return "", fmt.Errorf("the folder has shards (%s) but no %s; download it too", some(files), usualFile+indexSuffix)
	case len(files) == 1:
		return files[0], nil
	case len(files) > 1:
		return "", fmt.Errorf("the folder has several files (%s) and no index; give the path of one", some(files))
	case len(others) > 0:
		return "", fmt.Errorf("the folder has no .safetensors file, only other formats (%s); %s", some(others), convert)
	case len(folders) > 0:
		return "", fmt.Errorf("the folder has no .safetensors file; if the model is in a folder below (%s), give that one", some(folders))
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
