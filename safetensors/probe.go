package safetensors

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"slices"
)

// probeFolder finds which of the usual names are in a folder that cannot be listed.
func (st store) probeFolder(path, variant string) (*folder, error) {
	names := usualNames(variant)
	listing, refusals := make([]fs.DirEntry, len(names)), make([]error, len(names))
	err := st.forEach(len(names), func(i int) error {
		info, err := st.stat(inFolder(path, names[i]))
		switch {
		case err == nil:
			listing[i] = fs.FileInfoToDirEntry(info)
		case errors.Is(err, fs.ErrPermission): // S3 says so of a missing object, unless the caller may list the bucket.
			refusals[i] = fmt.Errorf("%s: %w", printable(names[i]), err)
		case !errors.Is(err, fs.ErrNotExist):
			return fmt.Errorf("%s: %w", printable(names[i]), err)
		}
		return nil
	})
	if listing = slices.DeleteFunc(listing, func(e fs.DirEntry) bool { return e == nil }); err == nil && len(listing) > 0 {
		return st.folderOf(path, listing), nil
	}
	none := fmt.Sprintf("the folder cannot be listed, and has none of the usual names (%s); give the name of its file or index", listMany(names))
	return nil, cmp.Or(err, cmp.Or(refusals...), error(notExistError(none)))
}

func usualNames(variant string) []string {
	if variant != "" {
		variant = "." + variant
	}
	var names []string
	for _, stem := range []string{transformersStem, diffusersStem} {
		names = append(names, stem+".safetensors.index"+variant+".json", stem+variant+".safetensors")
	}
	if variant != "" {
		names = append(names, diffusersStem+".safetensors"+variant+".index.json")
	}
	return append(names, adapterStem+variant+".safetensors")
}
