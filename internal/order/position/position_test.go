package position_test

import (
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline/internal/order/position"
)

var start = time.Date(2026, 12, 1, 0, 0, 0, 0, time.UTC)

// Positions are stored. These were computed apart from this code, in Python.
func TestRecordIDsAndTheirStoredFormNeverChange(t *testing.T) {
	require.Equal(t, position.RecordID(0x23d08ad3bc0be94), position.Identify("txn", "00000001"))
	require.NotEqual(t, position.Identify("ab", "c"), position.Identify("a", "bc"))
	require.Equal(t, []byte{0, 0, 0, 0, 0, 0, 1, 2}, position.Position{Seen: []position.RecordID{0x102}}.PackSeen())
}

// A record is a heartbeat if it has no ID.
type record struct {
	at time.Time
	id position.RecordID
}

// randomStream has many ties, and neighbours one nanosecond apart.
func randomStream(random *rand.Rand) (stream []record) {
	at := start
	for id := range position.RecordID(30) {
		at = at.Add(time.Duration(random.IntN(3) / 2))
		if random.IntN(5) > 0 {
			stream = append(stream, record{at, id + 1})
		} else {
			stream, at = append(stream, record{at: at}), at.Add(1)
		}
	}
	return stream
}

// query may order the data records of one timestamp differently each time.
func query(random *rand.Rand, stream []record, from time.Time) []record {
	records := slices.DeleteFunc(slices.Clone(stream), func(r record) bool { return r.at.Before(from) })
	for i := 1; i < len(records); i++ {
		if records[i].at.Equal(records[i-1].at) && records[i].id != 0 && random.IntN(2) == 0 {
			records[i], records[i-1] = records[i-1], records[i]
		}
	}
	return records
}

func TestAReaderThatResumesAnywhereGetsEachRecordOnce(t *testing.T) {
	for seed := range uint64(300) {
		random := rand.New(rand.NewPCG(seed, 0))
		stream, delivered := randomStream(random), make(map[position.RecordID]int)
		p := position.Position{Time: start}
		for done := false; !done; {
			p = position.Position{Time: p.Time, Seen: position.UnpackSeen(p.PackSeen())}
			require.False(t, p.ResumeAt(start).Before(start), "seed %d", seed)
			covers, records := p.Covers(), query(random, stream, p.ResumeAt(start))
			cut := random.IntN(len(records) + 1)
			for _, r := range records[:cut] {
				before := p
				if r.id == 0 {
					p.Close(r.at)
				} else if !covers(r.at, r.id) {
					p.See(r.at, r.id)
					delivered[r.id]++
					require.True(t, before.Before(p), "seed %d", seed)
				}
				if before.Before(p) { // any record can be the partition's last
					require.False(t, p.ResumeAt(start).After(r.at), "seed %d: it resumes past the partition's end",
						seed)
				}
				require.False(t, p.Before(before), "seed %d", seed)
			}
			done = cut == len(records)
		}
		for _, r := range stream {
			require.True(t, r.id == 0 || delivered[r.id] == 1, "seed %d: record %d came %d times",
				seed, r.id, delivered[r.id])
		}
	}
}

func TestACopyStaysValidWhileThePositionMovesOn(t *testing.T) {
	var p position.Position
	var copies []position.Position
	var want [][]position.RecordID
	for id := range position.RecordID(50) {
		p.See(start.Add(time.Duration(id/3)), id)
		copies, want = append(copies, p), append(want, slices.Clone(p.Seen))
	}
	for i, c := range copies {
		require.Equal(t, want[i], c.Seen)
	}
}

func TestAMoveOutCountsOnceAndOnlyAtItsTime(t *testing.T) {
	p := position.Position{Time: start}
	before := p
	p.MoveOut(start, "B")
	p.MoveOut(start, "B")
	require.Equal(t, []string{"B"}, p.MovedTo)
	require.True(t, before.Before(p))
	p.Close(start)
	require.Empty(t, p.MovedTo)
}
