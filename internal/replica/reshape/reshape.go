// Package reshape keeps what a pipeline has stored in step with its filters and
// masks. No worker serves a pipeline before [Ensure] has returned, so a change
// that comes out of a queue needs no second look.
//
// A fact says in which shape the queues and dead letters are. When the settings
// differ from it, every stored change of the tables concerned is rewritten, with a
// record of its own of what is masked, and only then is the fact replaced. So work
// that is cut short, or done by several workers at once, hashes nothing twice.
package reshape

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/shape"
	"github.com/tideline-cdc/tideline/internal/sink/builtin"
	"github.com/tideline-cdc/tideline/internal/source"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
)

const shapeFact = "shape"

// A state is the shape of the stored changes that have no record of their own. Its JSON is stored.
type state struct {
	// Tables are by name in lower case.
	Tables map[string]form `json:"tables,omitempty"`
	// Delivered is source.tables.
	Delivered tideline.Filter `json:"delivered,omitzero"`
	// Key is the fingerprint of the key that hashes were last made with.
	Key string `json:"key,omitempty"`
	// Doubtful is true if the pipeline has had other settings that left no trace,
	// so that a stored change may be from before a mask.
	Doubtful bool `json:"doubtful,omitempty"`
	// Debt is what a replica is owed.
	Debt debt `json:"debt"`
}

// A form is the settings that decide what is left of one table's changes.
type form struct {
	Where   string                   `json:"where,omitempty"`
	Mask    map[string]tideline.Mask `json:"mask,omitempty"`
	Columns tideline.Filter          `json:"columns,omitzero"`
}

func formsOf(settings tideline.Source) map[string]form {
	forms := make(map[string]form)
	change := func(table string, set func(*form)) {
		f := forms[strings.ToLower(table)]
		set(&f)
		forms[strings.ToLower(table)] = f
	}
	for table, where := range settings.Where {
		change(table, func(f *form) { f.Where = where })
	}
	for table, mask := range settings.Mask {
		mask = maps.Clone(mask)
		maps.DeleteFunc(mask, func(_ string, m tideline.Mask) bool { return m == tideline.MaskPass })
		change(table, func(f *form) { f.Mask = mask })
	}
	for table, columns := range settings.Columns {
		change(table, func(f *form) { f.Columns = columns })
	}
	return forms
}

// Differs reports whether two settings leave different things of a table's changes.
func Differs(table string, a, b tideline.Source) bool {
	return !formsOf(a)[strings.ToLower(table)].equal(formsOf(b)[strings.ToLower(table)])
}

func (f form) equal(other form) bool {
	return f.Where == other.Where && maps.Equal(f.Mask, other.Mask) &&
		slices.Equal(f.Columns.Include, other.Columns.Include) && slices.Equal(f.Columns.Exclude, other.Columns.Exclude)
}

// record returns what a shape with this form does to a change.
func (f form) record(table string) shape.Record {
	settings := tideline.Source{Mask: map[string]map[string]tideline.Mask{table: f.Mask}}
	if f.Where != "" {
		settings.Where = map[string]string{table: f.Where}
	}
	return shape.New(settings, nil).Record(table)
}

func (s state) text() string {
	text, _ := json.Marshal(s) // it holds nothing that JSON cannot
	return string(text)
}

// load stores the state first, if the pipeline has none yet.
func load(ctx context.Context, store *metadata.Store, p *metadata.Pipeline) (s state, fact metadata.Fact, err error) {
	fact, err = store.Fact(ctx, p.Pipeline, shapeFact)
	if err != nil {
		return s, fact, err
	}
	if fact.Value != "" {
		if err := json.Unmarshal([]byte(fact.Value), &s); err != nil {
			return s, fact, fmt.Errorf("the stored shape of the queues: %w", err)
		}
		return s, fact, nil
	}
	s = state{Tables: formsOf(p.Settings.Source), Delivered: p.Settings.Source.Tables, Doubtful: p.Epoch > 1}
	err = store.ReplaceFact(ctx, p.Term, fact, s.text())
	if errors.Is(err, metadata.ErrFactChanged) {
		return load(ctx, store, p)
	}
	fact.Value = s.text()
	return s, fact, err
}

// Prepare must precede a new term of a stored pipeline, which replaces its
// settings. It reports whether the next ones shape any table differently.
func Prepare(
	ctx context.Context, store *metadata.Store, p *metadata.Pipeline, next tideline.Source,
) (differs bool, err error) {
	s, _, err := load(ctx, store, p)
	return !maps.EqualFunc(s.Tables, formsOf(next), form.equal), err
}

// Ensure returns once db has the pipeline's mask key, and all that is stored is in
// db's shape. That can take as long as reading the queues. Another key is a [KeyError].
func Ensure(ctx context.Context, store *metadata.Store, p *metadata.Pipeline, db *source.Database) error {
	for {
		err := ensure(ctx, store, p, db)
		if !errors.Is(err, metadata.ErrFactChanged) {
			return err
		}
	}
}

func ensure(ctx context.Context, store *metadata.Store, p *metadata.Pipeline, db *source.Database) error {
	key, err := adoptKey(ctx, store, p, db.Shape())
	if err != nil {
		return err
	}
	old, fact, err := load(ctx, store, p)
	if err != nil {
		return err
	}
	replica := builtin.IsTable(p.Settings.Sink.Type)
	next := state{Tables: formsOf(p.Settings.Source), Delivered: p.Settings.Source.Tables, Key: cmp.Or(key, old.Key)}
	if replica {
		next.Debt = owe(old, next, p.Settings.Sink.SoftDelete)
	}
	if next.text() == fact.Value {
		return nil
	}
	r := newRewriter(p, db, old, next, replica)
	if err := r.rewriteAll(ctx, store, fact); err != nil {
		return err
	}
	return store.ReplaceFact(ctx, p.Term, fact, next.text())
}
