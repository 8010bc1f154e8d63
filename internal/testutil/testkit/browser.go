package testkit

import (
	"bytes"
	"context"
	"image"
	"image/png"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"
)

// View is what the browser made of a page.
type View struct {
	DOM     string
	Picture image.Image
	// Console is what the page logged, which includes each breach of its Content-Security-Policy.
	Console []string
}

// Browse loads a loopback or file URL in a headless window of 1200 by 1500 pixels. It skips the test if chromium
// is not on the PATH.
func Browse(tb testing.TB, url string, dark bool) View {
	tb.Helper()
	if testing.Short() {
		tb.Skip("-short starts no browser")
	}
	chromium, err := exec.LookPath("chromium")
	if err != nil {
		tb.Skipf("this test needs Chromium: %v", err)
	}
	folder := tb.TempDir()
	picture := filepath.Join(folder, "page.png")
	scheme := map[bool]string{true: "0", false: "1"}[dark]
	args := []string{
		"--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking",
		"--disable-component-update", "--disable-sync", "--user-data-dir=" + filepath.Join(folder, "profile"),
		"--enable-logging=stderr", "--window-size=1200,1500", "--blink-settings=preferredColorScheme=" + scheme,
		"--dump-dom", "--screenshot=" + picture,
	}
	if os.Geteuid() == 0 {
		args = append(args, "--no-sandbox") // it does not start as root otherwise
	}
	ctx, cancel := context.WithTimeout(tb.Context(), 2*time.Minute)
	defer cancel()
	var log strings.Builder
	browser := exec.CommandContext(ctx, chromium, append(args, url)...)
	browser.Stderr, browser.WaitDelay = &log, 10*time.Second
	dom, err := browser.Output()
	if err != nil {
		tb.Fatalf("chromium: %v\n%s", err, &log)
	}
	view := View{DOM: string(dom)}
	encoded, err := os.ReadFile(picture)
	if err == nil {
		view.Picture, err = png.Decode(bytes.NewReader(encoded))
	}
	if err != nil {
		tb.Fatal(err)
	}
	for line := range strings.Lines(log.String()) {
		if strings.Contains(line, ":CONSOLE") {
			view.Console = append(view.Console, line)
		}
	}
	return view
}

// Pixels counts those of a colour, given as 0xRRGGBB.
func (v View) Pixels(colour uint32) (count int) {
	for y := range v.Picture.Bounds().Dy() {
		for x := range v.Picture.Bounds().Dx() {
			if r, g, b, _ := v.Picture.At(x, y).RGBA(); r>>8<<16|g>>8<<8|b>>8 == colour {
				count++
			}
		}
	}
	return count
}
