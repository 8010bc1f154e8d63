package ranks

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"net"
	"strings"

	"github.com/gpumem/gpumem/internal/ranks/rankstore"
)

// The variables of our own.
const (
	// FolderVariable names a folder that all ranks can write.
	FolderVariable = "GPUMEM_RENDEZVOUS"
	// JobVariable tells apart jobs that use one folder at the same time, where their launcher does not.
	JobVariable = "GPUMEM_JOB"
)

// FromEnvironment fills in the rank, the size and the store. A folder, if given, is used before any other store.
func (c *Config) FromEnvironment(getenv func(string) string, folder string) error {
	get := environment(func(name string) string { return strings.TrimSpace(getenv(name)) })
	c.Rank, c.Size, c.Store = 0, 1, new(rankstore.Memory)
	found, err := get.launchers()
	if len(found) == 0 {
		return err
	}
	l := found[0]
	if c.Size, err = get.number(l.size); err != nil {
		return err
	}
	if c.Rank, err = get.number(l.rank); err != nil {
		return err
	}
	if err := c.check(); err != nil {
		return fmt.Errorf("%s=%d and %s=%d: %w", l.rank, c.Rank, l.size, c.Size, err)
	}
	c.Name = get.jobName(found)
	return c.openStore(found, get, cmp.Or(folder, get(FolderVariable)))
}

func (get environment) jobName(found []launcher) string {
	parts := []string{get(JobVariable)}
	for _, l := range found {
		for _, name := range l.identity {
			parts = append(parts, get(name))
		}
		if l.localSize == hydraLocalSize && get(JobVariable) == "" && get.oneNode(found) {
			parts = append(parts, hydraProxy())
		}
	}
	sum := sha256.Sum256(encode(parts))
	return fmt.Sprintf("%x", sum[:12])
}

func (c *Config) openStore(found []launcher, get environment, folder string) (err error) {
	switch {
	case c.Size == 1:
	case folder != "":
		c.Store, err = rankstore.OpenFolder(folder)
	case found[0].rank == rankVariable && strings.EqualFold(get("TORCHELASTIC_USE_AGENT_STORE"), "true"):
		if get("MASTER_ADDR") == "" || get("MASTER_PORT") == "" {
			return fmt.Errorf("torchrun's store needs MASTER_ADDR and MASTER_PORT; set both, or name a shared folder in $%s", FolderVariable)
		}
		store := rankstore.NewTorch(net.JoinHostPort(strings.Trim(get("MASTER_ADDR"), "[]"), get("MASTER_PORT")))
		c.Store, c.Owned = store, store
	case get.oneNode(found):
		c.Store, err = rankstore.OpenPrivateFolder()
	default:
		err = fmt.Errorf("the %d ranks may be on several machines and have no store; set $%s to a folder that they all share", c.Size, FolderVariable)
	}
	return err
}
