package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"time"

	"github.com/gpumem/gpumem"
	"github.com/gpumem/gpumem/internal/format/bytesize"
	"github.com/gpumem/gpumem/share"
)

// victimVariable makes this program a member that fills the budget at the socket that it names, and waits to be killed.
const victimVariable = "GPUMEM_BENCH_VICTIM"

func init() { register("budget", benchBudget) }

// beVictim ends the process if it was started as one.
func beVictim() {
	if socket := os.Getenv(victimVariable); socket != "" {
		exitWith(fillBudget(socket))
	}
}

// keeper is a server with a budget, in a folder of its own.
type keeper struct {
	*share.Server
	socket string
	budget int
}

func (b *bench) newKeeper(budget int) (*keeper, error) {
	folder, err := os.MkdirTemp("", "gpumem-bench")
	if err != nil {
		return nil, err
	}
	k := &keeper{socket: filepath.Join(folder, "socket"), budget: budget}
	if k.Server, err = share.Listen(b.dev, k.socket, share.WithBudget(budget)); err != nil {
		return nil, errors.Join(err, os.Remove(folder))
	}
	return k, nil
}

func (k *keeper) close() {
	k.Close()
	os.RemoveAll(filepath.Dir(k.socket))
}

func (k *keeper) member(name string) (found share.MemberStatus) {
	for _, m := range k.BudgetStatus().Members {
		if m.Name == name {
			found = m
		}
	}
	return found
}

func benchBudget(b *bench) error {
	ctx, cancel := context.WithTimeout(context.Background(), pairTimeout)
	defer cancel()
	k, err := b.newKeeper(bytesize.RoundUp(b.scaled(4*bytesize.GiB), 16*bytesize.MiB))
	if err != nil {
		return err
	}
	defer k.close()
	if err := b.addWarmMember(ctx, k); err != nil {
		return err
	}
	b.addKilledMember(ctx, k)
	if b.torchDevice == "" {
		b.add(row{Name: "PyTorch workers under a budget", Verdict: notMeasured, Note: "they need a GPU and peers"})
		return nil
	}
	return b.addTorchMembers()
}

// addWarmMember gives the turn with the median ratio. Turns are short, since the machine drifts by more than the target.
func (b *bench) addWarmMember(ctx context.Context, k *keeper) error {
	member, err := share.Join(ctx, b.dev, k.socket, share.MemberConfig{Name: "warm"})
	if err != nil {
		return err
	}
	defer member.Close()
	s, err := b.dev.NewStream()
	if err != nil {
		return err
	}
	defer s.Close()
	var turns [][2]float64
	for range 8 * b.Runs { // New pools, so that neither side keeps a luckier place in memory.
		more, err := b.takeWarmTurns(s, [2]*gpumem.Budget{member.Budget(), nil})
		if err != nil {
			return err
		}
		turns = append(turns, more...)
	}
	middle := medianByRatio(turns, func(nanoseconds float64) float64 { return nanoseconds })
	b.add(within("A member's warm Alloc and Free", 1.02,
		figure{Who: us, Value: middle[0], Unit: "ns"}, figure{Who: "no budget", Value: middle[1], Unit: "ns"}))
	return nil
}

func (b *bench) takeWarmTurns(s *gpumem.Stream, budgets [2]*gpumem.Budget) (turns [][2]float64, err error) {
	var pools [2]*gpumem.Allocator
	for i, budget := range budgets {
		if pools[i], err = b.dev.NewAllocator(gpumem.AllocatorConfig{Name: "bench", Budget: budget}); err != nil {
			return nil, err
		}
		defer pools[i].Close() //nolint:gocritic // Both last for the whole call.
	}
	turns = make([][2]float64, 1+turnsPerPool)
	for turn := range turns {
		for i := range pools {
			side := (i + turn) % 2
			if turns[turn][side], err = timePairs(s, pools[side], b.scaled(10_000)); err != nil {
				return nil, err
			}
		}
	}
	return turns[1:], nil // The first warms up.
}

func timePairs(s *gpumem.Stream, pool *gpumem.Allocator, pairs int) (nanoseconds float64, err error) {
	start := clock()
	for i := range pairs {
		buffer, err := pool.Alloc(s, 256<<(i%14))
		if err == nil {
			err = buffer.Free()
		}
		if err != nil {
			return 0, err
		}
	}
	return (clock() - start) / float64(pairs), nil
}

func (b *bench) addKilledMember(ctx context.Context, k *keeper) {
	name := fmt.Sprintf("A killed member's %s reaches a waiter, after the driver has freed it", bytesize.Format(k.budget))
	var sinceKill []float64
	sinceFree, err := repeat(min(b.Runs, 3), func() (float64, error) {
		killed, freed, granted, err := b.killMember(ctx, k)
		sinceKill = append(sinceKill, granted-killed)
		return max(granted-freed, 0), err
	})
	if err != nil {
		b.add(atMost(name, 100, failed(us, err)))
		return
	}
	b.add(atMost(name, 100, milliseconds(us, sinceFree)).noting("%.0f ms after the kill", median(sinceKill)/1e6))
}

// killMember gives three times. The host device shows no other process's memory, so there it counts as freed at the kill.
func (b *bench) killMember(ctx context.Context, k *keeper) (killed, freed, granted float64, err error) {
	victim, err := startVictim(ctx, k)
	if err != nil {
		return 0, 0, 0, err
	}
	// Where the system has no pidfd, the keeper sees a process end only once its parent has waited for it.
	var reaping sync.WaitGroup
	reaping.Go(func() { _ = victim.Wait() })
	defer func() { _ = victim.Process.Kill(); reaping.Wait() }()
	// The waiter's turn reserves nothing, so the device's free memory shows only the victim's.
	waiter, err := share.Join(ctx, b.dev, k.socket, share.MemberConfig{Name: "waiter", TurnSize: k.budget})
	if err != nil {
		return 0, 0, 0, err
	}
	defer waiter.Close()
	var begunAt float64
	begun := make(chan error, 1)
	go func() {
		_, end, err := waiter.BeginTurn(ctx)
		begunAt = clock()
		end()
		begun <- err
	}()
	for k.member("waiter").Wanted == 0 && ctx.Err() == nil {
		time.Sleep(time.Millisecond)
	}
	before, err := b.dev.Available()
	killed = clock()
	err = errors.Join(err, victim.Process.Kill())
	for now := before; b.onGPU() && err == nil && now < before+k.budget && ctx.Err() == nil; time.Sleep(200 * time.Microsecond) {
		now, err = b.dev.Available()
	}
	freed = clock()
	err = errors.Join(err, <-begun, ctx.Err())
	return killed, freed, begunAt, err
}

func startVictim(ctx context.Context, k *keeper) (*exec.Cmd, error) {
	program, err := os.Executable()
	if err != nil {
		return nil, err
	}
	cmd := exec.CommandContext(ctx, program)
	cmd.Env, cmd.Stderr = append(os.Environ(), victimVariable+"="+k.socket), os.Stderr
	_, inErr := cmd.StdinPipe()
	out, outErr := cmd.StdoutPipe()
	if err := errors.Join(inErr, outErr); err != nil {
		return nil, err
	}
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	if _, err := bufio.NewReader(out).ReadString('\n'); err != nil {
		return nil, fmt.Errorf("the member did not start: %w", errors.Join(err, cmd.Wait()))
	}
	return cmd, nil
}

func fillBudget(socket string) error {
	ctx, cancel := context.WithTimeout(context.Background(), pairTimeout)
	defer cancel()
	name, err := share.FindDevice(ctx, socket)
	if err != nil {
		return err
	}
	dev, err := gpumem.Open(name)
	if err != nil {
		return err
	}
	member, err := share.Join(ctx, dev, socket, share.MemberConfig{Name: "victim"})
	if err != nil {
		return err
	}
	pool, poolErr := dev.NewAllocator(gpumem.AllocatorConfig{Budget: member.Budget()})
	s, err := dev.NewStream()
	if err := errors.Join(poolErr, err); err != nil {
		return err
	}
	if _, err := pool.AllocWait(ctx, s, member.Budget().Limit()); err != nil {
		return err
	}
	fmt.Println("ready")
	_, err = io.Copy(io.Discard, os.Stdin)
	return err
}
