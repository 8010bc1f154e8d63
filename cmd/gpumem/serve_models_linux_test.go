package main

import (
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/gpumem/gpumem/internal/control"
	"github.com/gpumem/gpumem/internal/testutil/must"
	"github.com/gpumem/gpumem/internal/testutil/testmodel"
)

func TestServeSeveralModels(t *testing.T) {
	s := newServing(t)
	server := s.serve(s.model("a", 1), s.model("b", 2)).expect("serving 2 models, 4.0 MiB, on " + s.Dev.Info().Name + " at " + s.socket)
	s.serves("a", 1)
	if got := callJSON[attachReport](t, "attach", "--model", "b", s.socket); got.Generation != 2 || len(got.Tensors) != 2 {
		t.Errorf("attach gave %+v", got)
	}
	if status, stdout, _ := call(t, "attach", "--model", "b", "--config", s.socket); status != 0 || stdout != testmodel.Config(2) {
		t.Errorf("--config gave the status %d and %q", status, stdout)
	}
	if status, _, stderr := call(t, "attach", s.socket); status != 1 || !strings.Contains(stderr, `"a", "b"; name one`) {
		t.Errorf("with no model named, attach gave the status %d and %q", status, stderr)
	}

	const odd = "x=1,\x1b[2J\u009b\u202e\n"
	output := s.ask(0, "loaded", "add", "c="+testmodel.Write(odd, 1, 3)+"/model.safetensors")
	s.serves("c", 3)
	output += s.ask(0, `x=1,\x1b[2J\u009b\u202e\n`, "status") + s.ask(0, `\u009b\u202e`, "status", "--json")
	must.Do(os.WriteFile(odd+"/model.safetensors", []byte("not a model"), 0o600))
	output += s.ask(1, "generation 3 stays in service", "reload", "c") + s.ask(0, "the last load of c failed", "status")

	client := s.attach("b")
	old := must.Get(s.take(client, 2))
	s.model("b", 4)
	s.OK(server.Process.Signal(syscall.SIGHUP))
	must.Get(client.WaitForNewer(s.Ctx, old.Generation))
	s.serves("b", 4)
	s.serves("c", 3)
	s.ask(0, "(2.0 MiB old)", "status")
	s.ask(0, "", "remove", "c")
	s.ask(1, "not published", "remove", "c")
	s.ask(0, "loaded", "reload", "a=b")
	s.serves("a", 4)

	if status := server.end(syscall.SIGTERM); status != 0 {
		t.Errorf("the server ended with the status %d", status)
	}
	if _, err := os.Lstat(s.socket); err == nil {
		t.Error("the socket is still there")
	}
	s.OK(testmodel.Check(s.Ctx, s.S, old, 2))
	log := server.stderr.String()
	for _, want := range []string{"msg=loaded model=a generation=1", "SIGHUP", `msg="could not load" model=c old_stays=true`, "msg=removed model=c", "msg=stopping"} {
		if !strings.Contains(log, want) {
			t.Errorf("the log lacks %q", want)
		}
	}
	if strings.ContainsAny(output+log, "\x1b\u009b\u202e") {
		t.Errorf("a path got into the output as it is: %q", output+log)
	}
}

func TestServeTakesAPathWithAnEqualsSignAndOutlivesItsLog(t *testing.T) {
	s := newServing(t)
	testmodel.Write("lr=0.1,b=2", 1, 1)
	must.Do(os.Truncate("lr=0.1,b=2/config.json", control.MaxConfig+1))
	log, logInput, err := os.Pipe()
	s.OK(err, log.Close())
	defer logInput.Close()
	server := s.prepare("command", "serve", "--socket", "s", "lr=0.1,b=2")
	server.Dir, server.Stderr = must.Get(os.Getwd()), logInput
	server.start().expect("serving 2 tensors, 2.0 MiB, on " + s.Dev.Info().Name + " at s\n")
	if status, _, stderr := call(t, "attach", "--config", s.socket); status != 1 || !strings.Contains(stderr, "no config") {
		t.Errorf("--config gave the status %d and %q", status, stderr)
	}
	testmodel.Write("lr=0.1,b=2", 1, 2)
	s.ask(0, "default", "reload")
	s.ask(0, "loaded", "add", s.model("a", 3))
	s.serves("", 2)
	if status := server.end(syscall.SIGINT); status != 0 {
		t.Errorf("the server ended with the status %d", status)
	}
}

func TestServeFromURLsShowsNoSecret(t *testing.T) {
	s := newServing(t)
	files := httptest.NewServer(http.FileServer(http.Dir(must.Get(os.Getwd()))))
	defer files.Close()
	s.model("a", 1)
	s.model("b", 2)
	server := s.serve("--limit", "2MiB", "a="+files.URL+"/a/?signature=hush").expect("serving")
	output := s.ask(0, "unloaded", "add", "b="+files.URL+"/b/model.safetensors?signature=hush")
	s.serves("a", 1)
	s.serves("b", 2)
	output += s.ask(1, "404", "reload", "a="+files.URL+"/c.safetensors?signature=hush")
	output += s.ask(2, "cannot name a model", "add", strings.Replace(files.URL, "//", "//me:hush@", 1)+"/a/?hush=1")
	output += s.ask(0, files.URL+"/a/", "status")
	server.end(syscall.SIGTERM)
	if output += server.stderr.String(); strings.Contains(output, "hush") || !strings.Contains(output, "reads: ranges") {
		t.Errorf("the output is %s", output)
	}
}

func TestMistypedURLsShowNoSecret(t *testing.T) {
	s := newServing(t)
	const tail = "me:hush@127.0.0.1:1/llama/?key=hush&sig=hush" // No case gets as far as a request.
	var output string
	for _, name := range []string{"llama:8b", "org/model", ""} {
		output += s.ask(2, `"`+name+`" cannot name a model`, "serve", name+"=http://"+tail)
	}
	server := s.serve(s.model("a", 1)).expect("serving")
	for _, typo := range []string{"http:/" + tail, "b=http://" + tail, "HTTPS:" + tail, "http//" + tail, "s3:/" + tail, tail, "127.0.0.1:1/llama/?sig=hush", "me:hush?@127.0.0.1:1/"} {
		output += s.ask(1, "URL", "reload", "a="+typo) + s.ask(0, "URL", "status") + s.ask(0, "URL", "status", "--json")
		output += s.ask(1, "URL", "add", "b="+typo) + s.ask(1, "URL", "serve", "b="+typo)
		output += s.ask(1, "not UTF-8", "add", "b="+typo+"\xff") + s.ask(2, "cannot name a model", "remove", typo)
		for _, args := range [][]string{{"load", typo}, {"load", "x", typo}, {"load", "--direct-io", typo, "x"}} {
			status, stdout, stderr := call(t, args...)
			if output += stdout + stderr; status == 0 {
				t.Errorf("%q succeeded", args)
			}
		}
	}
	output += s.ask(2, "cannot name a model", "add", tail) + s.ask(1, "--header-file", "serve", "--header-file", "http://"+tail, "x")
	server.end(syscall.SIGTERM)
	for line := range strings.Lines(output + server.stderr.String()) {
		if strings.Contains(line, "hush") {
			t.Errorf("it printed %s", line)
		}
	}
}

func TestLocalPathsMayLookLikeURLs(t *testing.T) {
	s := newServing(t)
	const path = "a:b=http:/me:x@host/m?v=1"
	must.Do(os.MkdirAll(filepath.Dir(path), 0o700))
	must.Do(os.Rename(testmodel.Write("m", 1, 1), path))
	s.serve(must.Get(filepath.Abs(path))).expect("serving")
	s.ask(0, path, "add", "b="+path)
	s.serves("b", 1)
}

func TestWrongCommandLinesAboutModels(t *testing.T) {
	s := newServing(t)
	s.ask(2, `two models have the name "default"`, "serve", "one", "two")
	s.ask(2, `two models have the name "a"`, "serve", "a=one", "a=two")
	s.ask(2, `"a=" has no path`, "serve", "a=")
	s.ask(2, "negative", "serve", "--max-wait=-1s")
	s.ask(1, "the limit is 1.0 MiB", "serve", "--limit", "1MiB", s.model("a", 1))
	s.ask(2, "not NAME=PATH", "add", "a")
	s.ask(2, "not NAME=PATH", "reload", "a=")
	s.ask(2, "cannot name a model", "add", "a/b=c")
	s.ask(2, "cannot name a model", "remove", "")
	s.ask(1, "nothing is listening", "status")
	t.Chdir(testmodel.Write("\xff", 1, 1))
	s.ask(1, "not UTF-8", "add", "a=.")
}

func TestAnotherUserMayLookButNotChange(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("only root can be another user")
	}
	s := newServing(t)
	s.serve("--allow-user", "65534", s.model("a", 1)).expect("serving")
	before := s.status()
	asGuest := func(command string, args ...string) *process {
		p := s.prepare("command", append([]string{command, "--socket", s.socket}, args...)...)
		p.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: 65534, Gid: 65534}}
		return p.start()
	}
	asGuest("status").expect("1 model on")
	for _, p := range []*process{asGuest("add", s.model("b", 2)), asGuest("reload"), asGuest("remove", "a")} {
		if status := p.end(0); status != 1 || !strings.Contains(p.stderr.String(), "only the owner's user") {
			t.Errorf("%s ended with the status %d", p.Args[1], status)
		}
	}
	if after := s.status(); len(after.Models) != 1 || after.Models[0] != before.Models[0] {
		t.Errorf("the models are now %+v", after.Models)
	}
}

func TestAFilesNameNeedNotBeUTF8(t *testing.T) {
	path := testmodel.Write(filepath.Join(t.TempDir(), "caf\xe9"), 1, 1)
	if status, _, stderr := call(t, "load", path); status != 0 {
		t.Errorf("status %d: %s", status, stderr)
	}
}
