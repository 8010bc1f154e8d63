package observe_test

import (
	"fmt"
	"log"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/observe"
)

func ExampleStartProfile() {
	dev, err := gpumem.Open("host")
	if err != nil {
		log.Fatal(err)
	}
	profile, err := observe.StartProfile(dev, observe.ProfileConfig{})
	if err != nil {
		log.Fatal(err)
	}
	// With http.Handle("/debug/pprof/gpumem", profile), go tool pprof can open that URL.

	if _, err := dev.Allocator(gpumem.Host).Alloc(nil, 1<<20); err != nil {
		log.Fatal(err)
	}
	fmt.Println(profile.Sites()[0].InUseBytes)
	log.Print(dev.Close()) // reports the leak, and the line above that made it
	// Output:
	// 1048576
}
