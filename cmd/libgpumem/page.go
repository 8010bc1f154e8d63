//go:build linux && cgo

package main

// #include "internal.h"
import "C"

import (
	"fmt"
	"net"
	"net/http"
	"time"

	"github.com/gpumem/gpumem/observe"
)

//export gpumem_go_device_serve_page
func gpumem_go_device_serve_page(handle C.gpumem_device, address *C.const_char, url **C.const_char) C.gpumem_status {
	return devices.with(handle, func(d *device) error {
		// To net.Listen, an empty address means every interface.
		if textOf(address) == "" {
			return invalid(`the page's address is empty; give one such as "127.0.0.1:6060"`)
		}
		listener, err := net.Listen("tcp", textOf(address))
		if err != nil {
			return fmt.Errorf("serve the memory page: %w", err)
		}
		history, err := observe.StartHistory(d.public, observe.HistoryConfig{NoStacks: true})
		if err != nil {
			listener.Close()
			return err
		}
		page := observe.NewHandler(d.public, observe.HandlerConfig{History: history})
		server := &http.Server{ReadHeaderTimeout: 10 * time.Second, Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			completeFrees()
			page.ServeHTTP(w, r)
		})}
		go server.Serve(listener) //nolint:errcheck // It ends only with the process.
		if url != nil {
			*url = C.CString("http://" + listener.Addr().String() + "/")
		}
		return nil
	})
}
