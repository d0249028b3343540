package firestore

import (
	"context"
	"maps"
	"slices"
	"strings"

	"cloud.google.com/go/firestore/apiv1/firestorepb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/sink"
	"github.com/tideline-cdc/tideline/internal/sink/replica"
	"github.com/tideline-cdc/tideline/internal/sink/replica/cloud"
)

const (
	// Firestore's documented limits. Its emulator ignores some of them.
	maxIDBytes       = 1500
	maxDocumentBytes = 1<<20 - 89 // the limit of one value, just under the document's

	// maxCommitBytes leaves room in Firestore's 10 MiB for index entries.
	maxCommitBytes = 3 << 20
	// rowsPerRead bounds memory, since each document read can be 1 MiB.
	rowsPerRead = 100
)

// Write implements [tideline.Sink].
func (s *Sink) Write(ctx context.Context, changes []tideline.Change) error {
	err := cloud.UntilExhausted(ctx, func(ctx context.Context) error { return s.rules.Apply(ctx, changes, s.attempt) })
	if err == nil && len(changes) > 0 {
		s.sweeper.Start(s.env.Pipeline, s.sweep)
	}
	return s.resource.Classify(err)
}

func (s *Sink) attempt(ctx context.Context, rows []*replica.Row) (left []*replica.Row, err error) {
	rows = slices.DeleteFunc(rows, func(row *replica.Row) bool {
		return row.EndsDeleted() && !fits(row.Target, row.Path)
	})
	var refused sink.Refusals
	for _, row := range rows {
		if err := checkCollection(row.Target); err != nil {
			return nil, sink.InTable(row.Table, err)
		}
		if !fits(row.Target, row.Path) {
			refused.Keep(row.Blame(sink.BadChange(nil,
				"a key of table %q, or its name, is over Firestore's 1,500 bytes for an ID", row.Table)))
		}
	}
	if err := refused.Err(); err != nil {
		return nil, err
	}
	for run := range slices.Chunk(rows, rowsPerRead) {
		unwritten, err := s.writeRows(ctx, run)
		if err := refused.Add(err); err != nil {
			return nil, err
		}
		left = append(left, unwritten...)
	}
	return left, refused.Err()
}

// A plan is the writes to a row's document and to its version. The document is
// nil if only the version moves.
type plan struct {
	row               *replica.Row
	document, version *firestorepb.Write
}

// writeRows commits on condition that the versions it read are unchanged. That
// takes no locks, which a frozen worker would keep.
func (s *Sink) writeRows(ctx context.Context, rows []*replica.Row) (left []*replica.Row, err error) {
	var names []string
	for _, row := range rows {
		names = append(names, s.versionName(row.Target, row.Path))
		if row.MayPatch() {
			names = append(names, s.documentName(row.Target, row.Path))
		}
	}
	stored, err := s.get(ctx, names)
	if err != nil {
		return nil, s.resource.ClassifyCheck(err)
	}
	var plans []plan
	var refused sink.Refusals
	for _, row := range rows {
		switch p, err := s.plan(row, stored); {
		case err != nil:
			refused.Keep(err)
		case row.Missing:
			left = append(left, row)
		case p.version != nil:
			plans = append(plans, p)
		}
	}
	if err := refused.Err(); err != nil {
		return nil, err
	}
	for _, run := range replica.Split(plans, maxCommitBytes, func(p plan) int { return proto.Size(p.document) }) {
		lost, err := s.commitPlans(ctx, run)
		if err != nil {
			return nil, err
		}
		left = append(left, lost...)
	}
	return left, nil
}

// commitPlans returns the rows of a commit that lost a race. It halves one that
// Firestore refuses: index entries count towards a commit's size, those of the
// documents that it replaces too, and only Firestore knows them.
func (s *Sink) commitPlans(ctx context.Context, plans []plan) (lost []*replica.Row, err error) {
	var writes []*firestorepb.Write
	for _, p := range plans {
		writes = append(writes, p.version)
		if p.document != nil {
			writes = append(writes, p.document)
		}
	}
	err = s.commit(ctx, writes)
	switch {
	case lostRace(err):
		for _, p := range plans {
			lost = append(lost, p.row)
		}
		return lost, nil
	case status.Code(err) != codes.InvalidArgument:
		return nil, err
	case len(plans) == 1:
		return nil, plans[0].row.Blame(s.resource.Classify(err))
	}
	lost, err = s.commitPlans(ctx, plans[:len(plans)/2])
	if err != nil {
		return nil, err
	}
	more, err := s.commitPlans(ctx, plans[len(plans)/2:])
	return append(lost, more...), err
}

func fits(target, id string) bool {
	return len(id) <= maxIDBytes && len(replica.Escape(target)) <= maxIDBytes
}

// lostRace reports whether a commit failed on a precondition or on contention.
func lostRace(err error) bool {
	code := status.Code(err)
	return code == codes.AlreadyExists || code == codes.NotFound || code == codes.Aborted ||
		code == codes.FailedPrecondition && cloud.Mentions(err, "version", "update time")
}

// plan returns no writes for a row that is up to date, or that it marks as missing.
func (s *Sink) plan(row *replica.Row, stored map[string]*firestorepb.Document) (plan, error) {
	name, versionName := s.documentName(row.Target, row.Path), s.versionName(row.Target, row.Path)
	version, err := versionIn(stored[versionName])
	if err != nil {
		return plan{}, row.Blame(err)
	}
	exists := s.exists(stored[name])
	write := row.Fold(version)
	row.Missing = write.Lacks(exists)
	if row.Missing || write.Action == replica.Skip {
		return plan{}, nil
	}
	p := plan{row, remove(name), ifUnchanged(put(versionName, versionFields(versionName, write)), stored[versionName])}
	switch {
	case write.Action == replica.Delete:
		return p, nil
	case write.Action == replica.SoftDelete && !exists:
		return plan{row: row, version: p.version}, nil
	}
	// A patch is written whole too, so that its size is known.
	values := make(fields)
	if write.Action != replica.Replace {
		maps.Copy(values, stored[name].Fields)
	}
	for _, cell := range slices.Concat(row.Key, write.Cells) {
		values[cell.Name], err = encode(row.Table, cell)
		if err != nil {
			return plan{}, row.BlameCell(cell, err)
		}
	}
	if documentSize(replica.Escape(row.Target), row.Path, values) > maxDocumentBytes {
		return plan{}, row.Blame(sink.BadChange(nil,
			"a row of table %q is over Firestore's 1 MiB for a document; exclude its large columns", row.Table))
	}
	p.document = put(name, values)
	switch {
	case write.Action != replica.Replace:
		// Or it would undo what someone else wrote to its other fields meanwhile.
		p.document = ifUnchanged(p.document, stored[name])
	case !write.Resets:
		p.document.UpdateMask = maskOf(values, write.Clears)
	}
	return p, nil
}

var pathEscaper = strings.NewReplacer(`\`, `\\`, "`", "\\`")

// maskOf confines a write to its values, and to the fields that it is to remove.
func maskOf(values fields, removed []string) *firestorepb.DocumentMask {
	names := slices.AppendSeq(slices.Clone(removed), maps.Keys(values))
	slices.Sort(names)
	names = slices.Compact(names)
	for i, name := range names {
		names[i] = "`" + pathEscaper.Replace(name) + "`"
	}
	return &firestorepb.DocumentMask{FieldPaths: names}
}
