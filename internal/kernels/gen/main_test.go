package main

import (
	"os"
	"path/filepath"
	"testing"
)

func TestCheckedInPTXMatchesItsSource(t *testing.T) {
	sources, _ := filepath.Glob("../*.cu")
	images, _ := filepath.Glob("../*.ptx")
	if len(sources) == 0 || len(images) != len(sources) {
		t.Errorf("the sources are %v and the PTX files %v", sources, images)
	}
	for _, source := range sources {
		if _, current, err := check(source); err != nil || !current {
			t.Errorf("%s is out of date (%v); run go generate", output(source), err)
		}
	}
}

func TestEditsMakePTXStale(t *testing.T) {
	for _, edited := range []string{"a.cu", "shared.cuh"} {
		t.Chdir(t.TempDir())
		write := func(path, text string) {
			if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
				t.Fatal(err)
			}
		}
		write("a.cu", "one\n")
		header, _, _ := check("a.cu")
		write("a.ptx", header)
		write("a.cu", "one\r\n")
		_, before, _ := check("a.cu")
		write(edited, "two\n")
		if _, after, _ := check("a.cu"); !before || after {
			t.Errorf("current before editing %s: %t; after: %t", edited, before, after)
		}
	}
}
