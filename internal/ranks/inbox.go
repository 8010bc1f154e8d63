package ranks

import "sync"

// address names one message. A sender uses a topic once for each receiver.
type address struct {
	from  int
	topic string
}

// inbox holds what has come over the links until it is asked for.
type inbox struct {
	mu       sync.Mutex
	slots    map[address]chan frame
	unwanted map[address]bool
}

func (b *inbox) slotLocked(a address) chan frame {
	if b.slots == nil {
		b.slots, b.unwanted = map[address]chan frame{}, map[address]bool{}
	}
	if b.slots[a] == nil {
		b.slots[a] = make(chan frame, 1)
	}
	return b.slots[a]
}

// slot is where a message arrives. Follow it with taken or refuse.
func (b *inbox) slot(a address) <-chan frame {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.slotLocked(a)
}

func (b *inbox) put(a address, f frame) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.unwanted[a] {
		delete(b.unwanted, a)
	} else if slot := b.slotLocked(a); len(slot) == 0 {
		slot <- f
		return
	}
	CloseDescriptors(f.fds)
}

func (b *inbox) taken(a address) {
	b.mu.Lock()
	defer b.mu.Unlock()
	delete(b.slots, a)
}

// refuse drops a message, now or when it comes.
func (b *inbox) refuse(a address) {
	b.mu.Lock()
	defer b.mu.Unlock()
	select {
	case f := <-b.slotLocked(a):
		CloseDescriptors(f.fds)
	default:
		b.unwanted[a] = true
	}
	delete(b.slots, a)
}

func (b *inbox) clear() {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, slot := range b.slots {
		select {
		case f := <-slot:
			CloseDescriptors(f.fds)
		default:
		}
	}
	b.slots, b.unwanted = nil, nil
}
