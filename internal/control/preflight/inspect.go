package preflight

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"cloud.google.com/go/spanner"
	"google.golang.org/grpc/codes"

	"github.com/tideline-cdc/tideline"
	"github.com/tideline-cdc/tideline/internal/replica/drift"
	"github.com/tideline-cdc/tideline/internal/replica/snapshot"
	"github.com/tideline-cdc/tideline/internal/sink/builtin"
	"github.com/tideline-cdc/tideline/internal/source"
	"github.com/tideline-cdc/tideline/internal/store/metadata"
	"github.com/tideline-cdc/tideline/internal/stream"
	"github.com/tideline-cdc/tideline/internal/stream/wire"
)

// An InvalidError is a fault of the pipeline that trying again will not mend.
// Its text names the field or the object.
type InvalidError struct {
	text string
	// expired is true if the fault is a time that the stream does not retain.
	expired bool
}

func (e *InvalidError) Error() string { return e.text }

func invalid(format string, args ...any) error {
	return &InvalidError{text: fmt.Sprintf(format, args...)}
}

// Explain names the field behind an error from Spanner, and marks the error as
// invalid unless it may pass.
func Explain(field, database string, err error) error {
	if errors.Is(err, metadata.ErrIncompatible) {
		return invalid("%s: %v", field, err)
	}
	if hidden, ok := errors.AsType[*source.HiddenSchemaError](err); ok {
		return invalid("source.role: %v", hidden)
	}
	switch spanner.ErrCode(err) {
	case codes.OK:
		return nil
	case codes.NotFound:
		return invalid("%s: %s does not exist; check its project, instance and name (%s)",
			field, database, spanner.ErrDesc(err))
	case codes.Unauthenticated:
		return invalid("%s: no access to %s; check the Application Default Credentials (%s)",
			field, database, spanner.ErrDesc(err))
	case codes.PermissionDenied:
		return invalid("%s: no access to %s; %s (%s)", field, database, accessAdvice(field), spanner.ErrDesc(err))
	case codes.InvalidArgument, codes.FailedPrecondition:
		return invalid("%s: %s: %s", field, database, spanner.ErrDesc(err))
	default:
		return fmt.Errorf("%s: cannot reach %s: %w", field, database, err)
	}
}

// accessAdvice names the roles of the guide. To a caller without them, a database that does not exist looks the same.
func accessAdvice(field string) string {
	if strings.HasPrefix(field, "metadata") {
		return "grant roles/spanner.databaseUser on it. If it does not exist yet, grant roles/spanner.databaseAdmin " +
			"on the instance, or have it created with what `tideline check --ddl` prints"
	}
	return "check its name and source.role, and grant roles/spanner.databaseReader on it"
}

// An Inspection is a pipeline's settings held against its source.
type Inspection struct {
	metadata.Definition
	// Now is on Spanner's clock.
	Now    time.Time
	Source *source.Database
	// Warnings say how the pipeline, though it can run, may not do what is meant.
	Warnings []string
	// Baseline is what to store for [drift.Review]. Findings are its, and their
	// texts are among the warnings.
	Baseline drift.Baseline
	// Earlier is the baseline that is stored, if [Inspection.Recall] has read it.
	Earlier  drift.Stored
	Findings []drift.Finding

	stream         source.Stream
	filtersChecked bool
}

// Inspect finds the pipeline's database and stream. The caller must close the
// inspection's Source.
func Inspect(ctx context.Context, settings tideline.Pipeline) (*Inspection, error) {
	db, err := source.Open(ctx, settings.Source)
	if err != nil {
		return nil, invalid("source.database: %v", err)
	}
	in := &Inspection{Source: db}
	var stream source.Stream
	err = db.CheckRole(ctx) // first, since the stream may be among what is hidden
	if err == nil {
		stream, err = db.Stream(ctx)
	}
	if err == nil {
		in.Now, err = db.Now(ctx)
	}
	if err != nil {
		db.Close()
		if errors.Is(err, source.ErrNoStream) {
			return nil, invalid(
				"source.stream: %s has no change stream %q%s (create one with CREATE CHANGE STREAM %s FOR ALL)",
				settings.Source.Database, settings.Source.Stream,
				suggest(settings.Source.Stream, stream.Others), settings.Source.Stream)
		}
		return nil, Explain("source.database", settings.Source.Database, err)
	}
	if stream.PerPlacement {
		db.Close()
		return nil, invalid("source.stream: %s sets per_placement_tvf, "+
			"so it has a read function for each placement, and Tideline reads only one; "+
			"use a stream without that option", stream.Name)
	}
	settings.Source.Stream, in.stream = stream.Name, stream
	in.Definition = metadata.Definition{
		Settings:  settings,
		Form:      stream.Form,
		Omits:     len(stream.Omits) > 0,
		Retention: tideline.Duration(stream.Retention),
		End:       settings.Source.End.Resolve(in.Now).UTC(),
		Identity: fmt.Sprintf("stream %s of %s to %s",
			stream.Name, settings.Source.Database, builtin.Destination(settings.Sink)),
	}
	in.Warnings = warnings(settings, stream)
	return in, nil
}

// Origin checks the settings that only a new pipeline uses, and says where it begins.
func (in *Inspection) Origin(ctx context.Context) (metadata.Origin, error) {
	config := in.Settings.Source
	origin := metadata.Origin{Start: in.Now, Snapshot: config.Snapshot}
	if !config.Start.IsZero() {
		origin.Start = config.Start.Resolve(in.Now).UTC()
	}
	if origin.Start.After(in.Now) {
		return origin, invalid("source.start: %s is in the future; Spanner's clock says %s",
			stamp(origin.Start), stamp(in.Now))
	}
	if (stream.Span{End: in.End}).EndsBefore(origin.Start) {
		return origin, invalid("source.end: %s is before the start, %s", stamp(in.End), stamp(origin.Start))
	}
	if err := in.CheckFilters(ctx, nil); err != nil {
		return origin, err
	}
	if err := in.Probe(ctx, "source.start", origin.Start); err != nil || !config.Snapshot {
		return origin, err
	}
	tables, err := in.Source.TablesAt(ctx, origin.Start, "")
	if source.IsTooOld(err) {
		return origin, invalid("source.start: a snapshot at %s is older than the database's version_retention_period",
			stamp(origin.Start))
	}
	origin.Tasks = snapshot.Tasks(in.Settings, tables, origin.Start)
	return origin, Explain("source.snapshot", config.Database, err)
}

// Probe checks that the stream can be read from a time, and learns whether the
// emulator serves it. what names the time in an error.
func (in *Inspection) Probe(ctx context.Context, what string, from time.Time) error {
	config := in.Settings.Source
	client := wire.NewClient(config, in.Form)
	defer client.Close()
	cursor, err := client.Open(ctx, stream.Query{Start: from, Heartbeat: time.Second})
	if err == nil {
		defer cursor.Close()
		_, err = cursor.Receive()
		if err == nil {
			_, err = cursor.Decode()
		}
		in.Emulated, in.Baseline.Emulated = cursor.Emulated(), cursor.Emulated()
	}
	switch {
	case client.Diagnose(err).Cause == stream.Expired:
		return &InvalidError{expired: true, text: fmt.Sprintf(
			"%s: %s is outside what stream %s retains; "+
				"it must be after the stream was created, and within its retention period (%s)",
			what, stamp(from), config.Stream, spanner.ErrDesc(err))}
	case spanner.ErrCode(err) == codes.OutOfRange:
		return invalid("%s: Spanner refuses to read stream %s from %s: %s",
			what, config.Stream, stamp(from), spanner.ErrDesc(err))
	case errors.Is(err, io.EOF):
		return errors.New("source.stream: the query for its first partitions closed early")
	default:
		return Explain("source.stream", config.Database, err)
	}
}

// Resume checks that a stored pipeline can go on under these settings.
func (in *Inspection) Resume(ctx context.Context, stored *metadata.Survey) error {
	if err := stored.Pipeline.CheckIdentity(in.Identity); err != nil {
		return invalid("%v", err)
	}
	if err := in.CheckFilters(ctx, stored.Pipeline); err != nil {
		return err
	}
	in.Warnings = append(in.Warnings, restartWarnings(in.Settings, stored.Pipeline)...)
	from := stored.Position()
	if from.IsZero() {
		from = stored.Pipeline.ReadSpan.End
	}
	if from.IsZero() || (stream.Span{End: in.End}).EndsBefore(from.Add(time.Nanosecond)) { // nothing is left to read
		in.Emulated = stored.Pipeline.Emulated
		return nil
	}
	err := in.Probe(ctx, "the stored position", slices.MinFunc([]time.Time{from, in.Now}, time.Time.Compare))
	if fault, ok := errors.AsType[*InvalidError](err); ok && fault.expired {
		return invalid("%v. Going on would skip changes; if they are gone, %s",
			err, metadata.StartOverAdvice(stored.Pipeline.Pipeline, in.Baseline.Replica))
	}
	return err
}

func stamp(t time.Time) string { return t.UTC().Format(time.RFC3339Nano) }
