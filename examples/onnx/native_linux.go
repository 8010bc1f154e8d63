package main

import "github.com/ebitengine/purego"

func findFunction(library, name string) (uintptr, error) {
	handle, err := purego.Dlopen(library, purego.RTLD_NOW|purego.RTLD_LOCAL)
	if err != nil {
		return 0, err
	}
	return purego.Dlsym(handle, name)
}

// bind points a Go function variable at a C function.
func bind(variable any, function uintptr) { purego.RegisterFunc(variable, function) }

// callback makes a C function of a Go one. It is never freed, and a process can make about 2,000.
func callback(function any) uintptr { return purego.NewCallback(function) }
