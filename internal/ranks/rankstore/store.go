// Package rankstore has the places where ranks leave values for each other: memory, a folder and torchrun's store.
package rankstore

import (
	"bytes"
	"context"
	"sync"
)

// Store is documented as group.Store.
type Store interface {
	Set(ctx context.Context, key string, value []byte) error
	Get(ctx context.Context, key string) (value []byte, found bool, err error)
	Delete(ctx context.Context, key string) error
}

// Memory is a Store for the ranks of one process. The zero value is empty.
type Memory struct {
	values sync.Map
}

// Set implements Store.
func (m *Memory) Set(_ context.Context, key string, value []byte) error {
	m.values.Store(key, bytes.Clone(value))
	return nil
}

// Get implements Store.
func (m *Memory) Get(_ context.Context, key string) ([]byte, bool, error) {
	value, found := m.values.Load(key)
	if !found {
		return nil, false, nil
	}
	return bytes.Clone(value.([]byte)), true, nil
}

// Delete implements Store.
func (m *Memory) Delete(_ context.Context, key string) error {
	m.values.Delete(key)
	return nil
}

// Keys lists what is stored.
func (m *Memory) Keys() (keys []string) {
	for key := range m.values.Range {
		keys = append(keys, key.(string))
	}
	return keys
}
