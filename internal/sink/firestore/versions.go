package firestore

import (
	"context"
	"encoding/hex"
	"path"
	"strings"
	"time"

	"cloud.google.com/go/firestore/apiv1/firestorepb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/replica"
	"github.com/tideline-cdc/tideline/internal/sink/replica/cloud"
)

// Firestore indexes every field, and an indexed value that only rises caps a
// collection near 500 writes a second. So both fields of a version document
// begin with a shard, the first hex digit of the document's ID, and a space.
const (
	versionField = "version"
	expiresField = "expires"
	shards       = "0123456789abcdef"

	// nameField stands for a document's name in a query.
	nameField = "__name__"
	pageSize  = 400
)

func (s *Sink) versionName(target, id string) string {
	digest := replica.DigestOf(s.env.Pipeline, target, id)
	return s.documentName(schema.VersionsTable, hex.EncodeToString(digest[:]))
}

func versionFields(name string, write replica.Write) fields {
	shard := path.Base(name)[:1]
	values := fields{versionField: stringValue(shard + " " + write.Version.String())}
	if write.Deletes() {
		values[expiresField] = expiry(shard, time.Now().Add(replica.TombstoneLife))
	}
	return values
}

func expiry(shard string, at time.Time) *firestorepb.Value {
	return stringValue(shard + " " + at.UTC().Format(time.RFC3339))
}

func versionIn(document *firestorepb.Document) (replica.Version, error) {
	if document == nil {
		return replica.Version{}, nil
	}
	_, text, _ := strings.Cut(document.Fields[versionField].GetStringValue(), " ")
	return replica.ParseVersion(text)
}

// page returns a query for the first documents whose field is above after, which may be nil.
func page(field string, after *firestorepb.Value) *firestorepb.StructuredQuery {
	query := &firestorepb.StructuredQuery{
		OrderBy: []*firestorepb.StructuredQuery_Order{{
			Field:     &firestorepb.StructuredQuery_FieldReference{FieldPath: field},
			Direction: firestorepb.StructuredQuery_ASCENDING,
		}},
		Limit: wrapperspb.Int32(pageSize),
	}
	if after != nil {
		query.StartAt = &firestorepb.Cursor{Values: []*firestorepb.Value{after}}
	}
	return query
}

const errNoIndex = sink.Warning(
	"Firestore has no ascending index on field " + expiresField + " of collection " + schema.VersionsTable +
		", so the version records of deleted rows are never removed; take away that field's index exemption")

// expired returns the first of a shard's version documents that can go.
func (s *Sink) expired(ctx context.Context, shard string) ([]*firestorepb.Document, error) {
	query := page(expiresField, stringValue(shard))
	query.EndAt = &firestorepb.Cursor{Values: []*firestorepb.Value{expiry(shard, time.Now())}}
	documents, err := s.query(ctx, schema.VersionsTable, query)
	if status.Code(err) == codes.FailedPrecondition && cloud.Mentions(err, "index") {
		return nil, sink.NeedsOperator(errNoIndex, "%s", errNoIndex)
	}
	return documents, s.resource.ClassifyCheck(err)
}

func (s *Sink) sweep(ctx context.Context) error {
	for _, shard := range strings.Split(shards, "") {
		for more := true; more; {
			expired, err := s.expired(ctx, shard)
			if err != nil {
				return err
			}
			if len(expired) > 0 {
				writes := make([]*firestorepb.Write, len(expired))
				for i, document := range expired {
					writes[i] = ifUnchanged(remove(document.Name), document)
				}
				err = s.commit(ctx, writes)
			}
			if err != nil && !lostRace(err) {
				return s.resource.ClassifyCheck(err)
			}
			more = err == nil && len(expired) == pageSize
		}
	}
	return nil
}
