package metadata

import (
	"time"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/protocol"
)

// SourceNotes are what the last review of the source's schema tells every worker,
// and status. They are written together with the baseline, from which they derive.
type SourceNotes struct {
	// Retention is the stream's, which may have changed since the pipeline began.
	Retention tideline.Duration `json:"retention,omitempty"`
	// Notices are worth knowing, and need no action.
	Notices []string `json:"notices,omitempty"`

	// IsReplica is true if the sink keeps one. OwedTables counts its tables that are owed
	// a backfill or a comparison, and Debts has the first few.
	IsReplica  bool            `json:"isReplica,omitempty"`
	OwedTables int             `json:"owedTables,omitempty"`
	Debts      []protocol.Debt `json:"debts,omitempty"`

	// Changed is when the watched tables and columns were first seen as they are,
	// and Digest is a hash of their names.
	Changed time.Time `json:"changed,omitzero"`
	Digest  string    `json:"digest,omitempty"`
	// Refused are the tables of which nothing may be delivered, after a rename.
	Refused []string `json:"refused,omitempty"`
	// Twins are the tables, in order of name, whose changes wait until Seen has passed
	// them: up to then Refused accounts for every rename. Blind says that it never will.
	Twins []string  `json:"twins,omitempty"`
	Seen  time.Time `json:"seen,omitzero"`
	Blind bool      `json:"blind,omitempty"`
}
