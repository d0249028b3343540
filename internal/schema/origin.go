package schema

// An Origin is the change stream behind a pipeline's changes, before any filter.
type Origin struct {
	// Database is projects/P/instances/I/databases/D.
	Database string
	Stream   string
	// Capture is the stream's value_capture_type.
	Capture string
	// WholeRowsDDL makes the stream capture the whole row of an update. It is
	// empty if the stream does so already, or source.wholeRows makes up for that.
	WholeRowsDDL string
	// Watched lists each table's watched columns, in the table's order. Where the
	// stream watches a whole table that includes generated columns, which no change has.
	Watched map[string][]string
	// NotNull lists each table's columns that cannot be NULL.
	NotNull map[string][]string
}
