package schema

// A Link is an enforced foreign key or interleaving: while a row of Child
// exists, so does the row of Parent that it refers to.
type Link struct {
	// Name is empty for an interleaving.
	Name          string
	Child, Parent string
	// Columns are the child's, and ParentColumns those that they refer to.
	Columns, ParentColumns []string
	// Cascades is true if deleting a parent deletes its children.
	Cascades bool
}
