package main

import (
	"errors"

	"github.com/ebitengine/purego"
)

// bind points each Go function at the C function of its name.
func bind(path string, functions map[string]any) error {
	library, err := open(path)
	if err != nil {
		return err
	}
	for name, function := range functions {
		addr, err := purego.Dlsym(library, name)
		if err != nil {
			return err
		}
		purego.RegisterFunc(function, addr)
	}
	return nil
}

func open(path string) (uintptr, error) {
	candidates := []string{path}
	if path == "" {
		candidates = []string{"libcublas.so.13", "libcublas.so.12"}
	}
	var errs []error
	for _, name := range candidates {
		library, err := purego.Dlopen(name, purego.RTLD_NOW|purego.RTLD_LOCAL)
		if err == nil {
			return library, nil
		}
		errs = append(errs, err)
	}
	return 0, errors.Join(errs...)
}
