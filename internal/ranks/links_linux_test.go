package ranks

import (
	"context"
	"testing"
)

func TestOnlyARanksSecretOpensItsLink(t *testing.T) {
	self, peer := newMember(Config{Size: 2}), newMember(Config{Size: 2})
	j := &job{members: []member{self, peer}, running: context.Background()}
	listener, err := listen(self)
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	for greeting, want := range map[string]int{peer.Secret: 1, peer.ID: -1, "": -1} {
		client, err := dial(t.Context(), self)
		if err != nil {
			t.Fatal(err)
		}
		_ = writeFrame(client, frame{kind: frameGreeting, body: []byte(greeting)})
		server, err := listener.AcceptUnix()
		if err != nil {
			t.Fatal(err)
		}
		if got := j.identify(server); got != want {
			t.Errorf("%q passes for rank %d", greeting, got)
		}
		client.Close()
		server.Close()
	}
}
