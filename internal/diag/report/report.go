// Package report draws memory use as one self-contained HTML page, with no script and nothing to fetch.
// The page's size is bounded whatever goes into it.
package report

import (
	"bufio"
	"crypto/sha256"
	_ "embed"
	"encoding/base64"
	"html/template"
	"io"
	"strconv"
	"strings"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/internal/format/display"
)

// Page is what a report shows. Its strings are text, never markup.
type Page struct {
	Title   string
	Subject string // what kind of report it is
	Device  gpumem.DeviceInfo
	Links   []Link
	Figures []Figure
	Notes   []string

	// These five are left out when they have no content.
	Members  Section[[]Member]
	Models   Section[[]Model]
	Failures Section[[]Failure]
	Accounts Section[[]Account]
	Budgets  Section[[]Budget]

	Timelines Section[[]*Timeline]
	Maps      Section[[]Map]
	Sizes     Section[*Sizes]
	Sites     Section[*Sites]
	// LiveLabel heads the column of the bytes that each site holds.
	LiveLabel string
}

// Section is a part of the page. Its note says what the content covers, or why there is none.
type Section[T any] struct {
	Note    string
	Content T
}

// Link is a download.
type Link struct{ Label, URL string }

// Figure is a headline number.
type Figure struct{ Label, Value, Detail string }

var (
	//go:embed page.html
	pageSource string
	//go:embed page.css
	styleSource string

	// A browser hashes the style with LF line ends, however the file was checked out.
	style = strings.ReplaceAll(styleSource, "\r\n", "\n")

	page = template.Must(template.New("page").Funcs(template.FuncMap{
		"style":  func() template.CSS { return template.CSS(style) },
		"policy": Policy,
		"text":   readable,
		"long":   func(text string) string { return display.Short(text, longText) },
		"bytes":  bytesize.Format,
		"count":  Count,
	}).Parse(pageSource))
)

// longText is the most bytes shown of a text that may be a whole error.
const longText = 1200

// Policy is the page's Content-Security-Policy, which allows its own style sheet and nothing else.
func Policy() string {
	hash := sha256.Sum256([]byte(style))
	return "default-src 'none'; style-src 'sha256-" + base64.StdEncoding.EncodeToString(hash[:]) + "'; base-uri 'none'; form-action 'none'"
}

// Write renders the page.
func (p *Page) Write(w io.Writer) error {
	buffered := bufio.NewWriter(w)
	if err := page.Execute(buffered, p); err != nil {
		return err
	}
	return buffered.Flush()
}

// Count formats n with commas between its thousands.
func Count(n int) string {
	digits := strconv.Itoa(n)
	for at := len(digits) - 3; at > 0 && digits[at-1] != '-'; at -= 3 {
		digits = digits[:at] + "," + digits[at:]
	}
	return digits
}

// readable shortens text, and spells out the characters that would hide or reorder it.
func readable(text string) string {
	const mostBytes = 300
	return display.Short(text, mostBytes)
}

// percent is part of whole as an SVG length.
func percent[T int | float64](part, whole T) string {
	if whole == 0 {
		return "0%"
	}
	return strconv.FormatFloat(100*float64(part)/float64(whole), 'f', 2, 64) + "%"
}

// roundBytes spells a small multiple of a power of two exactly: "2 MiB", "1.125 GiB".
func roundBytes(n int) string {
	size := float64(n)
	for size >= 1024 {
		size /= 1024
	}
	_, unit, _ := strings.Cut(bytesize.Format(n), " ")
	return strconv.FormatFloat(size, 'g', 5, 64) + " " + unit
}

// A tick is a labelled place on an axis.
type tick struct{ At, Label string }
