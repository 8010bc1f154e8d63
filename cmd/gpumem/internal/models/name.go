package models

import (
	"fmt"
	"os"
	"regexp"
	"strings"
)

// A name has no slash or colon, so that the start of a path or URL with an "=" in it seldom passes for one.
var namePattern = regexp.MustCompile(`^[\pL\pN_][\pL\pM\pN_.-]{0,127}$`)

// CheckName refuses what cannot be the name of a served model.
func CheckName(name string) error {
	if !namePattern.MatchString(name) {
		return fmt.Errorf(`%.200q cannot name a model; use 1 to 128 letters, digits, "_", "." and "-", and start with none of the last two`, name)
	}
	return nil
}

// nameAndURL matches NAME=URL, whatever the name, but not a URL that has another in its query.
var nameAndURL = regexp.MustCompile(`^([^=?]*)=[a-zA-Z][a-zA-Z0-9+.-]+:/`)

// CheckArgument refuses NAME=URL with a bad name, which [SplitArgument] would take for a path.
func CheckArgument(argument string) error {
	parts := nameAndURL.FindStringSubmatch(argument)
	if _, err := os.Lstat(argument); err == nil || parts == nil || strings.Contains(parts[1], "://") {
		return nil
	}
	return CheckName(parts[1])
}

// SplitArgument reads NAME=PATH or PATH, for which the name is "". An argument that names a file is always a PATH.
func SplitArgument(argument string) (name, path string) {
	name, path, found := strings.Cut(argument, "=")
	if _, err := os.Lstat(argument); err == nil || !found || CheckName(name) != nil {
		return "", argument
	}
	return name, path
}
