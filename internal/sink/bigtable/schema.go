package bigtable

import (
	"context"
	"errors"
	"math"
	"strings"
	"time"

	"cloud.google.com/go/bigtable/admin/apiv2/adminpb"
	"google.golang.org/api/iterator"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/replica"
)

const forever = time.Duration(math.MaxInt64)

type families = map[string]*adminpb.ColumnFamily

func wantedRule(family string) *adminpb.GcRule {
	if family == deletedFamily {
		return &adminpb.GcRule{Rule: &adminpb.GcRule_MaxAge{MaxAge: durationpb.New(replica.TombstoneLife)}}
	}
	return &adminpb.GcRule{Rule: &adminpb.GcRule_MaxNumVersions{MaxNumVersions: 1}}
}

// inspect returns the families that the sink has to create, and whether the table exists.
func (s *Sink) inspect(ctx context.Context) (missing families, exists bool, err error) {
	table, err := s.admin.GetTable(ctx,
		&adminpb.GetTableRequest{Name: s.resource.Name, View: adminpb.Table_SCHEMA_VIEW})
	exists = err == nil
	if status.Code(err) == codes.NotFound && !s.fixed {
		// The instance may be what is missing.
		instance, _, _ := strings.Cut(s.resource.Name, "/tables/")
		_, err = s.admin.ListTables(ctx, &adminpb.ListTablesRequest{Parent: instance}).Next()
	}
	if err != nil && !errors.Is(err, iterator.Done) {
		return nil, false, err
	}
	missing = make(families)
	for _, name := range []string{dataFamily, liveFamily, deletedFamily} {
		switch family, ok := table.GetColumnFamilies()[name]; {
		case !ok && s.fixed:
			return nil, exists, sink.NeedsOperator(nil, "Bigtable table %q lacks column "+
				"family %q and sink.fixedSchema is set; create it", s.resource.Name, name)
		case !ok:
			missing[name] = &adminpb.ColumnFamily{GcRule: wantedRule(name)}
		case family.GetValueType().GetAggregateType() != nil:
			return nil, exists, sink.NeedsOperator(nil, "column family %q of Bigtable table %q is an aggregate, "+
				"whose cells cannot be set; use another table", name, s.resource.Name)
		case lifetime(family.GetGcRule()) < lifetime(wantedRule(name)):
			return nil, exists, sink.NeedsOperator(nil,
				"column family %q of Bigtable table %q discards cells too early; "+
					"%q must keep them for %d days, and the others for ever", name,
				s.resource.Name, deletedFamily, replica.TombstoneDays)
		}
	}
	return missing, exists, nil
}

// lifetime returns how long a rule keeps a column's only cell.
func lifetime(rule *adminpb.GcRule) time.Duration {
	switch rule := rule.GetRule().(type) {
	case *adminpb.GcRule_MaxAge:
		return rule.MaxAge.AsDuration()
	case *adminpb.GcRule_Union_:
		shortest := forever
		for _, child := range rule.Union.GetRules() {
			shortest = min(shortest, lifetime(child))
		}
		return shortest
	case *adminpb.GcRule_Intersection_:
		var longest time.Duration
		for _, child := range rule.Intersection.GetRules() {
			longest = max(longest, lifetime(child))
		}
		return longest
	default:
		return forever
	}
}

// prepare creates the table and its families. Other workers may be doing the same.
func (s *Sink) prepare(ctx context.Context) error {
	if s.prepared.Load() {
		return nil
	}
	select {
	case s.preparing <- struct{}{}:
		defer func() { <-s.preparing }()
	case <-ctx.Done():
		return ctx.Err()
	}
	for !s.prepared.Load() {
		missing, exists, err := s.inspect(ctx)
		if len(missing) > 0 {
			err = s.create(ctx, missing, exists)
			if status.Code(err) == codes.PermissionDenied {
				return sink.NeedsOperator(err, "the worker may not create Bigtable table %q or its families; "+
					"create them, or grant it roles/bigtable.admin", s.resource.Name)
			}
		}
		if err != nil && status.Code(err) != codes.AlreadyExists {
			return s.resource.ClassifyCheck(err)
		}
		s.prepared.Store(err == nil)
	}
	return nil
}

func (s *Sink) create(ctx context.Context, missing families, tableExists bool) error {
	if !tableExists {
		instance, id, _ := strings.Cut(s.resource.Name, "/tables/")
		_, err := s.admin.CreateTable(ctx,
			&adminpb.CreateTableRequest{Parent: instance, TableId: id, Table: &adminpb.Table{ColumnFamilies: missing}})
		return err
	}
	request := &adminpb.ModifyColumnFamiliesRequest{Name: s.resource.Name}
	for name, family := range missing {
		request.Modifications = append(request.Modifications, &adminpb.ModifyColumnFamiliesRequest_Modification{
			Id: name, Mod: &adminpb.ModifyColumnFamiliesRequest_Modification_Create{Create: family},
		})
	}
	_, err := s.admin.ModifyColumnFamilies(ctx, request)
	return err
}
