package replica

import (
	"context"
	"slices"
	"sync/atomic"

	"golang.org/x/sync/singleflight"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink"
)

// leftOut knows the columns that the stream watches and source.columns leaves
// out. The target may have their values from before, and they are not its own,
// so a backfill must remove them.
//
// It asks the source once. A sink is opened anew for new settings, and a column
// that the source gains later was left out from its beginning.
type leftOut struct {
	source  sink.Source
	asking  singleflight.Group
	watched atomic.Pointer[map[string][]string]
}

// clearIn has each row that was read from the source clear those columns.
func (l *leftOut) clearIn(ctx context.Context, rows []*Row) error {
	var last *tideline.Change
	var names []string
	for _, row := range rows {
		for i := range row.steps {
			s := &row.steps[i]
			if !s.Snapshot || s.Op == tideline.Delete {
				continue
			}
			if last == nil || last.Table != s.Table || !slices.Equal(last.Columns, s.Columns) {
				var err error
				names, err = l.of(ctx, s.Table, s.Columns)
				if err != nil {
					return err
				}
				last = s.Change
			}
			s.clears = append(s.clears, names...)
		}
	}
	return nil
}

// LeftOut names the columns of a delivered table that source.columns leaves out.
func (r Rules) LeftOut(ctx context.Context, table schema.Table) ([]string, error) {
	if r.leftOut == nil {
		return nil, nil
	}
	return r.leftOut.of(ctx, table.Name, table.Columns)
}

func (l *leftOut) of(ctx context.Context, table string, delivered []tideline.Column) ([]string, error) {
	if l.watched.Load() == nil {
		_, err, _ := l.asking.Do("", func() (any, error) {
			origin, err := l.source.Origin(ctx)
			if err == nil {
				l.watched.Store(&origin.Watched)
			}
			return nil, err
		})
		if err != nil {
			return nil, sink.Transient(err, "cannot read the source's schema")
		}
	}
	watched := (*l.watched.Load())[table]
	return slices.DeleteFunc(slices.Clone(watched), func(name string) bool {
		return slices.ContainsFunc(delivered, func(c tideline.Column) bool { return c.Name == name })
	}), nil
}
