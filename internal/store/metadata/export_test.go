package metadata

// SetSweepPage sets how many partition rows one commit deletes.
func SetSweepPage(rows int) (restore func()) {
	before := sweepPage
	sweepPage = rows
	return func() { sweepPage = before }
}
