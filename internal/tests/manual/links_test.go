package manual

import (
	"fmt"
	"net/url"
	"os"
	"path"
	"path/filepath"
	"slices"
	"testing"

	"github.com/gpumem/gpumem/internal/testutil/manual"
)

func TestLinksResolve(t *testing.T) {
	for _, page := range manual.Pages(t) {
		for _, fault := range checkLinks(t, page) {
			t.Error(fault)
		}
	}
}

func TestTheREADMELinksToEveryPage(t *testing.T) {
	pages := manual.Pages(t)
	for _, page := range pages[1:] {
		if !slices.ContainsFunc(pages[0].Links, func(link manual.Piece) bool { return link.Text == page.Path }) {
			t.Errorf("README.md has no link to %s", page.Path)
		}
	}
}

func TestBadLinksAreFound(t *testing.T) {
	page := manual.Parse("docs/page.md", "# A `b`, c\n[1](#a-b-c) [2](memory.md#kinds) [3](../examples) [4](https://example.com/x)\n"+
		"[5](#a)\n[6](memory.md#sorts)\n![7](gone.png)\n[8](../../outside)\n")
	manual.Expect(t, checkLinks(t, page), "page.md:3: #a:", "page.md:4: memory.md#sorts:", "page.md:5: gone.png:", "page.md:6: ../../outside:")
}

func checkLinks(t *testing.T, page manual.Page) (faults []string) {
	for _, link := range page.Links {
		if err := follow(t, page, link.Text); err != nil {
			faults = append(faults, fmt.Sprintf("%s: %s: %v", link.Place(), link.Text, err))
		}
	}
	return faults
}

func follow(t *testing.T, page manual.Page, destination string) error {
	link, err := url.Parse(destination)
	if err != nil || link.IsAbs() {
		return err
	}
	if link.Path != "" {
		target := path.Join(path.Dir(page.Path), link.Path)
		if !filepath.IsLocal(target) {
			return fmt.Errorf("%s is outside the module", target)
		}
		if _, err := os.Stat(filepath.Join(manual.Root(t), target)); err != nil || link.Fragment == "" {
			return err
		}
		page = manual.Read(t, target)
	}
	if !page.Anchors[link.Fragment] {
		return fmt.Errorf("%s has no such heading", page.Path)
	}
	return nil
}
