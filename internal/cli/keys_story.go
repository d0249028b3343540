package cli

import (
	"context"
	"io"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/control/preflight"
	"github.com/tideline-cdc/tideline/internal/replica/drift"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/shape"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/builtin"
	"github.com/tideline-cdc/tideline/internal/source"
	"github.com/tideline-cdc/tideline/internal/stream/rowcodec"
)

// This file tells what has happened to one row, for `keys find`.

// A story is a key with its row on both sides.
type story struct {
	keyView
	Source sourceRow `json:"source"`
	// Replica is nil for a sink that keeps no rows.
	Replica *replicaRow `json:"replica,omitempty"`
	// DeadLetters has the IDs of the row's changes that are set aside.
	DeadLetters []string `json:"deadLetters,omitempty"`
}

// A sighting is a row on one side. Error says why that could not be read, as this shell may lack the access.
type sighting struct {
	Found  bool            `json:"found"`
	Values tideline.Values `json:"values,omitempty"`
	Error  string          `json:"error,omitempty"`
}

// A sourceRow has its values masked, as the sink is to get them.
type sourceRow struct {
	sighting
	Filter filterVerdict `json:"filter,omitempty"`
}

type replicaRow struct {
	sighting
	Version time.Time `json:"version,omitzero"`
}

type filterVerdict string

const (
	filterPasses    filterVerdict = "passes"
	filterLeavesOut filterVerdict = "leavesOut"
	filterFails     filterVerdict = "fails"
)

// openShaped returns the source, with the columns left out that the pipeline withholds.
func (p *pipeline) openShaped(ctx context.Context) (*source.Database, error) {
	config := p.survey.Pipeline.Settings.Source
	stored, err := drift.Load(ctx, p.store, p.name)
	if err != nil {
		return nil, p.explain(err)
	}
	db, err := source.Open(ctx, config)
	if err != nil {
		return nil, err
	}
	if err := stored.Withhold(db, config); err != nil {
		db.Close()
		return nil, err
	}
	return db, nil
}

func (p *pipeline) tell(
	ctx context.Context, db *source.Database, table schema.Table, row rowcodec.Change, view keyView,
) (story, error) {
	s := story{keyView: view, Source: readSourceRow(ctx, db, table, row.Key)}
	if builtin.IsTable(p.survey.Pipeline.Settings.Sink.Type) {
		stored, err := p.readReplicaRow(ctx, db, table, row.Key)
		s.Replica = &replicaRow{sighting{Found: stored.Found, Values: stored.Values}, stored.Version}
		if err != nil {
			s.Replica.Error = err.Error()
		}
	}
	letters, err := p.store.DeadLetters(ctx, p.name)
	for _, letter := range letters {
		if rowcodec.RowOf(letter.Table, letter.KeyJSON) == row.Row {
			s.DeadLetters = append(s.DeadLetters, letter.ID)
		}
	}
	return s, p.explain(err)
}

func readSourceRow(ctx context.Context, db *source.Database, table schema.Table, key tideline.Key) (row sourceRow) {
	_, err := db.Lookup(ctx, table, []tideline.Key{key}, time.Time{}, func(read rowcodec.Change) error {
		row.Found = true
		switch {
		case shape.IsUndecided(&read.Change):
			row.Filter = filterFails
		case read.New == nil:
			row.Filter = filterLeavesOut
		default:
			row.Filter, row.Values = filterPasses, read.New
		}
		return nil
	})
	if err != nil {
		row.Error = err.Error()
	}
	return row
}

func (p *pipeline) readReplicaRow(
	ctx context.Context, db *source.Database, table schema.Table, key tideline.Key,
) (sink.Row, error) {
	target, err := preflight.Sinks{}.Open(ctx, p.name, p.survey.Pipeline.Settings, db, sink.Hooks{})
	if err != nil {
		return sink.Row{}, err
	}
	defer target.(io.Closer).Close()
	rows, err := target.(sink.Replica).Lookup(ctx, table, []tideline.Key{key})
	if err != nil {
		return sink.Row{}, err
	}
	return rows[0], nil
}

func (s sighting) String() string {
	switch {
	case s.Error != "":
		return "cannot be read: " + s.Error
	case !s.Found:
		return "no such row"
	default:
		return string(s.Values)
	}
}

func (s story) render() string {
	inSource := s.Source.String()
	switch s.Source.Filter {
	case filterLeavesOut:
		inSource = "has the row, and source.where leaves it out"
	case filterFails:
		inSource = "has the row, and source.where fails on it"
	}
	rows := [][]string{{"Source", inSource}}
	if s.Replica != nil {
		rows = append(rows, []string{"Replica", s.Replica.String()})
	}
	if s.Replica != nil && s.Replica.Error == "" {
		version := "none: the pipeline has not written the row"
		if !s.Replica.Version.IsZero() {
			version = formatTime(s.Replica.Version)
		}
		rows = append(rows, []string{"Version", version})
	}
	for _, id := range s.DeadLetters {
		rows = append(rows, []string{"Dead letter", id})
	}
	return "\n" + columns(rows...)
}
