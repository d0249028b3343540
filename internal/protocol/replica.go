package protocol

import "time"

// Work is what a replica's table can be owed.
type Work string

// The kinds of work.
const (
	WorkCopy       Work = "backfill"
	WorkComparison Work = "comparison"
)

// A Debt is work without which a replica's table may be wrong.
type Debt struct {
	Table  string    `json:"table"`
	Work   Work      `json:"work"`
	Reason string    `json:"reason"`
	Since  time.Time `json:"since"`
	// Progress says what the work does or waits for.
	Progress string `json:"progress,omitempty"`
}

// A TableAudit is the result of a table's last comparison with its source.
type TableAudit struct {
	Table string `json:"table,omitempty"`
	// At is when that began, and EqualAt when the last began that left no row wrong or unchecked.
	At      time.Time `json:"at,omitzero"`
	EqualAt time.Time `json:"equalAt,omitzero"`
	// OverdueAt is two intervals after EqualAt. It is zero if the audit is turned off.
	OverdueAt time.Time `json:"overdueAt,omitzero"`

	Rows      int64 `json:"rows,omitempty"`
	Mended    int64 `json:"mended,omitempty"`
	Differing int64 `json:"differing,omitempty"`
	Unchecked int64 `json:"unchecked,omitempty"`
	// Foreign counts the rows that the source lacks, and that the pipeline did not write.
	Foreign int64 `json:"foreign,omitempty"`
	// Comparing counts the rows of a comparison that is under way.
	Comparing *int64 `json:"comparing,omitempty"`
}
