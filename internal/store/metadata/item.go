package metadata

import (
	"bytes"
	"errors"
	"time"

	"github.com/go-json-experiment/json/jsontext"

	"github.com/tideline-cdc/tideline"
)

const (
	// pieceSize keeps a change of any size under Spanner's 10 MiB a cell.
	pieceSize = 1 << 20

	// What one item of a table's queue has, unless a single change is larger.
	pageChanges = 250
	pageBytes   = 512 << 10
)

// An Item is one element of a queue. A key's is one change. A table's is a page
// of them, which takes a sequence number for each.
type Item struct {
	// Data has a line of JSON for each change.
	Data []byte
	// CommitTime is the least of the changes'.
	CommitTime time.Time
	// Repair asks for each row as it is in the source when its turn comes. Only
	// a change's table and key are then used.
	Repair bool
}

// ItemOf returns the item that delivers a change.
func ItemOf(c *tideline.Change) Item {
	data := c.AppendJSON(make([]byte, 0, len(c.New)+len(c.Old)+512))
	if c.Capture != "" { // which sinks are not sent, but one may need
		// it mends invalid UTF-8
		data, _ = jsontext.AppendQuote(append(data[:len(data)-1], `,"capture":`...), c.Capture)
		data = append(data, '}')
	}
	return Item{Data: data, CommitTime: c.CommitTime}
}

// Len is the number of changes.
func (i Item) Len() int64 { return int64(bytes.Count(i.Data, []byte{'\n'})) + 1 }

// Change decodes an item of one change.
func (i Item) Change() (c tideline.Change, err error) {
	if c.UnmarshalJSON(i.Data) != nil { // its error could quote the row
		return c, errors.New("a stored change is damaged")
	}
	return c, nil
}

// Split returns an item for each change. Each has the page's commit time.
func (i Item) Split() (items []Item) {
	for line := range bytes.SplitSeq(i.Data, []byte{'\n'}) {
		items = append(items, Item{Data: line, CommitTime: i.CommitTime, Repair: i.Repair})
	}
	return items
}

// paginate joins items of one change each, in their order.
func paginate(items []Item) (pages []Item) {
	n := pageChanges
	for _, item := range items {
		last := len(pages) - 1
		if n >= pageChanges || len(pages[last].Data)+len(item.Data) > pageBytes || pages[last].Repair != item.Repair {
			item.Data = item.Data[:len(item.Data):len(item.Data)]
			pages, n = append(pages, item), 1
			continue
		}
		page := &pages[last]
		page.Data = append(append(page.Data, '\n'), item.Data...)
		page.CommitTime = earliest(page.CommitTime, item.CommitTime)
		n = n + 1
	}
	return pages
}

// earliest returns the earlier of two times. A zero one is none.
func earliest(a, b time.Time) time.Time {
	if a.IsZero() || !b.IsZero() && b.Before(a) {
		return b
	}
	return a
}
