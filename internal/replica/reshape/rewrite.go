package reshape

import (
	"bytes"
	"context"
	"encoding/json"
	"slices"
	"strings"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/shape"
	"github.com/tideline-cdc/tideline/internal/source"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
)

// forgotten takes the place of a dead letter's error.
const forgotten = "the error was removed when the filters or masks changed, since it may quote what they keep back"

// maxProofs is how many changes of one item are held against the source, at up to
// three reads each. One commit has stored them all, so one proof serves for all.
const maxProofs = 4

// A rewriter brings stored changes from one state into the next.
type rewriter struct {
	term      metadata.Term
	shape     *shape.Shape
	history   shape.History
	selection schema.Selection
	replica   bool
	doubtful  bool
	// tables are those whose changes must be rewritten, by name in lower case.
	tables map[string]step
}

// A step has the records of a table's changes under the old settings and the new.
type step struct{ from, to shape.Record }

func newRewriter(p *metadata.Pipeline, db *source.Database, old, next state, replica bool) *rewriter {
	r := &rewriter{
		term: p.Term, shape: db.Shape(), history: db.History, selection: schema.Select(p.Settings.Source),
		replica: replica, doubtful: old.Doubtful, tables: make(map[string]step),
	}
	for _, forms := range []map[string]form{old.Tables, next.Tables} {
		for table := range forms {
			from, to := old.Tables[table], next.Tables[table]
			if old.Doubtful || !from.equal(to) {
				r.tables[table] = step{from.record(table), to.record(table)}
			}
		}
	}
	return r
}

func (r *rewriter) concerns(table string) bool {
	_, found := r.tables[strings.ToLower(table)]
	return found
}

// rewriteAll takes the dead letters first, since an operator can move one to a queue at any time.
func (r *rewriter) rewriteAll(ctx context.Context, store *metadata.Store, basis metadata.Fact) error {
	if len(r.tables) == 0 {
		return nil
	}
	letters, err := store.DeadLetters(ctx, r.term.Pipeline)
	if err != nil {
		return err
	}
	// A skipped change has its queue's error, which can be that of a write of several tables.
	letters = slices.DeleteFunc(letters, func(l metadata.DeadLetter) bool {
		return !r.concerns(l.Table) && l.Reason != metadata.Skipped
	})
	for i := range letters {
		letters[i].Error = forgotten
	}
	if err := store.RewriteDeadLetters(ctx, r.term, basis, letters, r.letter); err != nil {
		return err
	}
	keys, err := store.Keys(ctx, r.term.Pipeline)
	if err != nil {
		return err
	}
	if err := store.ForgetErrors(ctx, r.term, basis, keys); err != nil {
		return err
	}
	keys = slices.DeleteFunc(keys, func(key metadata.Key) bool { return !r.concerns(key.Table) })
	if err := store.RewriteQueues(ctx, r.term, basis, keys, r.item); err != nil {
		return err
	}
	return store.UpdateNotes(ctx, r.term, func(n *metadata.Notes) { n.Sinks = nil })
}

// letter returns nil for a dead letter of which nothing is left.
func (r *rewriter) letter(ctx context.Context, item metadata.Item) (data []byte, err error) {
	item.Data, err = r.item(ctx, item)
	if err != nil {
		return nil, err
	}
	if change, err := item.Change(); err == nil && shape.IsWithdrawn(&change) {
		return nil, nil
	}
	return item.Data, nil
}

// A line is one change of an item.
type line struct {
	change tideline.Change
	// record is nil unless the change has been rewritten before.
	record *shape.Record
}

// item leaves a damaged item as it is. Nothing delivers that.
func (r *rewriter) item(ctx context.Context, item metadata.Item) ([]byte, error) {
	lines, whole := parse(item)
	if !whole || !r.concerns(lines[0].change.Table) {
		return item.Data, nil
	}
	step := r.tables[strings.ToLower(lines[0].change.Table)]
	if r.doubtful {
		plain, err := r.unproven(ctx, lines, step.from.Masked)
		if err != nil {
			return nil, err
		}
		step.from.Masked = without(step.from.Masked, plain)
	}
	texts := make([][]byte, len(lines))
	for i, l := range lines {
		if l.record == nil {
			l.record = &step.from
		}
		change, record, err := r.shape.Reshape(l.change, *l.record, step.to, r.replica)
		if err != nil {
			return nil, err
		}
		change, keep := r.selection.Trim(change)
		if !keep {
			change = shape.Withdraw(change)
		}
		texts[i] = format(&change, record)
	}
	return bytes.Join(texts, []byte{'\n'}), nil
}

// unproven returns those of the masked columns whose values the source does not
// show to be hashes. Hashing those twice does less harm than a leak.
func (r *rewriter) unproven(ctx context.Context, lines []line, masked []string) ([]string, error) {
	var doubtful, proven []string
	proofs := 0
	for _, l := range slices.Backward(lines) { // the source is likelier to have a late one's row
		if l.record != nil || shape.IsUndecided(&l.change) {
			continue
		}
		open := without(r.shape.Doubtful(&l.change, masked), proven)
		doubtful = append(doubtful, without(open, doubtful)...)
		if len(open) == 0 || proofs >= maxProofs {
			continue
		}
		found, err := r.shape.Proven(ctx, &l.change, open, r.history)
		if err != nil {
			return nil, err
		}
		proven = append(proven, found...)
		proofs++
	}
	return without(doubtful, proven), nil
}

func without(names, others []string) []string {
	return slices.DeleteFunc(slices.Clone(names), func(name string) bool { return slices.Contains(others, name) })
}

func parse(item metadata.Item) (lines []line, whole bool) {
	for _, one := range item.Split() {
		var rest struct {
			Record *shape.Record `json:"shaped"`
		}
		change, err := one.Change()
		if err != nil || json.Unmarshal(one.Data, &rest) != nil {
			return nil, false
		}
		lines = append(lines, line{change, rest.Record})
	}
	return lines, true
}

// format adds the record to the change's JSON, as a member that its other readers ignore.
func format(c *tideline.Change, record shape.Record) []byte {
	member, _ := json.Marshal(record) // it holds nothing that JSON cannot
	text := bytes.TrimSuffix(metadata.ItemOf(c).Data, []byte("}"))
	return slices.Concat(text, []byte(`,"shaped":`), member, []byte("}"))
}
