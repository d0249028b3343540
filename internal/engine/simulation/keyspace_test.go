package simulation

import (
	"fmt"
	"slices"
	"time"

	"github.com/tideline-cdc/tideline/internal/stream"
)

// keyRanges is how many ranges the keys are in. A range always has one owner.
const keyRanges = 64

// A keySpace knows which partition has each key, and adds to a timeline the records that change that.
type keySpace struct {
	timeline *timeline
	dice     *dice
	owners   [keyRanges]*partition
	// The number of live partitions stays near target.
	live       []*partition
	target     int
	reshapedAt time.Time
}

func newKeySpace(t *timeline, partitions int, d *dice) *keySpace {
	k := &keySpace{timeline: t, dice: d, target: partitions, reshapedAt: t.start}
	first := k.create(t.start, partitions)
	for i := range k.owners {
		k.owners[i] = first[i*partitions/keyRanges]
	}
	return k
}

func (k *keySpace) ownerOf(id, keys int) *partition { return k.owners[id*keyRanges/keys] }

// create gives partitions tokens whose order says nothing of their age.
func (k *keySpace) create(at time.Time, n int) (created []*partition) {
	for range n {
		p := &partition{token: fmt.Sprintf("%04x-%d", k.dice.below(1<<16), len(k.timeline.partitions)), start: at}
		k.timeline.partitions = append(k.timeline.partitions, p)
		created = append(created, p)
	}
	k.live = append(k.live, created...)
	return created
}

// reshape makes one split or merge, or in a mutable stream perhaps a move or a swap.
func (k *keySpace) reshape(at time.Time) {
	k.reshapedAt = at
	a := pick(k.dice, k.owners[:]...)
	b := pick(k.dice, k.live...)
	movable := k.timeline.mutable && a != b
	choice := k.dice.below(4)
	switch {
	case choice == 0 && movable:
		k.deal([]*partition{a}, []*partition{a, b})
		a.move(at, nil, []*partition{b})
		b.move(at, []*partition{a}, nil)
	case choice == 1 && movable:
		k.swap(at, a, b)
	case a == b || len(k.live) < k.target || len(k.live) == k.target && choice%2 == 0:
		k.replace(at, []*partition{a}, 2)
	default:
		k.replace(at, []*partition{a, b}, 1)
	}
}

// deal gives each range of some partitions to any one of others.
func (k *keySpace) deal(from, to []*partition) {
	for i, owner := range k.owners {
		if slices.Contains(from, owner) {
			k.owners[i] = pick(k.dice, to...)
		}
	}
}

// swap has each partition return its move-in before its move-out, so a reader that waits
// at a move-in without reading ahead deadlocks.
func (k *keySpace) swap(at time.Time, a, b *partition) {
	pair := []*partition{a, b}
	k.deal(pair, pair)
	for i, p := range pair {
		other := []*partition{pair[1-i]}
		p.move(at, other, nil)
		p.move(at, nil, other)
	}
}

// replace ends the parents, and hands their keys to new partitions. Every parent announces
// them, except in a mutable stream: there the first does, and the keys go by moves.
func (k *keySpace) replace(at time.Time, parents []*partition, successors int) {
	t := k.timeline
	children := k.create(at, successors)
	k.deal(parents, children)
	k.live = slices.DeleteFunc(k.live, func(p *partition) bool { return slices.Contains(parents, p) })
	for _, p := range parents {
		p.end = at
	}
	if !t.mutable {
		for _, p := range parents {
			p.records = append(p.records, t.announcements(at, children, tokensOf(parents))...)
		}
		return
	}
	parents[0].records = append(parents[0].records, t.announcements(at, children, nil)...)
	for _, p := range parents {
		p.move(at, nil, children)
		p.records = append(p.records, stream.Record{Kind: stream.PartitionEnd, Time: at})
	}
	for _, child := range children {
		child.move(at, parents, nil)
	}
}

func (p *partition) move(at time.Time, in, out []*partition) {
	record := stream.Record{Kind: stream.Move, Time: at, MoveIn: tokensOf(in), MoveOut: tokensOf(out)}
	p.records = append(p.records, record)
}

func tokensOf(partitions []*partition) (tokens []string) {
	for _, p := range partitions {
		tokens = append(tokens, p.token)
	}
	return tokens
}
