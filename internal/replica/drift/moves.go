package drift

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/source"
)

// This file follows tables through renames. Settings go by name and a stream follows
// the table, so when two tables swap names, each gets the other's settings. Spanner
// shows no table's identity: a rename is known from the list of statements, or from
// one table's columns turning up under another's name.

// A Move says that the rows which were called From are called To.
type Move struct {
	From string    `json:"from"`
	To   string    `json:"to"`
	At   time.Time `json:"at"`
	// Withheld is what [Table.Withheld] was of From.
	Withheld []string `json:"withheld,omitempty"`
	// Exposes is true if the settings deliver of To what they keep back of From.
	// Nothing is then delivered under either name.
	Exposes bool `json:"exposes,omitempty"`
}

func (m Move) String() string {
	return fmt.Sprintf("table %[1]q has been renamed to %[2]q, "+
		"for which the file keeps back less, so nothing is delivered under either name. "+
		"Give both the same settings; or if the file is right, "+
		"set `source.acceptRenamesUntil: %[3]s`. Then run `tideline apply FILE`",
		m.From, m.To, m.At.UTC().Truncate(time.Second).Add(time.Second).Format(time.RFC3339))
}

func (m Move) same(other Move) bool {
	return strings.EqualFold(m.From, other.From) && strings.EqualFold(m.To, other.To)
}

// refused returns the tables of which nothing may be delivered.
func (b Baseline) refused() (tables []string) {
	for _, m := range b.Moves {
		if m.Exposes {
			tables = append(tables, m.From, m.To)
		}
	}
	return slices.Compact(slices.Sorted(slices.Values(tables)))
}

// accepts reports whether the settings vouch for the names that tables had at a time.
func accepts(config tideline.Source, at time.Time) bool {
	return !at.After(config.AcceptRenamesUntil.Time)
}

// A leak is what would get out if one table's rows had another's name.
type leak struct {
	// broad is true if that is whole rows, or columns that cannot be named.
	broad   bool
	columns []string
}

func (l leak) exists() bool { return l.broad || len(l.columns) > 0 }

func (r *review) leak(m Move) (l leak) {
	config := r.settings.Source
	if !r.selection.Table(m.To) {
		return l
	}
	fromWhere, _ := entry(config.Where, m.From)
	toWhere, _ := entry(config.Where, m.To)
	from, _ := entry(config.Columns, m.From)
	to, _ := entry(config.Columns, m.To)
	if !r.selection.Table(m.From) || fromWhere != "" && fromWhere != toWhere ||
		len(from.Include) > 0 && len(to.Include) == 0 {
		return leak{broad: true}
	}
	masks, _ := masksOf(config, m.From)
	for _, column := range slices.Concat(from.Exclude, to.Include, sortedKeys(masks), m.Withheld) {
		withheld := slices.Contains(m.Withheld, column) && withholdsIfNew(config, m.From, column)
		if (withheld || r.hides(m.From, column)) && !r.hidesAsMuch(m, column) {
			l.columns = append(l.columns, column)
		}
	}
	return l
}

// hidesAsMuch reports whether a column is hidden under a table's new name, and not only in other parts than before.
func (r *review) hidesAsMuch(m Move, column string) bool {
	maskUnder := func(table string) tideline.Mask {
		masks, _ := masksOf(r.settings.Source, table)
		mask, _ := entry(masks, column)
		return mask
	}
	if schema.IsByPaths(maskUnder(m.To)) && r.selection.Column(m.To, column) {
		return maskUnder(m.To) == maskUnder(m.From) && r.selection.Column(m.From, column)
	}
	return r.hides(m.To, column)
}

// hides reports whether the settings exclude or mask a column.
func (r *review) hides(table, column string) bool {
	masks, _ := masksOf(r.settings.Source, table)
	mask, named := entry(masks, column)
	return named && mask != tideline.MaskPass || !r.selection.Column(table, column)
}

// follow adds a rename to the moves. Rows that had come to its old name go on to its new one.
func follow(moves []Move, rename Move) []Move {
	var kept, added []Move
	inPassing := false
	for _, m := range moves {
		if strings.EqualFold(m.To, rename.From) {
			added = append(added, Move{From: m.From, To: rename.To, At: rename.At, Withheld: m.Withheld})
			if m.At.Equal(rename.At) { // so no record has that name
				inPassing = true
				continue
			}
		}
		kept = append(kept, m)
	}
	if !inPassing {
		added = append(added, rename)
	}
	for _, m := range added {
		if !strings.EqualFold(m.From, m.To) {
			kept = append(slices.DeleteFunc(kept, m.same), m)
		}
	}
	return kept
}

// findMoves returns the last baseline's moves together with the new ones: those of
// the statements, which are oldest first, and those that the columns suggest where
// no statement says what became of the table.
func (r *review) findMoves(statements []source.Statement) []Move {
	moves := slices.Clone(r.last.Moves)
	for _, s := range statements {
		for _, rename := range s.Renames() {
			withheld := r.last.Tables[spelling(r.last.Tables, rename.From)].Withheld
			moves = follow(moves, Move{From: rename.From, To: rename.To, At: rename.At, Withheld: withheld})
		}
	}
	for _, m := range r.evidentMoves() {
		explained := slices.ContainsFunc(statements, func(s source.Statement) bool { return mentions(s, m.From) })
		if !explained {
			moves = append(slices.DeleteFunc(moves, m.same), m)
		}
	}
	return moves
}

func mentions(s source.Statement, table string) bool {
	words := strings.FieldsFunc(s.Text, func(c rune) bool { return strings.ContainsRune(" ,()", c) })
	return schema.Among(words, table)
}

// evidentMoves finds a name that has come by another's columns, while one of the two
// has lost its own. Columns may have been added since, which go to the end.
func (r *review) evidentMoves() (moves []Move) {
	altered := r.altered()
	continues := func(name, earlier string) bool {
		now, old := r.outline.Tables[name], r.last.Tables[earlier]
		return len(old.Watched) > 0 && len(now.Watched) >= len(old.Watched) && now.Whole == old.Whole &&
			slices.Equal(now.Watched[:len(old.Watched)], old.Watched) && slices.Equal(now.Key, old.Key)
	}
	for _, from := range altered {
		for _, to := range altered {
			wereAlike := slices.Equal(r.last.Tables[from].Watched, r.last.Tables[to].Watched)
			if !wereAlike && continues(to, from) && (!continues(to, to) || !continues(from, from)) {
				moves = append(moves,
					Move{From: from, To: to, At: r.outline.At, Withheld: r.last.Tables[from].Withheld})
			}
		}
	}
	return moves
}

// judge drops the moves that do not matter, and marks those that expose data. A move
// that is harmless only in its own direction is kept, for when the settings are swapped too.
func (r *review) judge(moves []Move, exposures []Exposure) (judged []Move) {
	for _, m := range moves {
		leaks := r.leak(m).exists()
		refusedAlready := slices.ContainsFunc(exposures, func(e Exposure) bool {
			return e.New.Column == "" && strings.EqualFold(e.New.Table, m.To)
		})
		m.Exposes = leaks && !refusedAlready
		mayLeak := r.outline.At.Sub(m.At) < leftLife && r.leak(Move{From: m.To, To: m.From}).exists()
		if !accepts(r.settings.Source, m.At) && (leaks || mayLeak) {
			judged = append(judged, m)
		}
	}
	return judged
}
