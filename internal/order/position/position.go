// Package position says how far a partition has been read, in a way that is
// exact when commit timestamps tie.
package position

import (
	"encoding/binary"
	"slices"
	"time"
)

// A RecordID tells apart the data records that share a commit timestamp.
type RecordID uint64

// Identify returns the ID of a transaction's record. IDs are stored, so this
// function (64-bit FNV-1a) must not change.
func Identify(transaction, sequence string) RecordID {
	id := RecordID(14695981039346656037)
	for _, part := range [...]string{transaction, "\x00", sequence} {
		for i := range len(part) {
			id = (id ^ RecordID(part[i])) * 1099511628211
		}
	}
	return id
}

// A Position never moves back. It covers every record before Time, and those
// at Time that are listed. Its slices are only appended to, so a copy stays
// valid while the original moves on.
type Position struct {
	Time time.Time
	// Seen lists the data records at Time.
	Seen []RecordID
	// MovedTo lists the partitions to which keys were moved at Time.
	MovedTo []string
}

// spareSeen is the room that Seen gets at once, for the records of later times too.
const spareSeen = 16

// Reach covers every record before t.
func (p *Position) Reach(t time.Time) {
	if t.After(p.Time) {
		*p = Position{Time: t, Seen: p.Seen[len(p.Seen):]}
	}
}

// Close covers every record up to and including t, as a heartbeat does.
func (p *Position) Close(t time.Time) { p.Reach(t.Add(time.Nanosecond)) }

// See covers one data record. More may follow at the same time.
func (p *Position) See(t time.Time, id RecordID) {
	p.Reach(t)
	if cap(p.Seen) == 0 {
		p.Seen = make([]RecordID, 0, spareSeen)
	}
	p.Seen = append(p.Seen, id)
}

// MoveOut covers a move of keys to another partition at t.
func (p *Position) MoveOut(t time.Time, destination string) {
	p.Reach(t)
	if !slices.Contains(p.MovedTo, destination) {
		p.MovedTo = append(p.MovedTo, destination)
	}
}

// Before reports whether p is an earlier position of the same partition than q.
func (p Position) Before(q Position) bool {
	if !p.Time.Equal(q.Time) {
		return p.Time.Before(q.Time)
	}
	return len(p.Seen)+len(p.MovedTo) < len(q.Seen)+len(q.MovedTo)
}

// ResumeAt returns where the next query of a partition that began at start
// must begin. After a heartbeat that is the heartbeat's own time: one
// nanosecond later can lie past the partition's end, which Spanner refuses.
func (p Position) ResumeAt(start time.Time) time.Time {
	if len(p.Seen) > 0 || !p.Time.After(start) {
		return p.Time
	}
	return p.Time.Add(-time.Nanosecond)
}

// Covers returns a test for the data records that p covers now.
func (p Position) Covers() func(time.Time, RecordID) bool {
	seen := make(map[RecordID]bool, len(p.Seen))
	for _, id := range p.Seen {
		seen[id] = true
	}
	return func(t time.Time, id RecordID) bool {
		return t.Before(p.Time) || t.Equal(p.Time) && seen[id]
	}
}

// PackSeen returns Seen in its stored form, eight bytes a record. Spanner's
// 80,000 mutations a commit keep one transaction's share under 640 kB.
func (p Position) PackSeen() []byte {
	packed := make([]byte, 0, 8*len(p.Seen))
	for _, id := range p.Seen {
		packed = binary.BigEndian.AppendUint64(packed, uint64(id))
	}
	return packed
}

// UnpackSeen reverses [Position.PackSeen].
func UnpackSeen(packed []byte) []RecordID {
	var seen []RecordID
	for ; len(packed) >= 8; packed = packed[8:] {
		seen = append(seen, RecordID(binary.BigEndian.Uint64(packed)))
	}
	return seen
}
