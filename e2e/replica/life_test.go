package replica_test

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"cloud.google.com/go/spanner"

	"github.com/tideline-cdc/tideline/internal/dev/devstack"
	"github.com/tideline-cdc/tideline/internal/dev/testbed"
	"github.com/tideline-cdc/tideline/internal/protocol"
)

var lifeSeed = flag.Uint64("life.seed", 1, "the seed of TestAReplicaOutlivesRandomMishapsWithNoOperator")

// A life is a replica to which things happen.
type life struct {
	*shop
	random  *rand.Rand
	workers []*devstack.Process
	restore func()
	events  int
}

func (l *life) row() int { return 5 + l.random.IntN(35) }

func (l *life) mishaps() []func() string {
	return []func() string{
		func() string {
			l.restore()
			return "the replica is restored"
		},
		func() string {
			l.inReplica("TRUNCATE items")
			return "a table is emptied"
		},
		func() string {
			l.inReplica(fmt.Sprintf("UPDATE items SET name = 'edited' WHERE id = %d; DELETE FROM items WHERE id = %d",
				l.row(), l.row()))
			return "rows are edited by hand"
		},
		func() string {
			l.migrate(fmt.Sprintf("ALTER TABLE others ADD COLUMN c%d INT64 DEFAULT (7)", l.events))
			return "a column is added with a default"
		},
		func() string {
			i := l.random.IntN(len(l.workers))
			l.workers[i].Kill()
			l.workers[i] = l.StartWorker()
			return "a worker is killed"
		},
	}
}

func TestAReplicaOutlivesRandomMishapsWithNoOperator(t *testing.T) {
	testbed.LongIf(t, true)
	t.Parallel()
	t.Log("seed", *lifeSeed)
	l := &life{shop: newShop(t, googleSQL, auto, 40, "items", "others"), random: rand.New(rand.NewPCG(*lifeSeed, 0))}
	replica := intoPostgres(l.shop)
	l.Settings.Audit.Every = often
	l.workers = []*devstack.Process{l.StartWorker(), l.StartWorker()}
	l.Start()
	l.untilWatched()

	const seasons = 3
	for range seasons {
		l.restore = l.backUp("items")
		mishaps := l.mishaps()
		// They overlap with each other's mending.
		for _, i := range l.random.Perm(len(mishaps)) {
			l.events++
			l.UntilWatermarkPasses(l.apply(
				put("items", l.row(), fmt.Sprint("event ", l.events), 0),
				spanner.Delete("items", spanner.Key{l.row()})))
			t.Log(mishaps[i]())
		}
		calm := time.Now()
		l.UntilStatus("every table has been proved equal since", func(s protocol.Status) bool {
			unproved := func(a protocol.TableAudit) bool { return a.EqualAt.Before(calm) }
			return isConsistent(s) && !slices.ContainsFunc(s.Audits, unproved)
		})
		l.requireSameNames(replica)
		l.requireVerify(0, nil)
	}
}
