package wire

import (
	"fmt"
	"hash/maphash"
	"sync"

	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/stream/rowcodec"
)

const (
	// mostLayoutColumns bounds the cache at about 150 MiB. An update lists only the
	// columns that it wrote, so even one wide table can have very many column lists.
	mostLayoutColumns = 1_250_000
	// layoutColumns is what a list is counted as besides its columns. It keeps
	// short lists, of which there can be the most, to a small part of that memory.
	layoutColumns = 64
)

// layouts has the column lists that a client's queries have met, prepared for decoding.
// Each record repeats its list, and to prepare that costs more than all the rest.
type layouts struct {
	selection schema.Selection
	seeds     [2]maphash.Seed

	mu      sync.RWMutex
	known   map[layoutKey]knownLayout
	columns int
}

// A layoutKey has 128 bits of hash in place of the encoded list, which is larger than its layout.
type layoutKey struct {
	table  string
	hashes [2]uint64
}

type knownLayout struct {
	layout  *rowcodec.Layout
	columns int
}

func newLayouts(selection schema.Selection) *layouts {
	return &layouts{
		selection: selection,
		seeds:     [2]maphash.Seed{maphash.MakeSeed(), maphash.MakeSeed()},
		known:     make(map[layoutKey]knownLayout),
	}
}

// get returns nil for a table that is not delivered. It calls parse only for a list that is not known.
func (l *layouts) get(table string, encoded []byte, parse func() ([]rowcodec.Column, error)) (*rowcodec.Layout, error) {
	key := layoutKey{table, [2]uint64{maphash.Bytes(l.seeds[0], encoded), maphash.Bytes(l.seeds[1], encoded)}}
	l.mu.RLock()
	known, ok := l.known[key]
	l.mu.RUnlock()
	if ok {
		return known.layout, nil
	}
	known.columns = layoutColumns
	if l.selection.Table(table) {
		list, err := parse()
		if err != nil {
			return nil, fmt.Errorf("column list: %w", err)
		}
		known.layout, err = rowcodec.NewLayout(table, list, l.selection)
		if err != nil {
			return nil, err
		}
		known.columns += len(list)
	}
	l.add(key, known)
	return known.layout, nil
}

// add makes room at random. If the oldest went first, a stream that takes turns
// among a few more lists than fit would never find one.
func (l *layouts) add(key layoutKey, added knownLayout) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for other, known := range l.known {
		if l.columns+added.columns <= mostLayoutColumns {
			break
		}
		l.columns -= known.columns
		delete(l.known, other)
	}
	l.columns += added.columns - l.known[key].columns
	l.known[key] = added
}
