package source

import "github.com/tideline-cdc/tideline/internal/shape"

// History returns this database as a shape's history.
func (d *Database) History() shape.History { return d.history }
