package bigquery

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	rest "google.golang.org/api/bigquery/v2"

	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/layout"
)

// Check implements [sink.Checker].
func (s *Sink) Check(ctx context.Context) error {
	origin, err := s.source.Origin(ctx)
	if err != nil {
		return layout.Unreadable(err)
	}
	if origin.WholeRowsDDL != "" {
		return sink.NeedsOperator(nil, "BigQuery needs the whole row of an update, "+
			"and stream %q captures %s; remove `source.wholeRows: false`, or run %s",
			origin.Stream, origin.Capture, origin.WholeRowsDDL)
	}
	if _, err := s.api.Datasets.Get(s.project, s.datasetID).Context(ctx).Do(); err != nil {
		return s.classifyAPI(err, "")
	}
	tables, err := s.targets.Read(ctx)
	if err != nil {
		return err
	}
	var expiring atomic.Pointer[sink.Warning]
	err = forEachTable(tables, func(table schema.Table) error {
		err := s.checkTable(ctx, table, tables)
		if warning, ok := errors.AsType[sink.Warning](err); ok {
			expiring.Store(&warning)
			return nil
		}
		return s.classifyAPI(err, table.Name)
	})
	if warning := expiring.Load(); err == nil && warning != nil {
		return *warning
	}
	return err
}

func (s *Sink) checkTable(ctx context.Context, table schema.Table, all []schema.Table) error {
	name, _, err := s.names(table.Name)
	if err := errors.Join(err, s.distinct(table.Name, all)); err != nil {
		return err
	}
	inspect := s.inspect
	if s.isReplica {
		inspect = s.inspectReplica
	}
	existing, _, err := inspect(ctx, table, name)
	if existing == nil || err != nil {
		return err
	}
	granted, err := s.mayWrite(ctx, name)
	switch expiry := time.UnixMilli(existing.ExpirationTime).UTC(); {
	case err != nil:
		return err
	case !granted:
		return s.mayNotWrite(nil, name)
	case existing.ExpirationTime > 0 && expiry.Before(never):
		return sink.Warning(fmt.Sprintf("BigQuery will delete table %q on %s; "+
			"to keep it, run ALTER TABLE %s SET OPTIONS (expiration_timestamp = NULL)",
			name, expiry.Format(time.DateOnly), s.quoted(name)))
	default:
		return nil
	}
}

func (s *Sink) mayWrite(ctx context.Context, name string) (bool, error) {
	request := &rest.TestIamPermissionsRequest{Permissions: []string{appendPermission}}
	granted, err := s.api.Tables.TestIamPermissions(s.dataset.Name+"/tables/"+name, request).Context(ctx).Do()
	return err == nil && len(granted.Permissions) > 0, err
}
