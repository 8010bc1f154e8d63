package main

import (
	"regexp"
	"runtime/debug"
	"strings"
)

// release is the version of this source. scripts/release reads it here, and python/pyproject.toml repeats it.
const release = "0.2.0"

// archived is set by scripts/release, which builds without version control's stamps.
var archived string

// pseudoVersion is the end of the version that Go gives to a commit without a tag.
var pseudoVersion = regexp.MustCompile(`\d{14}-([0-9a-f]{12})$`)

func version() string {
	if archived != "" {
		return archived
	}
	if build, ok := debug.ReadBuildInfo(); ok {
		return describeVersion(build.Main.Version)
	}
	return describeVersion("")
}

// describeVersion gives a bare version only to a tagged commit with no changes. Other builds say what they are
// after a plus sign.
func describeVersion(module string) string {
	module, modified := strings.CutSuffix(module, "+dirty")
	version, tagged := strings.CutPrefix(module, "v")
	if !tagged {
		return release + "+unknown"
	}
	var notes []string
	if commit := pseudoVersion.FindStringSubmatch(version); commit != nil {
		version, notes = release, commit[1:]
	}
	if modified {
		notes = append(notes, "modified")
	}
	if notes == nil {
		return version
	}
	return version + "+" + strings.Join(notes, ".")
}
