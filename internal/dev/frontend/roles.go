package frontend

import "slices"

// A Role is a set of permissions, under the name that IAM knows it by.
type Role string

// The roles that the manual names.
const (
	DatabaseReader        Role = "roles/spanner.databaseReader"
	DatabaseUser          Role = "roles/spanner.databaseUser"
	DatabaseAdmin         Role = "roles/spanner.databaseAdmin"
	FineGrainedAccessUser Role = "roles/spanner.fineGrainedAccessUser"
	DatabaseRoleUser      Role = "roles/spanner.databaseRoleUser"
	// SchemaWatcher is the custom role that docs/first-run.md has the user make.
	SchemaWatcher Role = "projects/my-project/roles/tidelineSchemaWatcher"
)

// A permission is written without the "spanner." that all of them begin with.
type permission string

// These are Spanner's permissions in its predefined roles, from
// https://cloud.google.com/spanner/docs/iam, but for those on tags.
var (
	readerPermissions = []permission{
		"databases.beginReadOnlyTransaction", "databases.get", "databases.getDdl", "databases.partitionQuery",
		"databases.partitionRead", "databases.read", "databases.select", "instancePartitions.get", "instances.get",
		"sessions.create", "sessions.delete", "sessions.get", "sessions.list",
	}
	userPermissions = slices.Concat(readerPermissions, []permission{
		"databaseOperations.cancel", "databaseOperations.get", "databaseOperations.list", "databases.adapt",
		"databases.beginOrRollbackReadWriteTransaction", "databases.beginPartitionedDmlTransaction",
		"databases.changequorum", "databases.updateDdl", "databases.write",
	})
	adminPermissions = slices.Concat(userPermissions, []permission{
		"databaseRoles.list", "databases.addSplitPoints", "databases.create", "databases.drop",
		"databases.getIamPolicy", "databases.list", "databases.runGraphAlgorithms", "databases.setIamPolicy",
		"databases.update", "databases.useDataBoost", "databases.useRoleBasedAccess", "instancePartitions.list",
		"instances.getIamPolicy", "instances.list",
	})

	permissionsOf = map[Role][]permission{
		DatabaseReader:        readerPermissions,
		DatabaseUser:          userPermissions,
		DatabaseAdmin:         adminPermissions,
		FineGrainedAccessUser: {"databaseRoles.list", "databases.useRoleBasedAccess"},
		DatabaseRoleUser:      {"databaseRoles.use"},
		SchemaWatcher:         {"databaseOperations.list"},
	}
)

// methodPermissions has what each method needs, whatever its request says. The
// stand-in refuses a method that is not listed, so that none goes unchecked.
var methodPermissions = map[string][]permission{
	"CreateSession":       {"sessions.create"},
	"BatchCreateSessions": {"sessions.create"},
	"GetSession":          {"sessions.get"},
	"DeleteSession":       {"sessions.delete"},
	"ExecuteSql":          {"databases.select"},
	"ExecuteStreamingSql": {"databases.select"},
	"ExecuteBatchDml":     {"databases.write"},
	"Read":                {"databases.read"},
	"StreamingRead":       {"databases.read"},
	"PartitionQuery":      {"databases.partitionQuery"},
	"PartitionRead":       {"databases.partitionRead"},
	"BeginTransaction":    {},
	"Commit":              {"databases.write"},
	"Rollback":            {"databases.beginOrRollbackReadWriteTransaction"},

	"GetInstance":            {"instances.get"},
	"ListDatabases":          {"databases.list"},
	"CreateDatabase":         {"databases.create"},
	"GetDatabase":            {"databases.get"},
	"DropDatabase":           {"databases.drop"},
	"GetDatabaseDdl":         {"databases.getDdl"},
	"UpdateDatabaseDdl":      {"databases.updateDdl"},
	"GetOperation":           {"databaseOperations.get"},
	"ListOperations":         {"databaseOperations.list"},
	"ListDatabaseOperations": {"databaseOperations.list"},
	"TestIamPermissions":     {},
}
