// Package firestore keeps a replica in Firestore: a collection for each table,
// and a document for each row.
package firestore

import (
	"context"
	"errors"
	"io"
	"net/url"
	"slices"

	firestore "cloud.google.com/go/firestore/apiv1"
	"cloud.google.com/go/firestore/apiv1/firestorepb"
	"google.golang.org/grpc/metadata"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/schema"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/replica"
	"github.com/tideline-cdc/tideline/internal/sink/replica/cloud"
)

// A Sink writes to one database.
type Sink struct {
	env        sink.Env
	rename     replica.Rename
	rules      replica.Rules
	softDelete bool
	resource   cloud.Resource
	client     *firestore.Client
	headers    []string
	sweeper    replica.Sweeper
}

// Open returns a sink that connects when it is first used.
func Open(ctx context.Context, env sink.Env, config tideline.SinkConfig) (*Sink, error) {
	ids, err := cloud.ParseName("database", config.Database, "projects/P/databases/D")
	if err != nil {
		return nil, err
	}
	for _, target := range config.Rename {
		if err := checkCollection(target); err != nil {
			return nil, err
		}
	}
	s := &Sink{
		env: env, rename: config.Rename, rules: replica.NewRules(env, config), softDelete: config.SoftDelete,
		resource: cloud.Resource{Kind: "Firestore database", Name: config.Database, Role: "roles/datastore.user"},
		headers: []string{
			"google-cloud-resource-prefix", config.Database,
			// Google's own client routes requests to a named database with this.
			"x-goog-request-params",
			"project_id=" + url.QueryEscape(ids[0]) + "&database_id=" + url.QueryEscape(ids[1]),
		},
	}
	emulator := cloud.Emulator("FIRESTORE_EMULATOR_HOST")
	if emulator != nil {
		// The emulator's documented token for a server's client, as opposed to a browser's.
		s.headers = append(s.headers, "authorization", "Bearer owner")
	}
	options := slices.Concat(emulator, cloud.WatchQuota())
	s.client, err = firestore.NewClient(context.WithoutCancel(ctx), append(options, cloud.KeepAlive())...)
	if err != nil {
		return nil, s.resource.NoClient(err)
	}
	return s, nil
}

func checkCollection(name string) error {
	if name == schema.VersionsTable {
		return sink.NeedsOperator(nil, "%q cannot be the name of a target collection; change sink.rename", name)
	}
	return nil
}

// Close implements [io.Closer].
func (s *Sink) Close() error {
	s.sweeper.Stop()
	return s.client.Close()
}

// Check implements [sink.Checker]. It reads and deletes a document that never exists.
func (s *Sink) Check(ctx context.Context) error {
	name := s.documentName(schema.VersionsTable, "check")
	_, err := s.get(ctx, []string{name})
	if err == nil {
		err = s.commit(ctx, []*firestorepb.Write{remove(name)})
	}
	if err != nil {
		return s.resource.ClassifyCheck(err)
	}
	tables, err := s.env.Source.Tables(ctx)
	if err != nil {
		return sink.Transient(err, "cannot read the source's schema")
	}
	for _, table := range tables {
		if err := checkCollection(s.rename.Target(table.Name)); err != nil {
			return err
		}
	}
	_, err = s.expired(ctx, shards[:1])
	if errors.Is(err, errNoIndex) {
		return errNoIndex
	}
	return err
}

func (s *Sink) root() string { return s.resource.Name + "/documents" }

func (s *Sink) documentName(table, id string) string {
	return s.root() + "/" + replica.Escape(table) + "/" + id
}

func (s *Sink) outgoing(ctx context.Context) context.Context {
	return metadata.AppendToOutgoingContext(ctx, s.headers...)
}

// get returns the documents that exist, by name, as of one moment.
func (s *Sink) get(ctx context.Context, names []string) (map[string]*firestorepb.Document, error) {
	stream, err := s.client.BatchGetDocuments(s.outgoing(ctx),
		&firestorepb.BatchGetDocumentsRequest{Database: s.resource.Name, Documents: names})
	documents := make(map[string]*firestorepb.Document, len(names))
	for err == nil {
		var response *firestorepb.BatchGetDocumentsResponse
		response, err = stream.Recv()
		if response.GetFound() != nil {
			documents[response.GetFound().Name] = response.GetFound()
		}
	}
	if !errors.Is(err, io.EOF) {
		return nil, err
	}
	return documents, nil
}

func (s *Sink) query(
	ctx context.Context, collection string, query *firestorepb.StructuredQuery,
) ([]*firestorepb.Document, error) {
	query.From = []*firestorepb.StructuredQuery_CollectionSelector{{CollectionId: replica.Escape(collection)}}
	query.Select = &firestorepb.StructuredQuery_Projection{
		Fields: []*firestorepb.StructuredQuery_FieldReference{{FieldPath: nameField}},
	}
	if s.softDelete {
		query.Select.Fields[0].FieldPath = replica.DeletedAt.Name
	}
	stream, err := s.client.RunQuery(s.outgoing(ctx), &firestorepb.RunQueryRequest{
		Parent: s.root(), QueryType: &firestorepb.RunQueryRequest_StructuredQuery{StructuredQuery: query},
	})
	var documents []*firestorepb.Document
	for err == nil {
		var response *firestorepb.RunQueryResponse
		response, err = stream.Recv()
		if response.GetDocument() != nil {
			documents = append(documents, response.GetDocument())
		}
	}
	if !errors.Is(err, io.EOF) {
		return nil, err
	}
	return documents, nil
}

// commit applies all the writes, or none.
func (s *Sink) commit(ctx context.Context, writes []*firestorepb.Write) error {
	_, err := s.client.Commit(s.outgoing(ctx), &firestorepb.CommitRequest{Database: s.resource.Name, Writes: writes})
	return err
}

// exists reports whether a document is there, and not marked as deleted.
func (s *Sink) exists(document *firestorepb.Document) bool {
	return document != nil &&
		(!s.softDelete || replica.IsNull(decode(replica.DeletedAt.Type, document.Fields[replica.DeletedAt.Name])))
}

func put(name string, values fields) *firestorepb.Write {
	return &firestorepb.Write{
		Operation: &firestorepb.Write_Update{Update: &firestorepb.Document{Name: name, Fields: values}},
	}
}

func remove(name string) *firestorepb.Write {
	return &firestorepb.Write{Operation: &firestorepb.Write_Delete{Delete: name}}
}

// ifUnchanged makes the write's commit fail unless its document is still as it
// was read, which is nil for one that did not exist.
func ifUnchanged(write *firestorepb.Write, read *firestorepb.Document) *firestorepb.Write {
	write.CurrentDocument = &firestorepb.Precondition{ConditionType: &firestorepb.Precondition_Exists{}}
	if read != nil {
		write.CurrentDocument.ConditionType = &firestorepb.Precondition_UpdateTime{UpdateTime: read.UpdateTime}
	}
	return write
}
