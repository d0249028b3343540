package schema

import "time"

// A Rename says that a table's rows went from one name to another at a time.
type Rename struct {
	From, To string
	At       time.Time
}
