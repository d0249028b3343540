package frontend

import (
	"cmp"
	"context"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"

	"cloud.google.com/go/longrunning/autogen/longrunningpb"
	"cloud.google.com/go/spanner/admin/database/apiv1/databasepb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/tideline-cdc/tideline/internal/wait"
)

const (
	pollInterval = 20 * time.Millisecond
	// upstreamID begins the IDs under which schema changes go upstream.
	upstreamID = "frontend_"
)

var (
	operationID     = regexp.MustCompile(`^[a-z][a-z0-9_]*$`)
	createStatement = regexp.MustCompile("(?i)^\\s*CREATE\\s+DATABASE\\s+[`\"]?([\\w-]+)")
)

// operations makes the creation of a database and a change of schema take a while.
// The emulator does either at once, so it hears of one only when its time is up.
// A statement that it refuses therefore fails the operation, and not the call.
type operations struct {
	running    context.Context
	admin      databasepb.DatabaseAdminClient
	operations longrunningpb.OperationsClient
	duration   time.Duration

	mu    sync.Mutex
	all   []*operation // oldest first
	holds int
}

type operation struct {
	database string
	creates  bool
	// state is replaced, never changed.
	state *longrunningpb.Operation
}

// A submission hands an operation to the emulator.
type submission func(context.Context) (*longrunningpb.Operation, error)

func newOperations(running context.Context, upstream *grpc.ClientConn, duration time.Duration) *operations {
	return &operations{
		running: running, duration: duration,
		admin: databasepb.NewDatabaseAdminClient(upstream), operations: longrunningpb.NewOperationsClient(upstream),
	}
}

// HoldOperations keeps every operation from taking effect until release is called.
func (s *Server) HoldOperations() (release func()) {
	add := func(n int) {
		s.operations.mu.Lock()
		defer s.operations.mu.Unlock()
		s.operations.holds += n
	}
	add(1)
	return sync.OnceFunc(func() { add(-1) })
}

// Operations returns the creations and schema changes that were accepted for a
// database, oldest first. [Server.Requests] has the refused submissions too.
func (s *Server) Operations(database string) []*longrunningpb.Operation {
	return s.operations.of(database)
}

func (o *operations) of(database string) (states []*longrunningpb.Operation) {
	o.mu.Lock()
	defer o.mu.Unlock()
	for _, op := range o.all {
		if op.database == database {
			states = append(states, op.state)
		}
	}
	return states
}

func (o *operations) isCreating(database string) bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	return slices.ContainsFunc(o.all, func(op *operation) bool { return op.isCreationOf(database) })
}

func (op *operation) isCreationOf(database string) bool {
	return op.creates && op.database == database && !op.state.GetDone()
}

func (o *operations) getDatabase(
	ctx context.Context, request *databasepb.GetDatabaseRequest,
) (*databasepb.Database, error) {
	if o.isCreating(request.GetName()) {
		return &databasepb.Database{Name: request.GetName(), State: databasepb.Database_CREATING}, nil
	}
	return o.admin.GetDatabase(ctx, request)
}

func (o *operations) createDatabase(
	ctx context.Context, request *databasepb.CreateDatabaseRequest,
) (*longrunningpb.Operation, error) {
	match := createStatement.FindStringSubmatch(request.GetCreateStatement())
	if match == nil {
		return nil, status.Error(codes.InvalidArgument, "Invalid create statement.")
	}
	database := request.GetParent() + "/databases/" + match[1]
	_, err := o.getDatabase(ctx, &databasepb.GetDatabaseRequest{Name: database})
	switch {
	case err == nil:
		return nil, status.Errorf(codes.AlreadyExists, "Database already exists: %s", database)
	case status.Code(err) != codes.NotFound || strings.Contains(err.Error(), "Instance not found"):
		return nil, err
	}
	submit := func(ctx context.Context) (*longrunningpb.Operation, error) {
		return o.admin.CreateDatabase(ctx, request)
	}
	metadata := &databasepb.CreateDatabaseMetadata{Database: database}
	return o.start(&operation{database: database, creates: true}, "", metadata, submit)
}

func (o *operations) updateDDL(
	ctx context.Context, request *databasepb.UpdateDatabaseDdlRequest,
) (*longrunningpb.Operation, error) {
	database, id := request.GetDatabase(), request.GetOperationId()
	if id != "" && !operationID.MatchString(id) {
		return nil, status.Errorf(codes.InvalidArgument, "Invalid operation ID: %s", id)
	}
	found, err := o.getDatabase(ctx, &databasepb.GetDatabaseRequest{Name: database})
	if err != nil {
		return nil, err
	}
	if found.GetState() == databasepb.Database_CREATING {
		return nil, status.Errorf(codes.FailedPrecondition, "Database %s is still being created.", database)
	}
	submit := func(ctx context.Context) (*longrunningpb.Operation, error) {
		renamed := proto.CloneOf(request)
		renamed.OperationId = fmt.Sprint(upstreamID, time.Now().UnixNano())
		return o.admin.UpdateDatabaseDdl(ctx, renamed)
	}
	metadata := &databasepb.UpdateDatabaseDdlMetadata{Database: database, Statements: request.GetStatements()}
	return o.start(&operation{database: database}, id, metadata, submit)
}

func (o *operations) start(
	op *operation, id string, metadata proto.Message, submit submission,
) (*longrunningpb.Operation, error) {
	packed, err := anypb.New(metadata)
	if err != nil {
		return nil, err
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	name := op.database + "/operations/" + cmp.Or(id, fmt.Sprint("_auto_op_", len(o.all)))
	for _, other := range o.all {
		if other.state.GetName() == name || op.creates && other.isCreationOf(op.database) {
			return nil, status.Errorf(codes.AlreadyExists, "Operation already exists: %s", other.state.GetName())
		}
	}
	pending := &longrunningpb.Operation{Name: name, Metadata: packed}
	op.state = pending
	o.all = append(o.all, op)
	go o.complete(op, pending, submit)
	return pending, nil
}

func (o *operations) complete(op *operation, pending *longrunningpb.Operation, submit submission) {
	outcome, err := o.carryOut(op, submit)
	if err != nil {
		outcome = proto.CloneOf(pending)
		outcome.Result = &longrunningpb.Operation_Error{Error: status.Convert(err).Proto()}
	}
	outcome.Name, outcome.Done = pending.GetName(), true
	o.mu.Lock()
	defer o.mu.Unlock()
	op.state = outcome
}

func (o *operations) carryOut(op *operation, submit submission) (*longrunningpb.Operation, error) {
	for pause := o.duration; ; pause = pollInterval {
		if err := wait.Sleep(o.running, pause); err != nil {
			return nil, err
		}
		if !o.isNext(op) {
			continue
		}
		outcome, err := submit(o.running)
		for err == nil && !outcome.GetDone() {
			time.Sleep(pollInterval)
			poll := &longrunningpb.GetOperationRequest{Name: outcome.GetName()}
			outcome, err = o.operations.GetOperation(o.running, poll)
		}
		// The emulator refuses a schema change during a transaction. Spanner does not.
		refusal := cmp.Or(err, status.ErrorProto(outcome.GetError()))
		if !strings.Contains(status.Convert(refusal).Message(), "already in progress") {
			return outcome, err
		}
	}
}

// isNext reports whether nothing holds an operation back. A database's run one after another.
func (o *operations) isNext(op *operation) bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	first := slices.IndexFunc(o.all, func(other *operation) bool {
		return other.database == op.database && !other.state.GetDone()
	})
	return o.holds == 0 && o.all[first] == op
}

func (o *operations) get(
	ctx context.Context, request *longrunningpb.GetOperationRequest,
) (*longrunningpb.Operation, error) {
	for _, state := range o.of(databasePattern.FindString(request.GetName())) {
		if state.GetName() == request.GetName() {
			return state, nil
		}
	}
	return o.operations.GetOperation(ctx, request)
}

// list adds the operations that a test has started upstream, past the stand-in.
func (o *operations) list(
	ctx context.Context, request *longrunningpb.ListOperationsRequest,
) (*longrunningpb.ListOperationsResponse, error) {
	database := databasePattern.FindString(request.GetName())
	page, err := o.operations.ListOperations(ctx, request)
	if err != nil && !o.isCreating(database) {
		return nil, err
	}
	listed := slices.DeleteFunc(page.GetOperations(), func(op *longrunningpb.Operation) bool {
		return strings.Contains(op.GetName(), "/operations/"+upstreamID)
	})
	if request.GetPageToken() == "" {
		listed = append(listed, o.of(database)...)
	}
	return &longrunningpb.ListOperationsResponse{Operations: listed, NextPageToken: page.GetNextPageToken()}, nil
}
