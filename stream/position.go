package stream

import (
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"slices"
	"strings"
	"time"
)

// A Position is a place between two transactions. Reading from it gives every later
// transaction, and no earlier one. It is a short text, to store as it is.
//
// Stored in one commit with what you make of a transaction, it has each take effect exactly once.
type Position string

// At returns the position just before the commits of a time.
func At(t time.Time) Position { return place{time: t}.position() }

// Time returns the time before which every transaction has been read. It is
// zero if the position is empty or damaged.
func (p Position) Time() time.Time {
	parsed, _ := parsePosition(p) // which then gives the zero place
	return parsed.time
}

// A place is a position taken apart.
type place struct {
	time time.Time
	// done has the digests of the transactions that were committed at that very time, and are
	// behind it. Their order is not used, since a reader cannot be sure to find the same again.
	done []string
}

const (
	// timeLayout has a fixed width, so that a position that was cut short is noticed.
	timeLayout  = "2006-01-02T15:04:05.000000000Z"
	separator   = "/"
	digestBytes = 10
)

var errBadPosition = errors.New("the position is damaged; want one that a Transaction or At gave")

func digestOf(transactionID string) string {
	sum := sha256.Sum256([]byte(transactionID))
	return hex.EncodeToString(sum[:digestBytes])
}

func (p place) position() Position {
	text := p.time.UTC().Format(timeLayout)
	for _, digest := range p.done {
		text += separator + digest
	}
	return Position(text)
}

// parsePosition allows white space around it, such as the line end of a file.
func parsePosition(p Position) (place, error) {
	if p == "" {
		return place{}, nil
	}
	parts := strings.Split(strings.TrimSpace(string(p)), separator)
	t, err := time.Parse(timeLayout, parts[0])
	isDamaged := func(digest string) bool {
		decoded, err := hex.DecodeString(digest)
		return err != nil || len(decoded) != digestBytes
	}
	if err != nil || slices.ContainsFunc(parts[1:], isDamaged) {
		return place{}, errBadPosition
	}
	return place{t, parts[1:]}, nil
}

// covers reports whether a transaction is behind the place. None is from before its time.
func (p place) covers(id string, committed time.Time) bool {
	return len(p.done) > 0 && committed.Equal(p.time) && slices.Contains(p.done, digestOf(id))
}

// pass moves behind a transaction. Nothing that was committed before next is still to come.
func (p *place) pass(id string, committed, next time.Time) {
	p.reach(next)
	if committed.Equal(p.time) {
		p.done = append(p.done, digestOf(id))
	}
}

func (p *place) reach(t time.Time) {
	if t.After(p.time) {
		*p = place{time: t}
	}
}
