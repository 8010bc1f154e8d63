package main

import (
	"crypto/sha256"
	"embed"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
)

//go:embed peer
var peerSources embed.FS

// toolchain is what this machine has for compiling peers.
type toolchain struct {
	cudaRoots    []string // toolkits first, then the parts of one that come with PyTorch
	torchRoot    string
	torchVersion string
	torchErr     error
}

func findToolchain(python string) toolchain {
	var t toolchain
	t.torchRoot, t.torchVersion, t.torchErr = findTorch(python)
	roots := []string{os.Getenv("CUDA_HOME"), os.Getenv("CUDA_PATH")}
	if nvcc, err := exec.LookPath("nvcc"); err == nil {
		if nvcc, err = filepath.EvalSymlinks(nvcc); err == nil {
			roots = append(roots, filepath.Dir(filepath.Dir(nvcc)))
		}
	}
	roots = append(roots, "/usr/local/cuda")
	if t.torchErr == nil {
		wheels, _ := filepath.Glob(filepath.Join(t.torchRoot, "..", "nvidia", "cu*"))
		roots = append(roots, wheels...)
	}
	for _, root := range roots {
		if _, err := os.Stat(filepath.Join(root, "include", "cuda.h")); root != "" && err == nil {
			t.cudaRoots = append(t.cudaRoots, root)
		}
	}
	return t
}

// findTorch locates the package without importing it, which takes seconds.
func findTorch(python string) (root, version string, err error) {
	const script = `import importlib.util; s = importlib.util.find_spec("torch"); print(s.origin if s else "")`
	out, err := exec.Command(python, "-c", script).Output()
	if err != nil {
		return "", "", fmt.Errorf("ask %s where PyTorch is: %w", python, err)
	}
	origin := strings.TrimSpace(string(out))
	if origin == "" {
		return "", "", fmt.Errorf("%s has no PyTorch; name another interpreter with --python", python)
	}
	root = filepath.Dir(origin)
	text, err := os.ReadFile(filepath.Join(root, "version.py"))
	found := regexp.MustCompile(`__version__ = ['"](.+)['"]`).FindSubmatch(text)
	if found == nil {
		return "", "", errors.Join(fmt.Errorf("the PyTorch in %s states no version", root), err)
	}
	return root, string(found[1]), nil
}

// flags are the compiler's arguments for one program.
func (t toolchain) flags(program string) ([]string, error) {
	if len(t.cudaRoots) == 0 {
		return nil, errors.New("cuda.h not found; set CUDA_HOME to a CUDA toolkit")
	}
	flags := []string{program + ".cpp", "-std=c++20", "-O2", "-pthread", "-ldl"}
	for _, root := range t.cudaRoots {
		// The second folder holds libcu++ from CUDA 13 on.
		flags = append(flags, "-I"+filepath.Join(root, "include"), "-I"+filepath.Join(root, "include", "cccl"))
	}
	if program != "torch" {
		return flags, nil
	}
	if t.torchErr != nil {
		return nil, t.torchErr
	}
	lib := filepath.Join(t.torchRoot, "lib")
	// An old-style search path also serves the libraries' own dependencies, such as the CUDA runtime.
	flags = append(flags, "-I"+filepath.Join(t.torchRoot, "include"), "-L"+lib, "-lc10_cuda", "-lc10",
		"-Wl,--allow-shlib-undefined,--disable-new-dtags,-rpath,"+lib)
	for _, root := range t.cudaRoots {
		flags = append(flags, "-Wl,-rpath,"+filepath.Join(root, "lib64"), "-Wl,-rpath,"+filepath.Join(root, "lib"))
	}
	return flags, nil
}

// build compiles peer/PROGRAM.cpp, unless the cache has it, and returns the executable's path.
func (t toolchain) build(program string) (string, error) {
	flags, err := t.flags(program)
	if err != nil {
		return "", err
	}
	path, err := cachePath(program, t.torchVersion, strings.Join(flags, " "))
	if err != nil {
		return "", err
	}
	if _, err := os.Stat(path); err == nil {
		return path, nil
	}
	work, err := os.MkdirTemp(filepath.Dir(path), "build")
	if err != nil {
		return "", err
	}
	defer os.RemoveAll(work)
	if err := os.CopyFS(work, peerSources); err != nil {
		return "", err
	}
	compile := exec.Command("g++", append(flags, "-o", program)...)
	compile.Dir = filepath.Join(work, "peer")
	if out, err := compile.CombinedOutput(); err != nil {
		return "", fmt.Errorf("compile %s.cpp: %w\n%.2000s", program, err, out)
	}
	return path, os.Rename(filepath.Join(compile.Dir, program), path)
}

// cachePath names a program after its sources and whatever else went into it.
func cachePath(program string, inputs ...string) (string, error) {
	names, err := fs.Glob(peerSources, "peer/*")
	if err != nil {
		return "", err
	}
	for _, name := range names {
		source, err := peerSources.ReadFile(name)
		if err != nil {
			return "", err
		}
		inputs = append(inputs, string(source))
	}
	cache, err := os.UserCacheDir()
	if err != nil {
		cache = os.TempDir()
	}
	dir := filepath.Join(cache, "gpumem-bench")
	sum := sha256.Sum256([]byte(strings.Join(inputs, "\x00")))
	return filepath.Join(dir, fmt.Sprintf("%s-%x", program, sum[:8])), os.MkdirAll(dir, 0o700)
}

// buildAll compiles the peers' programs side by side. A peer whose program fails keeps the reason.
func (t toolchain) buildAll(peers []*peer) {
	builds := map[string]func() (string, error){}
	var done sync.WaitGroup
	for _, p := range peers {
		if builds[p.program] == nil {
			builds[p.program] = sync.OnceValues(func() (string, error) { return t.build(p.program) })
		}
		build := builds[p.program]
		done.Go(func() { p.path, p.unavailable = build() })
	}
	done.Wait()
}
