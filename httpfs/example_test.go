package httpfs_test

import (
	"context"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"
	"os"

	"github.com/gpumem/gpumem/httpfs"
	"github.com/gpumem/gpumem/safetensors"
)

func Example() {
	server := httptest.NewServer(http.FileServer(http.Dir("../safetensors/testdata")))
	defer server.Close()

	fsys, name, err := httpfs.New(context.Background(), server.URL+"/sharded/", httpfs.WithToken(os.Getenv("MODEL_TOKEN")))
	if err != nil {
		log.Print(err)
		return
	}
	defer fsys.Close()
	model, err := safetensors.OpenFS(fsys, name)
	if err != nil {
		log.Print(err)
		return
	}
	defer model.Close()
	fmt.Println(model.Size(), "bytes")
	// Output: 288 bytes
}
