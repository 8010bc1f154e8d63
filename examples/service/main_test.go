package main

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/testutil/testdev"
)

func TestAnswersABurstUnderItsLimit(t *testing.T) {
	want := testdev.Open(t).Info().Name + " answered 32 requests correctly; %d waited, and the peak was %d of 8 MiB\n"
	got := testdev.Run(t, testdev.Program(t, "examples/service"))
	var waited, peak int
	if _, err := fmt.Sscanf(got.Stdout, want, &waited, &peak); err != nil || got.ExitCode != 0 || peak > 8 {
		t.Errorf("got %+v", got)
	}
}

func TestRequestsWaitOrAreToldWhyNot(t *testing.T) {
	dev := testdev.Open(t)
	pool, err := dev.NewAllocator(gpumem.AllocatorConfig{Limit: limit})
	if err != nil {
		t.Fatal(err)
	}
	all, err := pool.Alloc(testdev.NewStream(t, dev), limit)
	if err != nil {
		t.Fatal(err)
	}
	post := func(timeout time.Duration, body string, length int64, status int) string {
		t.Helper()
		ctx, cancel := context.WithTimeout(t.Context(), timeout)
		defer cancel()
		request, response := httptest.NewRequestWithContext(ctx, http.MethodPost, "/", strings.NewReader(body)), httptest.NewRecorder()
		request.ContentLength = length
		if (service{pool}).ServeHTTP(response, request); response.Code != status {
			t.Errorf("%d bytes gave %d %q, want %d", length, response.Code, response.Body, status)
		}
		return response.Body.String()
	}
	post(patience, "", -1, http.StatusLengthRequired)
	post(patience, "", limit/2+1, http.StatusRequestEntityTooLarge)
	post(10*time.Millisecond, "abc", 3, http.StatusServiceUnavailable)
	time.AfterFunc(20*time.Millisecond, func() { _ = all.Free() })
	if got := post(patience, "abcde", 5, http.StatusOK); got != "cdeab" {
		t.Errorf("got %q", got)
	}
	post(patience, "abc", 5, http.StatusBadRequest)
}
