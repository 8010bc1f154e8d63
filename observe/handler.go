package observe

import (
	"bytes"
	"fmt"
	"io"
	"net/http"
	"slices"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/diag/report"
	"github.com/gpumem/gpumem/share"
)

// HandlerConfig holds the settings of [NewHandler]. With neither source the page has the totals and the map alone.
type HandlerConfig struct {
	// Profile gives the call sites, and the profile to download. It was started on the handler's device.
	Profile *Profile
	// History gives the chart over time, the sizes, and the snapshot and the log to download. Without a Profile it also
	// gives the call sites. It was started on the handler's device.
	History *History
	// Server adds its models, and the members of its budget.
	Server *share.Server

	_ [0]func()
}

type handler struct {
	dev *gpumem.Device
	HandlerConfig
}

// A download is a file that the page links to.
type download struct {
	name, label, file string
	needs             string // the field of HandlerConfig
	available         bool
	write             func(io.Writer) error
}

// NewHandler serves a page of dev's memory as it is at each request. It ignores the request's path, so it can be mounted
// anywhere. The queries ?download=profile, ?download=snapshot and ?download=log give those files.
//
// The page shows addresses and source paths and asks for no password: serve it as you would net/http/pprof.
func NewHandler(dev *gpumem.Device, config HandlerConfig) http.Handler {
	return &handler{dev: dev, HandlerConfig: config}
}

func (h *handler) downloads() []download {
	writeProfile := func(w io.Writer) error {
		_, err := h.Profile.WriteTo(w)
		return err
	}
	return []download{
		{"profile", "pprof profile", "gpumem.pb.gz", "Profile", h.Profile != nil, writeProfile},
		{"snapshot", "PyTorch snapshot", "gpumem.pickle", "History", h.History != nil, h.History.WriteSnapshot},
		{"log", "RMM log", "gpumem.csv", "History", h.History != nil, h.History.WriteLog},
	}
}

func (h *handler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("Content-Security-Policy", report.Policy()+"; frame-ancestors 'none'")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	w.Header().Set("Cache-Control", "no-store")
	name, downloads := r.URL.Query().Get("download"), h.downloads()
	switch at := slices.IndexFunc(downloads, func(d download) bool { return d.name == name }); {
	case r.Method != http.MethodGet && r.Method != http.MethodHead:
		w.Header().Set("Allow", "GET, HEAD")
		http.Error(w, "this page is read-only; use GET", http.StatusMethodNotAllowed)
	case h.dev == nil:
		http.Error(w, "observe: the handler's device is nil", http.StatusInternalServerError)
	case name == "":
		send(w, "text/html; charset=utf-8", "inline", h.page().Write)
	case at < 0:
		http.Error(w, fmt.Sprintf("there is no download %.40q; ask for profile, snapshot or log", name), http.StatusNotFound)
	case !downloads[at].available:
		http.Error(w, fmt.Sprintf("there is no %s; set observe.HandlerConfig.%s", name, downloads[at].needs), http.StatusNotFound)
	default:
		send(w, "application/octet-stream", "attachment; filename="+downloads[at].file, downloads[at].write)
	}
}

// send writes to memory first, so that a failure is an error status and not half a file.
func send(w http.ResponseWriter, contentType, disposition string, write func(io.Writer) error) {
	var body bytes.Buffer
	if err := write(&body); err != nil {
		http.Error(w, err.Error(), http.StatusInternalServerError)
		return
	}
	w.Header().Set("Content-Type", contentType)
	w.Header().Set("Content-Disposition", disposition)
	_, _ = body.WriteTo(w) // a failure means that the client has gone
}
