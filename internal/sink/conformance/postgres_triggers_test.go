package conformance

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tideline-cdc/tideline"
)

const triggerFunctions = `
CREATE FUNCTION stamp() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN NEW."City" = 'stamped'; RETURN NEW; END $$;
CREATE FUNCTION swallow() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RETURN NULL; END $$;
CREATE FUNCTION wipe() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN DELETE FROM "Users"
  WHERE "Id" = 2; RETURN NULL; END $$;
CREATE TABLE log (n serial, op text);
CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$
  BEGIN INSERT INTO log (op) VALUES (TG_OP); RETURN NULL; END $$`

const stampUsers = `CREATE TRIGGER meddler BEFORE UPDATE ON "Users" FOR EACH ROW EXECUTE FUNCTION stamp()`

func TestPostgresTriggers(t *testing.T) {
	postgresCases{
		"a trigger or rule is refused by name, from the first write after it is added": refusesMeddlers,
		"a trigger that is added to a table of the sink's making changes nothing": func(f *fixture) {
			f.exec(triggerFunctions)
			f.write(insert(1, 1, user("Ann", "Oslo")))
			f.exec(stampUsers)
			f.failsForTable(f.try(update(1, 2, user("Bo", "Bern"))), "Users", `"meddler"`)
			f.holds(1, user("Ann", "Oslo"))
		},
		"a trigger that cannot fire is no obstacle": func(f *fixture) {
			f.createUsers("")
			f.exec(triggerFunctions, stampUsers,
				`CREATE TRIGGER emptied AFTER TRUNCATE ON "Users" EXECUTE FUNCTION note()`)
			for tick, state := range []string{"DISABLE", "ENABLE REPLICA"} {
				f.exec(`ALTER TABLE "Users" ` + state + " TRIGGER meddler")
				require.NoError(f, f.check())
				f.write(update(1, tick, user("Ann", "Oslo")))
				f.holds(1, user("Ann", "Oslo"))
			}
		},
		"a user in the replica role bypasses ordinary triggers, and no others": func(f *fixture) {
			f.asOwner()
			f.createUsers("")
			f.exec(triggerFunctions, stampUsers,
				"RESET ROLE", "ALTER ROLE "+f.id+" SET session_replication_role = replica")
			require.NoError(f, f.check())
			f.write(insert(1, 1, user("Ann", "Oslo")))
			f.write(update(1, 2, user("Bo", "Bern")))
			for _, state := range []string{"REPLICA", "ALWAYS"} {
				f.exec(`ALTER TABLE "Users" ENABLE ` + state + " TRIGGER meddler")
				f.failsForTable(f.try(update(1, 3, user("Cy", "Rome"))), "Users", `"meddler"`)
			}
			f.holds(1, user("Bo", "Bern"))
		},
		"an allowed trigger fires, and sees no delete that the source did not make": func(f *fixture) {
			settings := tableOf("Settings", 0, "Mode", "STRING")
			f.config.AllowTriggers = []string{"audit"}
			f.transactional(triggerFunctions+`;
				CREATE TABLE "Users" ("Id" bigint PRIMARY KEY, "Name" text UNIQUE, "City" text);
				CREATE TABLE "Settings" ("Mode" text);
				CREATE TRIGGER audit AFTER DELETE ON "Users" FOR EACH ROW EXECUTE FUNCTION note();
				CREATE TRIGGER audit AFTER DELETE ON "Settings" FOR EACH ROW EXECUTE FUNCTION note()`, users, settings)
			f.write(insert(1, 1, user("Ann", "Oslo")), insert(2, 1, user("Bo", "Bern")),
				changeOf(settings, tideline.Insert, nil, 1, `{"Mode":"a"}`))
			f.write(update(1, 2, user("Bo", "Oslo")), patch(2, 2, `{"Name":"Ann"}`),
				changeOf(settings, tideline.Update, nil, 2, `{"Mode":"b"}`))
			f.holds(1, user("Bo", "Oslo"))
			require.Empty(f, f.queryText("SELECT op FROM log"))
			f.write(remove(1, 3))
			require.Equal(f, "DELETE", f.queryText("SELECT op FROM log"))
			f.exec(stampUsers)
			f.failsForTable(f.try(remove(2, 4)), "Users", `"meddler"`)
		},
		"only errors that pass by themselves are an outage": classesErrors,
	}.run(t, preparePostgres)
}

func refusesMeddlers(f *fixture) {
	const trigger = "CREATE TRIGGER meddler "
	f.asOwner()
	f.exec(triggerFunctions)
	for tick, meddler := range []string{
		stampUsers,
		stampUsers + `; ALTER TABLE "Users" ENABLE ALWAYS TRIGGER meddler`,
		trigger + `BEFORE INSERT ON "Users" FOR EACH ROW EXECUTE FUNCTION swallow()`,
		trigger + `AFTER UPDATE ON "Users" FOR EACH ROW EXECUTE FUNCTION wipe()`,
		trigger + `AFTER INSERT ON "Users" FOR EACH STATEMENT EXECUTE FUNCTION wipe()`,
		trigger + `BEFORE UPDATE ON leaf FOR EACH ROW EXECUTE FUNCTION stamp()`,
		`CREATE CONSTRAINT TRIGGER meddler AFTER UPDATE ON "Users" ` +
			`INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION wipe()`,
		`CREATE RULE meddler AS ON DELETE TO "Users" DO INSTEAD NOTHING`,
	} {
		f.exec(`DROP TABLE IF EXISTS "Users";
			CREATE TABLE "Users" ("Id" bigint PRIMARY KEY, "Name" text, "City" text) PARTITION BY RANGE ("Id");
			CREATE TABLE branch PARTITION OF "Users" DEFAULT PARTITION BY RANGE ("Id");
			CREATE TABLE leaf PARTITION OF branch DEFAULT`)
		before := []tideline.Change{insert(1, 2*tick, user("Ann", "Oslo")), insert(2, 2*tick, user("Bo", "Bern"))}
		f.write(before...)
		f.exec(meddler)
		f.failsForTable(f.try(update(1, 2*tick+1, user("Cy", "Rome"))), "Users", `"meddler"`)
		f.fails(f.check(), tideline.NeedsOperator, `"Users"`, `"meddler"`)
		f.delivered(users, before...)
	}
}

func classesErrors(f *fixture) {
	f.config.AllowTriggers = []string{"fail"}
	f.createUsers("")
	f.exec(`CREATE FUNCTION fail() RETURNS trigger LANGUAGE plpgsql `+
		`AS $$ BEGIN RAISE EXCEPTION USING ERRCODE = NEW."Name"; END $$`,
		`CREATE TRIGGER fail BEFORE INSERT ON "Users" FOR EACH ROW EXECUTE FUNCTION fail()`)
	for class, codes := range map[tideline.ErrorClass][]string{
		tideline.Transient:     {"08006", "25P03", "40001", "40P01", "55P03", "57014", "57P01"},
		tideline.NeedsOperator: {"09000", "27000", "2F005", "38000", "39P01", "58030", "XX001", "U0001"},
	} {
		for _, code := range codes {
			f.fails(f.try(insert(1, 1, user(code, "Oslo"))), class, code)
		}
	}
	f.failsForTable(f.try(insert(1, 1, user("27000", "Oslo"))), "Users", "trigger")
}
