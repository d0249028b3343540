// Package drift notices when the source's schema or a pipeline's settings change
// under what has been delivered: names that are gone, replica tables that need a
// backfill, new columns of tables with masks, and new or swapped names that may
// hold data which the settings keep back.
package drift

import (
	"bytes"
	"encoding/json"
	"fmt"
	"slices"
	"time"

	"github.com/tideline-cdc/tideline"
)

// A Baseline is what the last [Review] saw and found. It holds names, and no row
// data. It is stored, so its JSON must stay readable. The zero Baseline knows
// nothing, and the next review takes the source as it finds it.
type Baseline struct {
	// Through is the time up to which schema statements are accounted for.
	Through time.Time `json:"through,omitzero"`
	Stream  string    `json:"stream,omitempty"`
	ForAll  bool      `json:"forAll,omitempty"`
	// Tables are those that the stream watches, or lately did.
	Tables map[string]Table `json:"tables,omitempty"`
	// Missing are the names in the settings that the stream does not watch.
	Missing   []Name     `json:"missing,omitempty"`
	Exposures []Exposure `json:"exposures,omitempty"`
	Moves     []Move     `json:"moves,omitempty"`
	// Changed is when the watched tables and columns were first seen as they are.
	Changed time.Time `json:"changed,omitzero"`
	// Types is as in [source.Outline].
	Types uint32     `json:"types,omitempty"`
	News  []Addition `json:"news,omitempty"`
	// CopiedWithout are the columns that a copy of rows has lacked, since Spanner
	// was still giving them their default.
	CopiedWithout []Name `json:"copiedWithout,omitempty"`

	// Twins are the tables whose changes wait for the list of statements, in order of name.
	// Seen is set while there are any: the list is known to be whole up to then.
	Twins []string  `json:"twins,omitempty"`
	Seen  time.Time `json:"seen,omitzero"`
	// Unlisted says why the statements could not be listed, and Blind that this will last.
	Unlisted string `json:"unlisted,omitempty"`
	Blind    bool   `json:"blind,omitempty"`
	// Hidden says why the schema itself cannot be seen. All else is then out of date.
	Hidden string `json:"hidden,omitempty"`

	// Replica is true if the sink keeps one, and Manual if its backfills wait for an operator.
	Replica     bool   `json:"replica,omitempty"`
	Manual      bool   `json:"manual,omitempty"`
	Destination string `json:"destination,omitempty"`

	Retention tideline.Duration `json:"retention,omitempty"`
	// Emulated is true of Google's emulator, which streams no default of a new column.
	Emulated bool `json:"emulated,omitempty"`
}

// A Table is what a [Baseline] knows of one.
type Table struct {
	Key     []string `json:"key,omitempty"`
	Watched []string `json:"watched,omitempty"`
	Whole   bool     `json:"whole,omitempty"`
	// Delivered is empty if the settings leave the table out.
	Delivered []string `json:"delivered,omitempty"`
	// Former are the columns that were delivered once, and are not now.
	Former []string `json:"former,omitempty"`
	// Withheld are the watched columns that came after the table's mask, and that the settings do not name.
	Withheld []string `json:"withheld,omitempty"`
	Form     Form     `json:"form,omitzero"`

	// Left is when the stream was first seen not to watch it, and Dropped says
	// that it has been gone from the database since then.
	Left    time.Time `json:"left,omitzero"`
	Dropped bool      `json:"dropped,omitempty"`

	// Need is why it is owed a backfill, and Comparison why it is owed one of those.
	Need       Need `json:"need,omitzero"`
	Comparison Need `json:"comparison,omitzero"`
	// FilledAt is the time at which the last backfill read it.
	FilledAt time.Time `json:"filledAt,omitzero"`
}

// A Form is the settings that decide what a replica holds of a table.
type Form struct {
	Where  string `json:"where,omitempty"`
	Mask   string `json:"mask,omitempty"`
	Rename string `json:"rename,omitempty"`
	Naming string `json:"naming,omitempty"`
	// PassesNew is true if new columns are delivered in spite of Mask.
	PassesNew bool `json:"passesNew,omitempty"`
}

// Equal reports whether the two would be stored alike.
func (b Baseline) Equal(other Baseline) bool {
	own, _ := json.Marshal(b) // it holds nothing that JSON cannot
	others, _ := json.Marshal(other)
	return bytes.Equal(own, others)
}

// A Kind is a sort of [Finding].
type Kind string

const (
	// Missing is a name in the settings that the stream no longer watches.
	Missing Kind = "missingName"
	// Backfill is a table of which the replica is incomplete.
	Backfill Kind = "needsBackfill"
	// Exposed is a table that the [Guard] refuses.
	Exposed Kind = "mayExpose"
	// Renamed is a table whose rows have another's name, and not its settings.
	Renamed Kind = "renamed"
	// Withheld is a table with a mask, and new columns that are not delivered.
	Withheld Kind = "withheld"
	// Hidden is a schema that the pipeline's role sees only in part.
	Hidden Kind = "hidden"
)

// A Finding is something that an operator should know or do.
type Finding struct {
	Kind  Kind   `json:"kind"`
	Table string `json:"table"`
	// Text says what happened, and which command helps. It holds no row data.
	Text string `json:"text"`
}

// Findings returns what stands against the named pipeline, gravest first.
func (b Baseline) Findings(pipeline string) (findings []Finding) {
	if b.Hidden != "" {
		findings = append(findings, Finding{Kind: Hidden, Text: "source.role: " + b.Hidden})
	}
	for _, m := range b.Moves {
		if m.Exposes {
			findings = append(findings, Finding{Renamed, m.To, m.String()})
		}
	}
	for _, e := range b.Exposures {
		if b.watches(e.New) {
			findings = append(findings, Finding{Exposed, e.New.Table, e.String()})
		}
	}
	for _, name := range sortedKeys(b.Tables) {
		if t := b.Tables[name]; len(t.Withheld) > 0 && len(t.Delivered) > 0 {
			findings = append(findings, Finding{Withheld, name, withheldText(name, t.Withheld)})
		}
	}
	for _, n := range b.Missing {
		findings = append(findings, Finding{Missing, n.Table, fmt.Sprintf(
			"%s names %s, which stream %s no longer watches; have the stream watch it again, "+
				"or remove the name and run `tideline apply FILE`",
			n.Field, n, b.Stream)})
	}
	for _, name := range sortedKeys(b.Tables) {
		t := b.Tables[name]
		if !t.Need.Exists() || len(t.Delivered) == 0 {
			continue
		}
		text := fmt.Sprintf("table %s needs a backfill, since %s", name, t.Need.reason())
		text += b.BackfillAdvice(pipeline, name)
		findings = append(findings, Finding{Backfill, name, text})
	}
	return findings
}

// BackfillAdvice is the end of the text of a [Backfill] finding.
func (b Baseline) BackfillAdvice(pipeline, table string) string {
	if b.Manual {
		return fmt.Sprintf("; run `tideline backfill %s %s`", pipeline, table)
	}
	return "; the pipeline begins that by itself"
}

func (b Baseline) watches(n Name) bool {
	t := b.Tables[n.Table]
	return len(t.Watched) > 0 && (n.Column == "" || slices.Contains(t.Watched, n.Column))
}

// trusts reports whether a table, or a column if one is given, was seen at a
// time when it could not have been another's new name.
func (b Baseline) trusts(table, column string) bool {
	t, known := b.Tables[table]
	if column != "" {
		known = slices.Contains(t.Watched, column) || slices.Contains(t.Former, column)
	}
	return known &&
		!slices.ContainsFunc(b.Exposures, func(e Exposure) bool { return e.New == Name{Table: table, Column: column} })
}
