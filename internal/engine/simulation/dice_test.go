package simulation

import (
	"math/rand/v2"
	"sync"
	"time"
)

// A diceUse keeps the dice of one seed apart, so that what one use draws does not shift another.
type diceUse uint64

const (
	forPlan diceUse = iota
	forFaults
	forOperator
	forWorld
	forTimeline
	forFlicker
	forYear
)

// dice is a source of chance that goroutines can share.
type dice struct {
	mu     sync.Mutex
	random *rand.Rand
}

func newDice(seed uint64, use diceUse) *dice {
	return &dice{random: rand.New(rand.NewPCG(seed, uint64(use)))}
}

// fork returns dice of their own, for the price of one draw.
func (d *dice) fork() *dice { return newDice(uint64(d.below(1<<30)), forFaults) }

func (d *dice) below(n int) int {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.random.IntN(n)
}

func (d *dice) oneIn(n int) bool { return d.below(n) == 0 }

// within is any time up to most, each as likely as another.
func (d *dice) within(most time.Duration) time.Duration { return time.Duration(1 + d.below(int(most))) }

// upTo is as likely to be within a tenth of most as within a hundredth or a thousandth.
func (d *dice) upTo(most time.Duration) time.Duration { return d.within(most >> d.below(10)) }

func pick[T any](d *dice, among ...T) T { return among[d.below(len(among))] }
